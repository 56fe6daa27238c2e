"""One process's observation: it hears from the probes, ends steps, and keeps a snapshot current."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

import torch

from paceline import tracebacks
from paceline.hardware import cores
from paceline.observe import ending, facts, sites, spool, usage
from paceline.observe.backlog import Laps
from paceline.observe.phases import Phases
from paceline.observe.profiling import Profiling
from paceline.observe.record import Cores, Loader, Rank
from paceline.observe.retention import Graphs
from paceline.observe.sampler import Sampler
from paceline.observe.steps import Finder, Key, Step
from paceline.observe.tally import Tally
from paceline.observe.timeline import Timeline
from paceline.observe.waits import Waits

_SNAPSHOT_PERIOD_S, _SNAPSHOT_SHARE = 1.0, 0.001
# Ranks must stop at the same step, whatever each takes for its warm-up.
_UNSTEADY_STEPS_OF_A_RANK = 8
_NOTICEABLE_MS = 0.5  # of Paceline's own time between steps, which the GPU's clock must skip too


class Observer:
    def __init__(self, folder: str, limit: int | None, began: float) -> None:
        self.folder, self.limit = folder, limit
        self.setup = facts.Setup()  # which a forked rank inherits
        self.restart(began)

    def restart(self, began: float) -> None:
        """Begin afresh, as a forked child must. `began` is on `perf_counter`'s clock."""
        self.thread = threading.get_ident()
        self.is_on = True
        self.in_model = False  # so module calls pass straight through
        self.calls_in_a_row = 0
        self.lingers_at: int | None = None  # the depth of a forward span that was left open
        self.is_stopping = False
        self.timeline, self.finder, self.phases = Timeline(), Finder(), Phases()
        self.graphs, self.waits, self.laps = Graphs(), Waits(), Laps()
        self.profiling = Profiling(self.timeline, self.folder, self.setup)
        self.sampler = Sampler(self.timeline, self.thread)
        self.loaders: dict[Hashable, Loader] = {}
        self.meter = usage.CoreMeter(Cores(0, 0))
        self.rank = Rank(0, 1, socket.gethostname(), os.getpid(), time.time())
        self.rank.started -= perf_counter() - began
        self.origin = began
        self.has_begun = False
        self._steps = self._training_steps = 0
        self._saves: dict[Key, float] = {}
        self._next_snapshot = 0.0
        self._was_disturbed = True

    def guard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a probe. If it fails, observation ends and the script goes on."""
        try:
            return function(*arguments)
        except Exception as error:
            if tracebacks.show_everything():
                raise
            self._give_up(error)
            return None

    def adopt_thread(self) -> bool:
        """Follow this thread instead, if the one followed so far has done no work."""
        if self._training_steps or self.timeline.depth or self.timeline.step.passes:
            return False
        self.thread = self.sampler.thread = threading.get_ident()
        return True

    @property
    def trains(self) -> bool:
        return self._training_steps > 0

    def settle(self) -> None:
        """Something other than a model call has come, which ends a run of them."""
        self.calls_in_a_row = 0
        if self.lingers_at == self.timeline.depth:
            self.lingers_at, self.in_model = None, False
            self.timeline.leave()

    def note_work(self) -> None:
        """The run's first batch or model call ends its start-up."""
        if not self.has_begun:
            self.has_begun = True
            self.timeline.cut()
            self.rank.before_ms = 1000 * (self.timeline.since - self.origin)
            self.sampler.start()
            ending.call_at_exit(self.finish)

    def note_set_up(self) -> None:
        """An optimizer is being made, so a batch or a call before it was only a trial."""
        self.finder.has_optimizer = True
        if self.has_begun and not self._steps and self.timeline.step.kind == "inference":
            self.timeline.cut()
            self.rank.before_ms = 1000 * (self.timeline.since - self.origin)

    def end_step(self, carried: dict[Key, float] | None = None, ago: float = 0.0) -> None:
        self.timeline.is_between_steps = True
        step = self.timeline.cut(carried, ago)
        self.laps.end(step)
        self._close(step)
        self.calls_in_a_row = 0
        tally = self.phases.latest
        disturbs = self._examine(step, None if self.phases.is_between else tally)
        self.timeline.step.profiled = disturbs
        self.timeline.step.prepaid = step.exhausted and step.batches > 0
        if self._is_enough():
            self.is_stopping = True
            self.finish()
            return
        is_early = self._steps <= 64 and self._steps.bit_count() == 1
        is_early |= tally is not None and tally.steps == 1
        if is_early or disturbs != step.profiled or perf_counter() > self._next_snapshot:
            self._save_between_steps(is_steady=not (step.profiled or self._was_disturbed))
            self._was_disturbed = self._steps < 2
        own_ms = 1000 * self.timeline.skip()
        self.phases.tallies[-1].own_ms += own_ms
        if own_ms > _NOTICEABLE_MS:
            self.laps.begin()
        self.timeline.is_between_steps = False

    def finish(self) -> None:
        if self.is_on and self.rank.pid == os.getpid():
            self.guard(self._finish)
        self._switch_off()

    def _examine(self, step: Step, tally: Tally | None) -> bool:
        """Start or stop looking closely. Returns whether the next step is unfit to be timed."""
        return self.profiling.after_step(step, tally)

    def _close(self, step: Step) -> None:
        self.finder.note_end(step)
        self.graphs.end_step()
        self.waits.collect()
        if step.kind == "inference":
            self._set_saves_aside(step)
        elif self._saves:
            for key, seconds in self._saves.items():
                step.spent[key] = step.spent.get(key, 0.0) + seconds
                step.calls[key] = step.calls.get(key, 0) + 1
            self._saves.clear()
        is_routine = self.limit is None and id(self.phases.latest) in self.profiling.stems
        self.phases.add(step, may_wait=is_routine)
        self._steps += 1
        self._training_steps += step.kind == "training"

    def _set_saves_aside(self, step: Step) -> None:
        """A checkpoint after validation is a cost of training, so its next step takes it."""
        for key in [key for key in step.spent if key[0] == "checkpoint" and self.trains]:
            self._saves[key] = self._saves.get(key, 0.0) + step.spent.pop(key)

    def _is_enough(self) -> bool:
        tally = self.phases.latest
        if self.limit is None or tally is None or self._steps <= self.limit:
            return False
        trains = self.finder.has_optimizer or self.trains
        if self.setup.world() > 1:
            steps = self._training_steps if trains else self._steps
            return steps >= self.limit + _UNSTEADY_STEPS_OF_A_RANK
        counted = [each for each in self.phases.tallies if (each.kind == "training") == trains]
        steady = sum(each.steady_steps for each in counted)
        return steady >= self.limit and self.profiling.is_done_with(counted)

    def _finish(self) -> None:
        is_own_thread = threading.get_ident() == self.thread
        last = self.timeline.cut()
        if last.passes > 2 and self.finder.has_optimizer and not (self.trains or last.updates):
            self.setup.gaps.append("an optimizer was made, but no update followed the gradients")
        self.phases.catch_up()
        self.rank.after_ms = 1000 * self._trim(last)
        if last.spent:
            self._close(last)
        self.profiling.close(last if last.spent else None, is_own_thread)
        self.phases.catch_up()
        self.phases.flush()
        self.waits.collect()
        self.laps.collect()
        if is_own_thread:
            self.meter.read(count=not (last.profiled or self._was_disturbed))
        self.rank.after_ms += 1000 * (self.timeline.skip() + sum(self._saves.values()))
        ending.describe(self.rank, self.is_stopping)
        self._save()

    def _trim(self, last: Step) -> float:
        """Take from the last step what came after it, or all if it was cut short. In seconds."""
        whole = sum(last.spent.values())
        is_unfinished = last.expects_backward and self.finder.has_optimizer and not last.updates
        if self.is_stopping or not last.has_work or is_unfinished:
            last.spent = {}
            return whole
        alike = [tally for tally in self.phases.tallies if tally.kind == last.kind]
        if alike:
            costs = alike[-1].settled().costs
            placed = costs.placed(last)
            last.spent = {key: seconds for key, seconds in placed.items() if key in costs}
            last.glimpses = []
        return whole - sum(last.spent.values())

    def _save_between_steps(self, is_steady: bool) -> None:
        began = perf_counter()
        self.meter.read(count=is_steady)
        self._save()
        self.sampler.set_eager(self.phases.wants_glimpses())
        now = perf_counter()
        stepping = now - self.origin - self.rank.before_ms / 1000
        period = min(stepping, 5.0, max(_SNAPSHOT_PERIOD_S, (now - began) / _SNAPSHOT_SHARE))
        self._next_snapshot = now + period

    def _save(self) -> None:
        rank, phases = self.rank, self.phases
        phases.catch_up()
        self.setup.describe(rank)
        gpu_bytes = sum(torch.cuda.memory_allocated(device.index) for device in rank.devices)
        phases.memory = (usage.resident_bytes(), gpu_bytes)
        rank.cores = self.meter.cores
        if not rank.cores.allowed:
            rank.cores.allowed = cores.allowed()
            rank.cores.cpus = sorted(getattr(os, "sched_getaffinity", lambda _: ())(0))
        rank.cores.threads = torch.get_num_threads()
        rank.cores.threads_set_at = sites.site(self.setup.threads_set_at)
        rank.phases = [tally.phase() for tally in phases.tallies]
        rank.bins, rank.loaders = phases.bins, list(self.loaders.values())
        rank.retention = self.graphs.found
        rank.gaps = [*self.profiling.gaps, *self.setup.gaps]
        rank.wall_ms = 1000 * (perf_counter() - self.origin)
        self._write()

    def _write(self) -> None:
        rank, phases = self.rank, self.phases
        index = {id(tally): at for at, tally in enumerate(phases.tallies)}
        windows = {index[tally]: stem for tally, stem in self.profiling.stems.items()}
        latest = index.get(id(phases.latest))
        snapshot = spool.Snapshot(rank, self.origin, self.timeline.slices, windows, latest)
        spool.write(os.path.join(self.folder, f"{rank.pid}{spool.SNAPSHOT}"), snapshot)

    def _give_up(self, error: Exception) -> None:
        if not self.is_on:
            return
        self._switch_off()
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        self.rank.ending = "finished"  # as far as can be told
        with contextlib.suppress(Exception):
            spool.report_problem(self.folder, f"observing ended at step {self._steps} ({reason})")
        with contextlib.suppress(Exception):
            self.profiling.close(None, threading.get_ident() == self.thread)
        with contextlib.suppress(Exception):  # or else the last snapshot stands
            self._save()

    def _switch_off(self) -> None:
        self.is_on, self.in_model = False, True
        self.sampler.stop()


def is_replay_recording() -> bool:
    """While replay records a call, a probe's clock or tensor would count as the script's."""
    replay = sys.modules.get("paceline.replay.engine")
    if replay is None:
        return False
    return getattr(getattr(replay, "ENGINE", None), "tracing", None) is not None
