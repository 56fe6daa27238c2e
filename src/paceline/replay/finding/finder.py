"""When to survey, which functions get a stand-in, and when they get their own code back."""

import atexit
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from torch.compiler import is_dynamo_compiling

from paceline.replay import compat, ledger, recording, signals, skipping
from paceline.replay.backends import pools
from paceline.replay.engine import ENGINE
from paceline.replay.finding import survey
from paceline.replay.finding.region import FoundRegion
from paceline.replay.finding.stand_in import StandIn, functions_with
from paceline.replay.finding.survey import Survey, Visit
from paceline.replay.trace import variables
from paceline.replay.tuning import budget

_TIME_SHARE = 0.005  # that later surveys may take

# All in calls of outermost regions. A later survey finds what a later phase of the script calls.
_SURVEY_CALLS, _SECOND_SURVEY, _GROWTH = 48, 512, 8
_PATIENCE = 32  # a function's calls without a recording
_MOST_ALIKE = 4  # functions with one code
_MOST_LOSSES = 3  # of recordings that had not paid for themselves


class _Found(StandIn):
    def __init__(self, function: FunctionType, visit: Visit) -> None:
        self._function = weakref.ref(function, signals.deaf(lambda _: self.remove()))
        self._is_clip = function is survey.CLIP
        self._encloses = visit.regions > 0
        self._has_inner = any(inner.uses for inner in visit.inner.values())
        self._region: FoundRegion | None = None
        self._is_running = self._is_given_up = False
        self._fruitless = self._losses = 0
        super().__init__(function)
        code = self.original.__code__
        self._home = code.co_filename, code.co_firstlineno

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self._is_outermost():
            return self.original(*args, **kwargs)
        if self._is_clip and type(args[0]) is GeneratorType:  # it would make this list itself
            args = (list(args[0]) or args[0], *args[1:])
        if self._region is None or not ENGINE.has_slot(self.original):
            entry = ledger.entry(self.original.__qualname__, "function", False, *self._home)
            entry.found = True
            self._region = FoundRegion(entry, self._home, ENGINE.mode == "auto", self._encloses)
            ENGINE.add_found(self.original, self._region)
        region = self._region
        self._is_running = True
        try:
            return ENGINE.call("function", self.original, self.original, args, kwargs)
        finally:
            self._is_running = False
            self._review(region)

    def _is_outermost(self) -> bool:
        is_inside = ENGINE.quiet or ENGINE.nested or self._is_running or self._is_given_up
        is_elsewhere = threading.get_ident() != ENGINE.thread or compat.compiler_callback()
        return not (is_inside or is_elsewhere)

    def _review(self, region: FoundRegion) -> None:
        if region.has_variants():
            self._fruitless = 0
            return
        self._fruitless += 1
        # One that has been replayed may only be between two recordings.
        is_refused = region.entry.reason is not None and region.entry.replayed <= _PATIENCE
        if is_refused or self._fruitless > _PATIENCE:
            self.give_up()
            if self._has_inner:
                FINDER.look_again()

    def let_go(self) -> None:
        """Of all that its guards keep alive."""
        if self._region is not None and self._region.has_variants() and not self._is_running:
            self._losses += self._region.is_in_debt()
            self._drop_region()
            if self._losses >= _MOST_LOSSES:
                self.give_up()

    def give_up(self) -> None:
        self._is_given_up = True
        self._drop_region()
        # New code would fail the guards of any recording that has called the function.
        if not recording.is_guarded(self.original.__code__):
            self.remove()

    def remove(self) -> None:
        self._is_given_up = True
        self._drop_region()
        self.restore(self._function())
        if self in FINDER.found:
            FINDER.found.remove(self)

    def _drop_region(self) -> None:
        self._region = None
        ENGINE.drop_slot(self.original)


compat.hide_from_compiler(_Found.call)


class Finder:
    def __init__(self) -> None:
        self.found: list[_Found] = []
        self._survey: Survey | None = None
        self._calls_left = 0
        self._not_before = 0.0
        self._tried: set[CodeType] = set()
        self._nominees: dict[CodeType, Visit] = {}

    def start(self) -> None:
        if variables.ARE_COPIED:  # a profile function cannot leave out the frames that would notice
            return
        ENGINE.surveyor, ENGINE.survey_at, ENGINE.on_new_model = self._around, 0, self.let_go
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        ENGINE.survey_at, ENGINE.on_new_model = sys.maxsize, None
        if self._survey is not None:
            self._survey.stop()
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)
        for each in list(self.found):
            each.remove()
        self._survey, self._tried, self._nominees, self._not_before = None, set(), {}, 0.0

    def look_again(self) -> None:
        """A function was given up, so those that it calls get their turn."""
        ENGINE.survey_at, self._calls_left, self._not_before = 0, _SURVEY_CALLS, 0.0

    def let_go(self) -> None:
        """The script may be done with a model that only a function's guards still hold."""
        if not budget.is_being_spent():  # or else it is the compiler that tidies up
            for each in list(self.found):
                each.let_go()

    @signals.deaf
    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] == 2 and not pools.capturing:
            # Nothing else tells `gc.collect()` from a collection that Python began by itself.
            caller = sys._getframe().f_back
            if caller is not None and "collect" in caller.f_code.co_names:
                self.let_go()

    def _around(self, kind: str, run: Callable[[], Any]) -> Any:
        """Each outermost call of a region or a DataParallel comes here while a survey is due."""
        current = self._survey
        if current is None:
            result = run()
            self._begin()
            return result
        if current.is_paused and not current.is_over:  # inside a found function
            return run()
        self._calls_left -= 1
        if self._calls_left < 0 or current.is_over:
            current.stop()
            self._survey = None
            soonest = 0 if current.was_cut_short() else _SECOND_SURVEY
            ENGINE.survey_at = max(soonest, _GROWTH * ENGINE.calls)
            if ENGINE.mode == "auto" and not current.was_cut_short():
                self._not_before = time.perf_counter() + current.delay() / _TIME_SHARE
        with current.around_region(is_shunned=kind in ("optimizer", "replicas")):
            self._adopt()
            return run()

    def _begin(self) -> None:
        if self._survey is not None or ENGINE.survey_at > ENGINE.calls:
            return
        if time.perf_counter() < self._not_before:
            ENGINE.survey_at = ENGINE.calls + _SURVEY_CALLS
            return
        self._calls_left = _SURVEY_CALLS
        self._survey = Survey(self._nominate, self._tried, ENGINE.mode == "auto")
        self._survey.start(sys._getframe())

    def _nominate(self, visit: Visit) -> None:
        self._nominees[visit.code] = visit

    def _adopt(self) -> None:
        nominees, self._nominees = self._nominees, {}
        self._tried.update(nominees)
        holders = functions_with(nominees)
        for code, visit in nominees.items():
            functions = [f for f in holders if f.__code__ is code]
            is_free = not skipping.names_code(code) and not any(map(vars, functions))
            if is_free and len(functions) <= _MOST_ALIKE and not recording.is_guarded(code):
                self.found += [_Found(function, visit) for function in functions]


compat.hide_from_compiler(Finder._on_collection, callees=True)
FINDER = Finder()
atexit.register(FINDER.stop)  # its callbacks would outlive the modules that they use
