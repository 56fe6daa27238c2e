"""Look at the operands of the instruction that a traced frame is about to run.

CPython has no API for a frame's value stack, so this module reads it from memory, and never writes
there. `supported` proves the layout on known values, as plain addresses, before any is followed.
"""

import contextlib
import ctypes
import dis
import functools
import sys
import sysconfig
from types import CellType, CodeType, FrameType
from typing import Any

from paceline.replay.refusal import Refusal
from paceline.replay.trace import events

VERSION = sys.version_info[:2]
NULL: Any = object()  # an empty stack entry

WORD = 8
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


def has_handler(code: CodeType) -> bool:
    """Whether it has a `try`, or uses `contextlib.suppress`. No other `with` counts."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    has_try = names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")
    return has_try or "SETUP_FINALLY" in names or "suppress" in code.co_names  # 3.10's `try`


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
            self._base = word_at(id(frame) + _OLD_STACK) - local_count * WORD
            self._depth = ctypes.c_int.from_address(id(frame) + _OLD_DEPTH)
        else:
            data = word_at(id(frame) + _FRAME_DATA)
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
            return (depth - self._base) // WORD
        return depth if VERSION == (3, 11) else self._locals + depth

    def address(self, index: int) -> int:
        return self._words[index] & ~_TAG  # type: ignore[no-any-return]

    def argument(self, index: int) -> Any:
        """A positional argument of a frame that has just begun."""
        item = self.item(index)
        return item.cell_contents if type(item) is CellType else item

    def item(self, index: int) -> Any:
        word = self._words[index]
        if word <= _TAG or word & 2:  # empty, or an integer that 3.14 stores in place
            return NULL
        if word & _TAG:
            return ctypes.cast(word - _TAG, ctypes.py_object).value
        return self._objects[index]


_Words = ctypes.c_size_t * (1 << 24)
_Objects = ctypes.py_object * (1 << 24)


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


class _Probe:
    """Checks the layout against a frame whose variables and operands are known."""

    def __init__(self) -> None:
        self.current: _Probe | None = None
        self.seen: list[int] = []
        self.steps = instructions(_probed.__code__)
        self.wanted = {at for at, step in self.steps.items() if step[0].opname == "IS_OP"}

    def enter(self, frame: FrameType) -> "_Probe | None":
        if frame.f_code is not _probed.__code__:
            return None
        self.frame, self.current = frame, self
        return self

    def step(self, offset: int) -> None:
        view = Frame(self.frame, 2)
        if view.top(self.steps[offset][1]) == 4:
            self.seen += map(view.address, range(4))

    def leave(self, result: Any = None) -> None:
        self.current = None
        vars(self).pop("frame", None)  # it leads to the script's frames, and so to its tensors

    fail = stop = leave


def _probed(first: object, second: object) -> bool:
    return first is second


_probed.__code__ = _probed.__code__.replace(co_filename="<probe>")  # Paceline's files go unwatched


@functools.cache
def supported() -> bool:
    """Whether this interpreter lays out its frames as this module expects."""
    if (
        sys.implementation.name != "cpython"
        or not (3, 10) <= VERSION <= (3, 14)
        or ctypes.sizeof(ctypes.c_void_p) != WORD
        or sysconfig.get_config_var("Py_GIL_DISABLED")
        or hasattr(sys, "getobjects")  # a debug build, with larger object headers
    ):
        return False
    probe: Any = _Probe()
    first, second = object(), object()
    with contextlib.suppress(Refusal):
        events.watch(probe, lambda: _probed(first, second))
    return bool(probe.seen == [id(first), id(second)] * 2)
