"""Watch the Python between regions for a few steps, and name the functions that may gain.

This only nominates. Whether a function is replayed is up to the tracer and the timings, as for any
region. The profile function is off inside regions, so that it slows none of those.
"""

import atexit
import contextlib
import dis
import functools
import inspect
import os
import sys
import time
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

import paceline
from paceline.replay import compat, ledger, signals
from paceline.replay.refusal import is_users

CLIP: Any = inspect.unwrap(torch.nn.utils.clip_grad_norm_)

_EVENT_SECONDS = 1e-6  # about what each delays the script
# With enough, a survey ends at an optimizer's step, since the call that it broke off anywhere else
# might have been worth more than its callees.
_ENOUGH_EVENTS, _MOST_EVENTS = 1_000_000, 4_000_000
_LEAST_SECONDS = 1.5e-4  # a replay's own cost is about half of this
# A function that calls models records them anew, which takes some ten times as long as a call.
_MOST_REGIONS, _LEAST_SHARE, _LEAST_AROUND = 16, 0.03, 2e-3
_LEAST_USES = 8  # of torch for each region, or else its loop is only one over batches
_AMPLE_AROUND = 0.05  # whatever the share: a model's first calls take far longer than later ones
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = os.path.dirname(paceline.__file__) + os.sep
_SHUNNED_FILES = tuple(
    os.path.join(_TORCH, *parts, "") for parts in (["utils", "data"], ["nn", "parallel"], ["optim"])
)
_FILES_ELSEWHERE = ("<frozen importlib", os.path.join(_TORCH, "cuda", ""))
_SHUNNED_NATIVES = frozenset(map(id, (print, open, input, warnings.warn, sys._getframe)))
_FRAME_NAMES = frozenset(
    """_getframe f_back extract_stack format_stack print_stack walk_stack getouterframes breakpoint
    set_trace""".split()
)
_OWN, _SHUNNED, _ELSEWHERE, _IN_TORCH, _OTHER = range(5)


@dataclass(eq=False)
class Visit:
    """One call of a function."""

    code: CodeType
    begun: float
    setup: float  # the seconds that Paceline had spent on set-up by then
    seconds: float = 0.0
    elsewhere: float = 0.0  # of those, in regions, backward passes, imports and waits
    regions: int = 0
    uses: int = 0  # calls into torch, counted as far as matters
    loops: bool = False
    is_shunned: bool = False  # it does what no found function may
    inner: dict[CodeType, "Visit"] = field(default_factory=dict)


@functools.lru_cache(maxsize=8192)
def _role(code: CodeType, filename: str) -> int:
    if code is CLIP.__code__:
        return _OWN
    if code is torch.autograd.grad.__code__ or filename.startswith(_FILES_ELSEWHERE):
        return _ELSEWHERE
    if code is signals.run.__code__:  # a handler interrupts a function, which did not call it
        return _ELSEWHERE
    # Hooks on gradient accumulators, such as DDP's, cannot be guarded.
    if code is torch.autograd.backward.__code__ or filename.startswith(_SHUNNED_FILES):
        return _SHUNNED
    if filename.startswith(_TORCH):
        return _IN_TORCH
    is_named = code.co_name.isidentifier() and not code.co_name.startswith("__")
    is_scripts = (
        is_users(filename) and "-packages" not in filename and not filename.startswith(_PACKAGE)
    )
    is_ordinary = not (code.co_flags & _RESUMABLE or _looks_at_its_caller(code))
    return _OWN if is_named and is_scripts and is_ordinary else _OTHER


def _looks_at_its_caller(code: CodeType) -> bool:
    keywords = (word for part in code.co_consts if type(part) is tuple for word in part)
    asks = any(type(word) is str and word in ("stacklevel", "stack_info") for word in keywords)
    names = set(code.co_names)
    return asks or {"inspect", "stack"} <= names or not names.isdisjoint(_FRAME_NAMES)


@functools.lru_cache(maxsize=1024)
def _has_loop(code: CodeType) -> bool:
    parts = [part for part in code.co_consts if isinstance(part, CodeType)]
    is_own = any(each.opname == "FOR_ITER" for each in dis.get_instructions(code))
    return is_own or any(map(_has_loop, parts))


