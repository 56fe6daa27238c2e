"""Decide which calls are regions, and hand those to their `Region`."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from paceline.replay import casts, compat, ledger, recording, sharding, signals, skipping
from paceline.replay.autograd import hook_limits
from paceline.replay.backends import eviction, pools
from paceline.replay.garbage import on_death
from paceline.replay.refusal import Refusal, Where, blame, internal, is_users
from paceline.replay.region import Region

# A region that gains nothing for this many calls is not even looked at for a while.
_PATIENCE = {False: 64, True: 16}  # by whether it is nested
_FIRST_NAP, _LONGEST_NAP = 64, 4096
_LARGE_TAPE = 2000  # operations
_IDLE_CALLS = 4096  # after which a region is forgotten, so that a deleted model can be freed
OTHER_THREAD = Refusal("is called from another thread than the one that enabled Paceline")


@dataclass
class _Slot:
    region: Region
    alive: weakref.ref[Any]
    weights: list[torch.Tensor] | None = None
    watch: casts.Watch = field(default_factory=casts.Watch)
    is_found: bool = False
    fault: Refusal | None = None  # of Paceline's own
    last_call: int = 0
    was_replayed: bool = False  # at that call
    is_running: bool = False
    fruitless: int = 0
    children_gain: bool = False
    asleep: int = 0
    nap: int = _FIRST_NAP


class Engine:
    def __init__(self) -> None:
        self.mode = "off"
        self.takes_all = False  # or else only what is marked
        self.quiet = False  # a region is running, and the calls inside it belong to it
        self.tracing: str | None = None  # the kind of the region that is being recorded
        self.marked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.thread = threading.get_ident()
        self.nested = False  # inside a region that was refused
        self.progress = 0
        self.generation = 0  # tapes that are kept elsewhere are void once it changes
        self.calls = 0  # of outermost regions
        self.inner_entries: list[ledger.Entry] = []  # of the regions inside the last recording
        # These are the finder's. From that call on, outermost regions run inside the surveyor.
        self.survey_at = sys.maxsize
        self.surveyor: Callable[[str, Callable[[], Any]], Any] = lambda kind, run: run()
        self.on_new_model: Callable[[], None] | None = None
        self._slots: dict[int, _Slot] = {}

    def forget(self) -> None:
        self.generation += 1
        self.calls = 0
        self._slots.clear()
        casts.reset()
        eviction.reset()
        hook_limits.reset()
        recording.reset()

    def call(
        self, kind: str, root: Any, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run `function(*args, **kwargs)`. Unless it is a function, `root` is `args[0]`."""
        if kind == "optimizer" and compat.autocast_is_caching():
            casts.note_step()
        slot = self._slots.get(identity := id(root))
        if slot and slot.is_running:  # a call within its own, as Lightning makes beneath DDP
            slot = self._slots.get(identity := ~identity)
        if slot and slot.asleep and self.nested and threading.get_ident() == self.thread:
            return self._pass_through(slot, function, args, kwargs)
        if self.mode == "off" or not self._is_region(kind, root):
            return function(*args, **kwargs)
        caller = _Caller(self, kind, root, function, args, kwargs)
        if threading.get_ident() != self.thread:
            if compat.backward_pass_id() == -1:
                entry, _ = register(kind, root, nested=False)
                entry.calls += 1
                entry.reason = OTHER_THREAD.reason
            return function(*args, **kwargs)
        slot = slot or self._open(kind, root, identity)
        if slot is None:
            return function(*args, **kwargs)
        if not (self.nested or slot.is_found):
            self.count_call()
        was_running, slot.is_running = slot.is_running, True
        try:
            if self.is_survey_due():
                return self.surveyor(
                    kind, functools.partial(signals.held, self._take, slot, caller)
                )
            return signals.held(self._take, slot, caller)
        finally:
            slot.is_running = was_running

    def is_survey_due(self) -> bool:
        is_due = self.calls >= self.survey_at
        return is_due and not self.nested and threading.get_ident() == self.thread

    def count_call(self) -> None:
        """These are the clock by which regions and pools are judged idle."""
        self.calls += 1
        pools.count_call()

    def _take(self, slot: _Slot, caller: "_Caller") -> Any:
        region = slot.region
        region.entry.calls += 1
        slot.last_call, slot.was_replayed = self.calls, False
        if slot.asleep:
            slot.asleep -= 1
            return region.as_written(caller, slot.children_gain)
        try:
            return self._offer(slot, caller)
        except Exception as error:
            if caller.has_begun:
                raise
            slot.fault = internal(error)
        return region.refuse(caller, slot.fault, try_children=False)

    def _pass_through(
        self, slot: _Slot, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """A refused region may have thousands of small children, so this has to cost little."""
        slot.asleep -= 1
        slot.last_call = self.calls
        slot.region.entry.calls += 1
        self.quiet = not slot.children_gain
        was_running, slot.is_running = slot.is_running, True
        try:
            return function(*args, **kwargs)
        finally:
            self.quiet, slot.is_running = False, was_running

    def _offer(self, slot: _Slot, caller: "_Caller") -> Any:
        region, kind = slot.region, caller.kind
        own, others, replayed = region.progress, self.progress, region.entry.replayed
        refusal, try_children = self._refusal(kind, caller.root, slot)
        if refusal is not None:
            result = region.refuse(caller, refusal, try_children)
        else:
            args = caller.args if kind == "function" else caller.args[1:]
            result = region.call(caller, args, caller.kwargs)
        slot.was_replayed = region.entry.replayed != replayed and region.progress != own
        self._account(slot, region.progress != own, self.progress != others)
        return result

    @contextlib.contextmanager
    def hushed(self) -> Iterator[None]:
        """No call inside is a region."""
        if threading.get_ident() != self.thread:
            yield
            return
        was_quiet, self.quiet = self.quiet, True
        try:
            yield
        finally:
            self.quiet = was_quiet

    def add_found(self, function: Any, region: Region) -> None:
        self._slots[id(function)] = _Slot(region, weakref.ref(function), is_found=True)

    def has_slot(self, root: Any) -> bool:
        return id(root) in self._slots

    def drop_slot(self, root: Any) -> None:
        self._slots.pop(id(root), None)

    def note_tuning(self, change: str) -> None:
        """For the optimizer whose step is running, or else the region that it is part of."""
        running = [slot.region.entry for slot in self._slots.values() if slot.is_running]
        for entry in [each for each in running if each.kind == "optimizer"] or running:
            entry.note_tuning([change])

    def has_had_calls(self) -> bool:
        return bool(self._slots)

    def has_just_replayed(self, module: Any) -> bool:
        slot = self._slots.get(id(module))
        return slot is not None and slot.was_replayed and not self.quiet

    def enter_traced(self, root: Any) -> None:
        """A would-be region is called inside the one that is being recorded."""
        recording.interrupt(lambda: self._objection_to_inner(root))
        if (slot := self._slots.get(id(root))) and not slot.region.entry.nested:
            self.inner_entries.append(slot.region.entry)

    def _objection_to_inner(self, root: Any) -> Refusal | None:
        if skipping.names_object(root):
            return Refusal(f"calls {type(root).__name__}, which is skipped")
        if self.mode == "auto" and self.tracing == "module" and id(root) in self._slots:
            # A second tape of a large model would double the set-up, and gain next to nothing.
            region = self._slots[id(root)].region
            if not region.entry.nested and region.longest_tape() > _LARGE_TAPE:
                return Refusal(f"calls {type(root).__name__}, which is replayed by itself")
        return None

    def _is_region(self, kind: str, root: Any) -> bool:
        if kind == "module" and compat.is_replica(root):
            return False
        if self.takes_all or self.nested:
            return not _only_wraps(root) or skipping.names_object(root)
        return kind == "function" or id(root) in self.marked or id(type(root)) in self.marked

    def _open(self, kind: str, root: Any, identity: int) -> _Slot | None:
        slots = self._slots
        for other, old in list(slots.items()) if not self.nested else ():
            if self.calls - old.last_call > _IDLE_CALLS:
                del slots[other]
        try:
            alive = weakref.ref(root, on_death(self.close, identity))
        except TypeError:
            return None
        if not self.nested:
            sharding.look_through(root)
            if self.on_new_model and kind == "module" and _has_parameters(root):
                self.on_new_model()
        entry, home = register(kind, root, self.nested)
        slots[identity] = _Slot(Region(entry, home, self.mode == "auto"), alive)
        return slots[identity]

    def close(self, identity: int) -> None:
        self._slots.pop(identity, None)
        pools.release(everything=False, at_once=False)

    def _refusal(self, kind: str, root: Any, slot: _Slot) -> tuple[Refusal | None, bool]:
        """What rules out a replay of this call whatever it does, and if its children may be."""
        if slot.fault is not None:
            return slot.fault, False
        if skipping.names_object(root) or skipping.in_skipped_function():
            return Refusal("is skipped"), False
        sharding.look_at(root)
        if sharding.found is not None:
            return sharding.found, False
        if kind == "module":
            if compat.is_compiled(root):
                return Refusal("is under torch.compile, which Paceline leaves alone"), False
            if _only_wraps(root):
                return Refusal("only wraps a module, which is tried in its place"), True
        if (obstacle := intrusion() or recording.obstacle()) is not None:
            return obstacle, False
        if kind != "optimizer" and compat.autocast_is_caching():
            if kind == "module" and (slot.weights is None or self.calls % 256 == 0):
                slot.weights = list(torch.nn.Module.parameters(root))
            return slot.watch.refusal(slot.weights), kind == "function"
        return None, False

    def _account(self, slot: _Slot, gained: bool, children_gained: bool) -> None:
        self.progress += gained
        if gained or self.mode != "auto":
            slot.fruitless, slot.nap = 0, _FIRST_NAP
            return
        slot.children_gain = children_gained or (slot.children_gain and slot.fruitless > 0)
        slot.fruitless += 1
        if slot.fruitless >= _PATIENCE[self.nested]:
            slot.fruitless, slot.asleep = 0, slot.nap
            slot.nap = min(2 * slot.nap, _LONGEST_NAP)


@dataclass(slots=True)
class _Caller:
    engine: Engine
    kind: str
    root: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_begun: bool = False

    def as_written(self, try_children: bool) -> Any:
        engine, self.has_begun = self.engine, True
        nested = engine.nested
        engine.nested, engine.quiet = True, not try_children
        try:
            return signals.through(self.function, self.args, self.kwargs)
        finally:
            engine.nested, engine.quiet = nested, False

    def bare(self) -> Any:
        self.has_begun = True
        return signals.through(self.function, self.args, self.kwargs)

    def traced(self) -> Any:
        self.engine.tracing, self.engine.inner_entries = self.kind, []
        try:
            return self.as_written(False)
        finally:
            self.engine.tracing = None


def _has_parameters(module: Any) -> bool:
    return next(torch.nn.Module.parameters(module), None) is not None


def _only_wraps(root: Any) -> bool:
    return isinstance(root, torch.nn.DataParallel | DistributedDataParallel)


def intrusion() -> Refusal | None:
    """What of torch's is going on around this call, and has to see it as written."""
    if compat.backward_pass_id() != -1:
        return Refusal("is called during a backward pass")
    other = compat.interference()
    return None if other is None else Refusal(f"runs under {other}")


def register(kind: str, root: Any, nested: bool) -> tuple[ledger.Entry, Where | None]:
    """A region's entry in the ledger, and the line to blame by default."""
    name, where = _describe(kind, root)
    entry = ledger.entry(name, kind, nested, *(where or (None, None)))
    return entry, where or blame(sys._getframe())


def _describe(kind: str, root: Any) -> tuple[str, Where | None]:
    if kind == "function":
        name, code = getattr(root, "__qualname__", type(root).__name__), root
    else:
        name = type(root).__name__
        method = "call" if hasattr(type(root), "call") else "forward"
        code = getattr(type(root), "step" if kind == "optimizer" else method, None)
    return name, _definition(code)


def _definition(function: Any) -> Where | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return None
    return code.co_filename, code.co_firstlineno


ENGINE = Engine()
