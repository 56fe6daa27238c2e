"""Choose the steps that run under the profiler: a few of each phase, once it is steady."""

import os
import sys
from collections.abc import Sequence
from time import perf_counter

import torch

from paceline.observe.facts import Setup
from paceline.observe.steps import Key, Step
from paceline.observe.tally import Tally
from paceline.observe.timeline import Timeline
from paceline.observe.waits import is_capturing
from paceline.observe.window import OpenWindow
from paceline.replay import compat

_STEADY_FIRST = 3
_STEPS_OF_A_RANK, _STEPS_UNDER_REPLAY = 5, 24  # first; replay takes about that long to decide
_MOST_STEPS, _WANTED_S, _LONGEST_S = 3, 0.5, 120.0
_MOST_WINDOWS = 12
OWN_PROFILER = "the script has a profiler of its own, so Paceline's was not used"


class Profiling:
    def __init__(self, timeline: Timeline, folder: str, setup: Setup) -> None:
        self.stems: dict[int, str] = {}  # by the identity of a tally
        self.gaps: list[str] = []
        self.is_starting = False
        self._timeline, self._folder, self._setup = timeline, folder, setup
        self._open: tuple[OpenWindow, Tally] | None = None
        self._tries = self._steps_left = self._recovering = 0
        self._began = 0.0

    def after_step(self, step: Step, tally: Tally | None) -> bool:
        """Open or close a window. Returns whether the next step is unfit to be timed."""
        if self._open is not None:
            window, profiled = self._open
            self._steps_left -= 1
            if step.kind == profiled.kind and self._steps_left >= 0:
                window.end_step()
            if (self._steps_left <= 0 or step.kind != profiled.kind) and not is_capturing():
                self._stop(keep=True)
            return True
        if self._recovering:
            self._recovering -= 1
            return True
        if tally is not None and self._is_due(tally) and not is_capturing():
            self._start(tally, sum(step.spent.values()))
        return self._open is not None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def recover(self, tally: Tally) -> None:
        """Workers have had time to fill their queues, which would hide a wait for them."""
        self._recovering = min(8, self._setup.prefetched) if tally.waits_for_input() else 0

    def is_done_with(self, tallies: Sequence[Tally]) -> bool:
        return self._tries >= _MOST_WINDOWS or any(id(tally) in self.stems for tally in tallies)

    def close(self, last: Step | None, is_own_thread: bool) -> None:
        if self._open is not None and is_own_thread:
            if last is not None and last.kind == self._open[1].kind:
                self._open[0].end_step()
            self._stop(keep=True)

    def give_way(self) -> None:
        """The script is starting a profiler, and there can be only one."""
        if self._open is not None:
            self._stop(keep=False)
        if not self.stems:
            self._forgo(OWN_PROFILER)
        self._tries = _MOST_WINDOWS

    def abandon(self) -> None:
        if self._open is not None:
            self._open[0].abandon()

    def _is_due(self, tally: Tally) -> bool:
        if id(tally) in self.stems or self._tries >= _MOST_WINDOWS:
            return False
        if self._setup.is_replaying() and tally.steps < _STEPS_UNDER_REPLAY:
            return False
        if self._setup.world() > 1:  # all at the same step, or each would hold up the others
            return tally.steps >= _STEPS_OF_A_RANK
        return tally.steady_steps >= _STEADY_FIRST

    def _start(self, tally: Tally, step_s: float) -> None:
        if compat.is_profiling() or "nsys" in os.environ.get("CUDA_INJECTION64_PATH", "").lower():
            self._forgo(OWN_PROFILER)
            return
        self._tries += 1
        is_compiled = self._setup.is_compiled or compat.compiler_callback() is not None
        replays = "paceline.replay.engine" in sys.modules
        window = OpenWindow(torch.cuda.is_initialized(), not (is_compiled or replays))
        wanted = 2 if self._setup.world() > 1 else int(_WANTED_S / max(step_s, 1e-6))
        self._open, self._steps_left = (window, tally), max(1, min(_MOST_STEPS, wanted))
        self.is_starting = True
        try:
            window.start(self._timeline.current)
        except Exception as error:
            self._stop(keep=False)
            self._forgo(f"the profiler could not start ({type(error).__name__})")
            return
        finally:
            self.is_starting = False
        self._began = perf_counter()

        def on_switch(key: Key, now: float) -> None:
            window.switch(key, now)
            is_overdue = now - self._began > _LONGEST_S  # its memory keeps growing
            if is_overdue and key[0] == "script" and not is_capturing():
                self._stop(keep=True)

        self._timeline.on_switch, self._timeline.on_pause = on_switch, window.pause

    def _stop(self, keep: bool) -> None:
        assert self._open is not None
        (window, tally), self._open = self._open, None
        self._timeline.on_switch = self._timeline.on_pause = None
        stem = os.path.join(self._folder, f"{os.getpid()}-{self._tries}")
        try:
            window.stop(stem if keep else None)
        except Exception as error:
            self._forgo(f"the profiler failed ({type(error).__name__})")
            return
        if keep and window.marks.ends:
            self.stems[id(tally)] = stem
        self.recover(tally)

    def _forgo(self, reason: str) -> None:
        self._tries = _MOST_WINDOWS
        if reason not in self.gaps:
            self.gaps.append(reason)
