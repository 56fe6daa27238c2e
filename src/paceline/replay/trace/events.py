"""Tell a tracer about the frames and instructions that this thread runs.

From Python 3.12 that is `sys.monitoring`, which can leave single instructions out and does not
slow the tracer's own code. Before that it is `sys.settrace`.
"""

import functools
import sys
import threading
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any, Protocol

from paceline.replay.refusal import OWN_CODE, Refusal
from paceline.replay.trace import variables


class Follower(Protocol):
    frame: FrameType

    @property
    def wanted(self) -> Container[int]:
        """The offsets of the instructions that it needs to hear of."""

    def step(self, offset: int) -> None: ...
    def leave(self, result: Any) -> None: ...
    def fail(self) -> None: ...


class Listener(Protocol):
    silence: Callable[[], None]  # set here; it ends the events before the call is over

    @property
    def current(self) -> Follower | None: ...
    def enter(self, frame: FrameType) -> Follower | None: ...
    def stop(self, error: BaseException | None = None) -> None: ...


def _by_settrace(listener: Listener, call: Callable[[], Any]) -> Any:
    @variables.spared
    def on_call(frame: FrameType, event: str, arg: Any) -> Any:
        if frame.f_code.co_filename.startswith(OWN_CODE):
            return None
        follower = listener.enter(frame)
        if follower is None:
            return None
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        wanted, step = follower.wanted, follower.step

        @variables.spared
        def on_event(frame: FrameType, event: str, arg: Any) -> None:
            if event == "opcode":
                if frame.f_lasti in wanted:
                    step(frame.f_lasti)
            elif event == "return":
                frame.f_trace = None  # which refers to the frame itself
                follower.leave(arg)
            elif event == "exception":
                follower.fail()

        return on_event

    def silence() -> None:
        if sys.gettrace() in (on_call, None):
            sys.settrace(previous)

    previous, listener.silence = sys.gettrace(), silence
    sys.settrace(on_call)
    try:
        return call()
    finally:
        if sys.gettrace() is not on_call:
            listener.stop(Refusal("was interrupted, or started a debugger"))
        silence()


def _by_monitoring(listener: Listener, call: Callable[[], Any]) -> Any:
    monitoring: Any = getattr(sys, "monitoring")  # noqa: B009
    events, disable, tool = monitoring.events, monitoring.DISABLE, _tool()
    thread, get_frame = threading.get_ident(), sys._getframe
    local = events.INSTRUCTION | events.PY_RETURN | events.PY_YIELD
    followed: dict[int, CodeType] = {}

    def on_throw(code: CodeType, offset: int, error: Any) -> None:
        on_start(code, offset, get_frame(1))

    def on_start(code: CodeType, offset: int, frame: FrameType | None = None) -> Any:
        if code.co_filename.startswith(OWN_CODE):
            return disable
        if threading.get_ident() != thread:
            return None
        if listener.enter(frame or get_frame(1)) is not None and id(code) not in followed:
            followed[id(code)] = code
            monitoring.set_local_events(tool, code, local)
        return None

    def on_instruction(code: CodeType, offset: int) -> Any:
        follower = listener.current
        if follower is not None and follower.frame is get_frame(1):
            if offset not in follower.wanted:
                return disable
            follower.step(offset)
        return None

    def on_return(code: CodeType, offset: int, result: Any) -> None:
        follower = listener.current
        if follower is not None and follower.frame is get_frame(1):
            follower.leave(result)

    def on_unwind(code: CodeType, offset: int, error: Any) -> None:
        follower = listener.current
        if follower is not None and follower.frame is get_frame(1):
            follower.leave(None)

    def on_raise(code: CodeType, offset: int, error: Any) -> None:
        follower = listener.current
        if follower is not None and follower.frame is get_frame(1):
            follower.fail()

    callbacks = {
        events.PY_START: on_start,
        events.PY_RESUME: on_start,
        events.PY_THROW: on_throw,
        events.INSTRUCTION: on_instruction,
        events.PY_RETURN: on_return,
        events.PY_YIELD: on_return,
        events.PY_UNWIND: on_unwind,
        events.RAISE: on_raise,
    }

    def silence() -> None:
        monitoring.set_events(tool, 0)
        while followed:
            monitoring.set_local_events(tool, followed.popitem()[1], 0)

    listener.silence = silence
    for event, callback in callbacks.items():
        monitoring.register_callback(tool, event, callback)
    monitoring.set_events(tool, sum(callbacks) & ~local)
    try:
        return call()
    finally:
        silence()
        for event in callbacks:
            monitoring.register_callback(tool, event, None)


@functools.cache
def _tool() -> int:
    monitoring: Any = getattr(sys, "monitoring")  # noqa: B009
    for tool in (4, 3):  # the two that Python reserves for nothing else
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "paceline")
            return tool
    raise Refusal("cannot be watched, since other tools hold all of Python's monitoring slots")


watch = _by_monitoring if sys.version_info >= (3, 12) else _by_settrace
