"""Look at the operands of the instruction that a traced frame is about to run.

CPython has no API for a frame's value stack, so this module reads it from memory, and never writes
there. `supported` proves the layout on known values, as plain addresses, before any is followed.
"""

import ctypes
import dis
import functools
import sys
import sysconfig
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

VERSION = sys.version_info[:2]
NULL: Any = object()  # an empty stack entry

_WORD = 8
_FRAME_DATA = 24  # PyFrameObject.f_frame, from 3.11
_LOCALS = 80 if VERSION >= (3, 14) else 72  # _PyInterpreterFrame.localsplus
_TOP = 64  # _PyInterpreterFrame.stacktop (3.11) or .stackpointer (3.14)
_OLD_STACK, _OLD_DEPTH = 64, 80  # PyFrameObject.f_valuestack and .f_stackdepth, in 3.10
_TAG = 1 if VERSION >= (3, 14) else 0  # marks a borrowed reference
_DEPTH_IS_STATIC = VERSION in ((3, 12), (3, 13))  # they leave the depth unset while tracing
_NO_FALL_THROUGH = {
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_VARARGS",
    "RERAISE",
}


def local_names(code: CodeType) -> tuple[str, ...]:
    """The name of each of a frame's variables, in the order in which it stores them."""
    cells = code.co_cellvars
    if VERSION >= (3, 11):
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def instructions(code: CodeType) -> dict[int, tuple[dis.Instruction, int]]:
    """Each instruction and the stack's depth before it, by the offset of its trace event."""
    listed = list(dis.get_instructions(code))
    depths = _depths(code, listed) if _DEPTH_IS_STATIC else {}
    found = {}
    start = None
    for instruction in listed:
        start = instruction.offset if start is None else start
        if instruction.opname != "EXTENDED_ARG":
            # Before 3.12, an instruction with a long argument is announced at its prefix.
            offset = instruction.offset if VERSION >= (3, 12) else start
            found[offset] = (instruction, depths.get(instruction.offset, -1))
            start = None
    return found


def _depths(code: CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
    index = {instruction.offset: i for i, instruction in enumerate(listed)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    todo = [(0, 0), *((h.target, h.depth + 1 + h.lasti) for h in handlers)]
    depths: dict[int, int] = {}
    while todo:
        offset, depth = todo.pop()
        for instruction in listed[index[offset] :] if offset not in depths else ():
            if instruction.offset in depths:
                break
            depths[instruction.offset] = depth
            effect = functools.partial(dis.stack_effect, instruction.opcode, instruction.arg)
            if instruction.opcode in dis.hasjrel:
                todo.append((instruction.argval, depth + effect(jump=True)))
            if instruction.opname in _NO_FALL_THROUGH:
                break
            # A generator starts with a value on its stack, which 3.12 does not count.
            depth += 1 if instruction.opname == "RETURN_GENERATOR" else effect(jump=False)
    return depths


class Frame:
    """The variables and stack of one frame. Valid only inside that frame's trace events."""

    __slots__ = ("_base", "_depth", "_locals", "_objects", "_words")

    def __init__(self, frame: FrameType, local_count: int) -> None:
        self._locals = local_count
        self._depth: Any
        if VERSION == (3, 10):
            self._base = _word(id(frame) + _OLD_STACK) - local_count * _WORD
            self._depth = ctypes.c_int.from_address(id(frame) + _OLD_DEPTH)
        else:
            data = _word(id(frame) + _FRAME_DATA)
            self._base = data + _LOCALS
            self._depth = (ctypes.c_size_t if _TAG else ctypes.c_int).from_address(data + _TOP)
        self._words = _Words.from_address(self._base)
        self._objects = _Objects.from_address(self._base)

    def top(self, static_depth: int) -> int:
        """The index just past the top of the stack."""
        if _DEPTH_IS_STATIC:
            if static_depth < 0:
                raise LookupError("an instruction that seemed unreachable ran")
            return self._locals + static_depth
        depth: int = self._depth.value
        if _TAG:
            return (depth - self._base) // _WORD
        return depth if VERSION == (3, 11) else self._locals + depth

    def address(self, index: int) -> int:
        return self._words[index] & ~_TAG  # type: ignore[no-any-return]

    def item(self, index: int) -> Any:
        word = self._words[index]
        if word <= _TAG or word & 2:  # empty, or an integer that 3.14 stores in place
            return NULL
        if word & _TAG:
            return ctypes.cast(word - _TAG, ctypes.py_object).value
        return self._objects[index]


_Words = ctypes.c_size_t * (1 << 24)
_Objects = ctypes.py_object * (1 << 24)


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def follow(frame: FrameType, on_event: Callable[..., Any]) -> None:
    """Have `on_event` called before each of the frame's instructions."""
    frame.f_trace = on_event  # first, or 3.13 ignores the request
    frame.f_trace_lines = False
    frame.f_trace_opcodes = True


def set_trace(on_call: Callable[..., Any] | None) -> None:
    if VERSION == (3, 12):  # which delivers no instruction events until some frame asks
        sys._getframe().f_trace_opcodes = True
    sys.settrace(on_call)


@functools.cache
def supported() -> bool:
    """Whether this interpreter lays out its frames as this module expects."""
    if (
        sys.implementation.name != "cpython"
        or not (3, 10) <= VERSION <= (3, 14)
        or ctypes.sizeof(ctypes.c_void_p) != _WORD
        or sysconfig.get_config_var("Py_GIL_DISABLED")
        or hasattr(sys, "getobjects")  # a debug build, with larger object headers
    ):
        return False

    def probe(first: object, second: object) -> bool:
        return first is second

    first, second = object(), object()
    seen = []
    steps = instructions(probe.__code__)

    def on_event(frame: FrameType, event: str, arg: Any) -> Any:
        if event == "call" and frame.f_code is probe.__code__:
            follow(frame, on_event)
        elif event == "opcode" and steps[frame.f_lasti][0].opname == "IS_OP":
            view = Frame(frame, 2)
            if view.top(steps[frame.f_lasti][1]) == 4:
                seen.extend(map(view.address, range(4)))
        return frame.f_trace

    previous = sys.gettrace()
    set_trace(on_event)
    try:
        probe(first, second)
    finally:
        sys.settrace(previous)
    return seen == [id(first), id(second)] * 2
