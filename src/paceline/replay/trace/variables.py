"""Keep trace and profile functions from changing a frame's variables on Python 3.10.

Around each call of one, that version copies the frame's variables to the dictionary that `locals()`
returns, and then back. So a dictionary that the script has kept changes, the copy keeps tensors
alive, and what a thread or a signal handler wrote to a closure meanwhile is undone.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

ARE_COPIED = sys.version_info < (3, 11)

_Hook = TypeVar("_Hook", bound=Callable[..., Any])


def spared(hook: _Hook) -> _Hook:
    """For a trace function or method. What is copied back is then up to date."""
    if not ARE_COPIED:
        return hook

    def call(*args: Any) -> Any:
        try:
            return hook(*args)
        finally:
            # This copies them anew. Threads and handlers get their turn only at calls and jumps.
            args[-3].f_locals  # noqa: B018

    return call  # type: ignore[return-value]


def may_follow(frame: FrameType) -> bool:
    return not (_has_copy(frame) and _uses_copy(frame.f_code))


def drop_copy(frame: FrameType) -> None:
    """Of a frame that `may_follow` allowed, and only `spared` hooks have followed."""
    if _has_copy(frame):
        frame.f_locals.clear()


def _has_copy(frame: FrameType) -> bool:
    return ARE_COPIED and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


@functools.lru_cache(maxsize=1024)
def _uses_copy(code: CodeType) -> bool:
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        name = first.argval if first.opname == "LOAD_GLOBAL" else None
        is_called_bare = (second.opname, second.arg) == ("CALL_FUNCTION", 0)
        if name in ("locals", "exec") or (name == "vars" and is_called_bare):
            return True
    return "f_locals" in code.co_names
