"""Choose the moment at which the script's signal handlers run.

Python runs a handler between any two instructions. In the midst of Paceline's work, the handler's
operations would enter a tape or be undone with a trial, and its exception would pass for a fault of
ours. So it waits until the script's own code goes on, as it does for a long native call.
The stack says where a signal has landed, so there is no state for an exception to leave behind.
"""

import _thread
import functools
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar, cast

from paceline import tracebacks
from paceline.replay.refusal import outside

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[int, FrameType | None], Any]

_PATIENCE_SECONDS = 1.0
_CHILD = getattr(signal, "SIGCHLD", None)  # a loader gets one whenever the job is suspended


class _Due(NamedTuple):
    handler: Handler
    since: float
    error: BaseException | None = None  # the handler has run, and only this is left to raise


waiting: dict[int, _Due] = {}
watched: set[int] = set()  # the threads in which even the script's code is being recorded
_deaf: dict[int, CodeType] = {}
# Paceline keeps many objects in weak containers, whose callbacks are deaf too.
_WEAK_FILES = (weakref.__file__, weakref.WeakSet.add.__code__.co_filename)


def held(work: Callable[..., T], /, *args: Any) -> T:
    """Handlers wait until it is over, or until it calls `through`."""
    try:
        return _holding(work, args)
    finally:
        if waiting:
            deliver()


def _holding(work: Callable[..., T], args: tuple[Any, ...]) -> T:
    return work(*args)


def through(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Call the script's code, which may itself be waiting for a handler."""
    if waiting:
        deliver()
    return function(*args, **kwargs)


def deaf(function: F) -> F:
    """Mark a callback from which no exception would reach the script."""
    _deaf[id(function.__code__)] = function.__code__
    return function


def are_overdue() -> bool:
    """For held work that depends on the script's code, and so might never end without them."""
    limit = time.perf_counter() - _PATIENCE_SECONDS
    is_late = any(due.since <= limit for number, due in waiting.copy().items() if number != _CHILD)
    return is_late and is_main_thread()


def allow_ctrl_c() -> None:
    """For long work, at a point where it can be abandoned. Python's own handler only unwinds."""
    if _is_ctrl_c(signal.SIGINT) and is_main_thread():
        run(signal.SIGINT, None)


def _is_ctrl_c(number: int) -> bool:
    """Whether that signal is waiting, and has yet to raise KeyboardInterrupt."""
    due = waiting.get(number)
    return due is not None and due.handler is signal.default_int_handler and due.error is None


def receive(handler: Handler, number: int, frame: FrameType | None) -> object:
    """A signal has come. The result must be returned to Python as the handler's."""
    insists = _is_ctrl_c(number)
    waiting.setdefault(number, _Due(handler, time.perf_counter()))
    return run(number, frame) if insists or not _is_held(frame) else None


def deliver() -> None:
    """Run the handlers that are waiting, unless they must wait longer."""
    frame = sys._getframe()
    if not _is_held(frame) and is_main_thread():
        _run_all(list(waiting), frame)


def _run_all(numbers: list[int], frame: FrameType) -> None:
    if numbers:
        try:
            run(numbers[0], frame)
        finally:
            _run_all(numbers[1:], frame)


def run(number: int, frame: FrameType | None) -> object:
    if (due := waiting.pop(number, None)) is None:  # a second signal has seen to it meanwhile
        return None
    try:
        if due.error is not None:
            raise due.error
        due.handler(number, outside(frame))
    except BaseException as error:
        if not _is_deaf(frame):
            tracebacks.strip(error)
            raise
        waiting[number] = due._replace(error=error)
        return _repeater(number)()
    return None


@functools.cache
def _repeater(number: int) -> type:
    """An instance has Python call the handler again, once the handler's result has been dropped.

    Asked for from Python code, that call would come at once, and so in the same place.
    """
    again = staticmethod(functools.partial(_thread.interrupt_main, cast(Any, number)))
    return type("Repeater", (), {"__del__": again})


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _is_held(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _holding.__code__:
        if frame.f_code is through.__code__:
            return threading.get_ident() in watched
        frame = frame.f_back
    return frame is not None


def _is_deaf(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not through.__code__:
        code = frame.f_code
        if id(code) in _deaf or (code.co_filename in _WEAK_FILES and "remove" in code.co_name):
            return True
        frame = frame.f_back
    return False
