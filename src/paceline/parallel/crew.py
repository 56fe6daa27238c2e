"""All that stays resident for one module's replicas."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from paceline.parallel import devices, figures, pytorch, workers, written
from paceline.parallel.blueprint import Blueprint
from paceline.parallel.check import Mismatch
from paceline.parallel.job import Job
from paceline.parallel.meter import Meter
from paceline.parallel.region import JobCaller, ReplicaRegion
from paceline.replay import compat, engine, recording, skipping
from paceline.replay.backends import pools
from paceline.replay.engine import ENGINE
from paceline.replay.garbage import on_death
from paceline.replay.refusal import Refusal, internal, warn

_IDLE_CALLS = 1024  # after which a crew makes way for a new one: its hooks may keep its model alive
_OWN_WAY = ", so it is left to PyTorch's DataParallel"

_crews: dict[int, "Crew"] = {}
_calls = 0


def of(module: nn.Module) -> "Crew":
    global _calls
    _calls += 1
    if id(module) not in _crews:
        for identity, old in list(_crews.items()):
            if _calls - old.last_call > _IDLE_CALLS:
                _close(identity)
        _crews[id(module)] = Crew(module)
    crew = _crews[id(module)]
    crew.last_call = _calls
    return crew


def _close(identity: int) -> None:
    _crews.pop(identity, None)
    pools.release(everything=False, at_once=False)


def announce() -> None:
    """A region that is being recorded around this call cannot be replayed."""
    recording.interrupt(lambda: Refusal("spreads its work over replicas"), overrules=True)


def forget() -> None:
    _crews.clear()
    workers.stop()


class Crew:
    def __init__(self, module: nn.Module) -> None:
        self._alive = weakref.ref(module, on_death(_close, id(module)))
        self._entry, self._home = engine.register("replicas", module, nested=False)
        name = self._entry.name
        self._meter: Meter = figures.meters.setdefault(name, Meter(name))
        self._resident: tuple[Blueprint, written.Stable, ReplicaRegion] | None = None
        self._fault: Refusal | None = None  # of Paceline's own, in a replay
        self._generation = ENGINE.generation
        self.given_up: Refusal | None = None  # it is PyTorch's for good
        self.before_change: Callable[[], None] = lambda: None
        self.last_call = 0

    def prepare(
        self, module: nn.Module, ids: Sequence[int], wrapper: Any = None
    ) -> Blueprint | None:
        """The module as it is now, or None if this call has to go PyTorch's way."""
        announce()
        self._entry.calls += 1
        try:
            if (obstacle := self.given_up or _obstacle(module, wrapper)) is not None:
                raise obstacle.detached()
            self.before_change()
            blueprint = self._updated(module)
            _require_ordinary(blueprint, ids[0])
        except Refusal as refusal:
            self.explain(refusal)
            return None
        return blueprint

    def can_run(self, module: nn.Module, blueprint: Blueprint) -> bool:
        """For a call that comes some time after `prepare`."""
        is_resident = self._resident is not None and self._resident[0] is blueprint
        return is_resident and blueprint.is_current() and _obstacle(module, None) is None

    def explain(self, refusal: Refusal) -> None:
        self._entry.reason = refusal.reason + _OWN_WAY
        self._entry.file, self._entry.line = refusal.where or self._home or (None, None)

    def run(self, job: Job, dim: int = 0) -> list[Any]:
        """Each replica's result. The job's blueprint comes from `prepare`."""
        assert self._resident is not None
        _, stable, region = self._resident
        refusal = self._fault or recording.obstacle()
        if ENGINE.mode == "off":
            refusal = Refusal("runs with replay turned off")
        pools.count_call()
        replayed = self._entry.replayed
        job.reading = self._meter.begin(job.ids, job.shares, dim)
        try:
            with ENGINE.hushed():
                work = functools.partial(
                    self._conduct, region, JobCaller(job, stable, job.blueprint), refusal
                )
                outputs: list[Any] = workers.conduct(work)
        except Mismatch as mismatch:
            return self._distrust(job, mismatch)
        self._meter.end(job.reading, job.modes, self._entry.replayed != replayed)
        return outputs

    def _conduct(self, region: ReplicaRegion, caller: JobCaller, refusal: Refusal | None) -> Any:
        caller.job.modes.take_streams()
        compat.set_grad_enabled(caller.job.modes.grad)
        if refusal is None:
            try:
                return region.call(caller, (), {})
            except Exception as error:
                if caller.has_begun:
                    raise
                refusal = self._fault = internal(error)
        return region.refuse(caller, refusal, try_children=False)

    def _distrust(self, job: Job, mismatch: Mismatch) -> list[Any]:
        self.given_up, self._resident = Refusal(str(mismatch)), None
        self.explain(self.given_up)
        warn(
            f"in a trial, {self._entry.name}'s replayed replicas {mismatch}. "
            "Nothing from that trial was used, and PyTorch's DataParallel runs them from now on."
        )
        replicas = pytorch.replicate(job.module, job.ids, job.copying.detached)
        job.roots.update(enumerate(replicas))
        args, kwargs = zip(*job.shares, strict=True)
        return pytorch.parallel_apply(replicas, args, kwargs, job.ids)

    def _updated(self, module: nn.Module) -> Blueprint:
        resident, self._resident = self._resident, None  # in case it is refused
        if not (resident and self._generation == ENGINE.generation and resident[0].update(module)):
            blueprint, self._generation = Blueprint(module), ENGINE.generation
            stable, is_timed = written.Stable(blueprint), ENGINE.mode == "auto"
            resident = blueprint, stable, ReplicaRegion(stable, self._entry, self._home, is_timed)
        self._resident = resident
        return resident[0]


def _require_ordinary(blueprint: Blueprint, first: int) -> None:
    form, place = blueprint.form, devices.device(first)
    if form.devices - {place}:
        raise Refusal(f"has parameters or buffers that are not on {place}")
    if not form.is_ordinary:
        raise Refusal("has a parameter or buffer that is not a plain dense tensor")
    if form.last_trained >= blueprint.weights:
        raise Refusal("has a buffer that needs a gradient")


def _obstacle(module: nn.Module, wrapper: Any) -> Refusal | None:
    if threading.get_ident() != ENGINE.thread:
        return engine.OTHER_THREAD
    if (intrusion := engine.intrusion()) is not None:
        return intrusion
    is_named = skipping.names_object(module) or skipping.names_object(wrapper)
    if is_named or skipping.in_skipped_function() or skipping.in_skipped_module():
        return Refusal("is skipped")
    return None