class Survey:
    """`nominate` gets the outermost calls that are worth trying, unless their code is `spent`."""

    def __init__(
        self, nominate: Callable[[Visit], None], spent: Container[CodeType], is_timed: bool
    ) -> None:
        self._nominate, self._spent, self._is_timed = nominate, spent, is_timed
        self._stack: list[tuple[FrameType, Visit]] = []
        self._hidden: tuple[FrameType, float] | None = None  # nothing beneath it counts
        self._events = 0
        self.is_over = False
        self.is_paused = True

    def start(self, frame: FrameType | None) -> None:
        """From now on, beginning with the calls that `frame` is inside."""
        while frame is not None:
            if _role(frame.f_code, frame.f_code.co_filename) == _OWN:
                self._stack.insert(0, (frame, self._visit(frame.f_code)))
            frame = frame.f_back
        self._note_region(0.0)
        self._resume()

    def stop(self) -> None:
        self._pause()
        self._shun()
        self.is_over, self._stack, self._hidden = True, [], None

    def sees_script(self) -> bool:
        return self._hidden is None

    @contextlib.contextmanager
    def around_region(self, is_shunned: bool) -> Iterator[None]:
        begun = time.perf_counter()
        self._pause()
        try:
            yield
        finally:
            if is_shunned and self.was_cut_short():
                self.stop()
            elif is_shunned:
                self._shun()
            elif self._hidden is None:
                self._note_region(time.perf_counter() - begun)
            self._resume()

    def _pause(self) -> None:
        self.is_paused = True
        if sys.getprofile() is self:
            sys.setprofile(None)

    def _resume(self) -> None:
        if sys.getprofile() is not None:  # the script's own profiler
            self.stop()
        if not self.is_over:
            self.is_paused = False
            sys.setprofile(self)

    def _note_region(self, seconds: float) -> None:
        for _, visit in self._stack:
            visit.elsewhere += seconds
            visit.regions += 1
        if too_many := sum(visit.regions > _MOST_REGIONS for _, visit in self._stack):
            self._shun(too_many)

    @signals.deaf
    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        self._events += 1
        try:
            if self._events > _MOST_EVENTS or self.is_over:
                self.stop()
            elif self._hidden is None:
                self._follow(frame, event, arg)
            elif frame is self._hidden[0] and event == "return":
                seconds, self._hidden = time.perf_counter() - self._hidden[1], None
                for _, visit in self._stack:
                    visit.elsewhere += seconds
        except Exception:  # which would be raised in the script
            self.is_over = True

    def delay(self) -> float:
        """An estimate of the seconds that it has cost."""
        return self._events * _EVENT_SECONDS

    def was_cut_short(self) -> bool:
        return self._events > _ENOUGH_EVENTS

    def _follow(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            self._enter(frame, _role(frame.f_code, frame.f_code.co_filename))
        elif not self._stack:
            pass
        elif event == "c_call":
            if not frame.f_code.co_filename.startswith(_PACKAGE):
                self._native(arg, self._stack[-1][1])
        elif event == "return" and frame is self._stack[-1][0]:
            self._leave(self._stack.pop()[1])

    def _enter(self, frame: FrameType, role: int) -> None:
        if role == _OWN:
            self._stack.append((frame, self._visit(frame.f_code)))
        elif role in (_SHUNNED, _ELSEWHERE):
            self._hidden = frame, time.perf_counter()
            if role == _SHUNNED:
                self._shun()
        elif role == _IN_TORCH and self._stack:
            self._stack[-1][1].uses += 1

    def _native(self, function: Any, visit: Visit) -> None:
        if id(function) in _SHUNNED_NATIVES:
            self._shun()
        elif visit.uses <= _LEAST_USES * _MOST_REGIONS:
            owner, home = getattr(function, "__self__", None), getattr(function, "__module__", "")
            visit.uses += torch.Tensor in type(owner).__mro__ or str(home).startswith("torch")

    def _visit(self, code: CodeType) -> Visit:
        return Visit(code, time.perf_counter(), ledger.setup_seconds(), loops=_has_loop(code))

    def _leave(self, visit: Visit) -> None:
        visit.seconds = time.perf_counter() - visit.begun
        visit.setup = ledger.setup_seconds() - visit.setup
        parent = self._stack[-1][1] if self._stack else None
        if parent is None or parent.is_shunned:
            self._settle(visit)
        else:
            parent.inner[visit.code] = visit
            parent.uses += visit.uses
            parent.loops |= visit.loops

    def _shun(self, outermost: int | None = None) -> None:
        for _, visit in self._stack[:outermost]:
            visit.is_shunned = True
            while visit.inner:
                self._settle(visit.inner.popitem()[1])

    def _settle(self, visit: Visit) -> None:
        if self._is_worthy(visit):
            self._nominate(visit)
        else:
            for inner in visit.inner.values():
                self._settle(inner)

    def _is_worthy(self, visit: Visit) -> bool:
        is_busy = visit.uses > _LEAST_USES * visit.regions
        if visit.is_shunned or not is_busy or visit.code in self._spent:
            return False
        own = visit.seconds - visit.elsewhere
        if not visit.regions:
            return own >= _LEAST_SECONDS or not self._is_timed
        share = _LEAST_SHARE * (visit.elsewhere - visit.setup)
        least = min(max(_LEAST_AROUND, share), _AMPLE_AROUND)
        return visit.loops and (own >= least or not self._is_timed)


compat.hide_from_compiler(Survey.__call__, callees=True)  # it is called inside compiled code too


@atexit.register
def leave() -> None:
    """At exit, and in a forked child such as a loader's worker."""
    if type(sys.getprofile()) is Survey:
        sys.setprofile(None)


def unobserved(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call Paceline's own `work` on replicas or a backward pass, which is timed as a region is."""
    survey = sys.getprofile()
    if type(survey) is not Survey:
        return work(*args, **kwargs)
    with survey.around_region(is_shunned=survey.sees_script()):
        return work(*args, **kwargs)
