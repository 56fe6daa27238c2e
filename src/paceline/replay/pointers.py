"""Find the word of an object that holds one of its fields, so that stamps can watch that too.

A read whose word points at the recorded value has that value: the read keeps it alive, so nothing
else can come to lie there. Each offset is found on a probe, and confirmed on the object itself.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from paceline.replay import kinds, places, stamps
from paceline.replay.trace import frames
from paceline.replay.trace.state import Read

_MANAGED_DICT = 1 << 4 if sys.version_info >= (3, 11) else 0  # among a class's flags
_BEFORE = 4 * frames.WORD  # what CPython keeps in front of an instance of such a class


def word_of(read: Read) -> tuple[int, int] | None:
    """An offset in the read's holder, and what is there for as long as the read holds."""
    place, value = read.place, read.value
    holder = place.args[0]
    if places.is_size(place):
        offset, expected = _offsets().get((kinds.native_base(type(holder)), len)), [value]
    else:
        offset, expected = _pointer_offset(place), [id(value)]
        if value is None and type(holder) is types.FunctionType:
            expected.append(0)  # it has no defaults
    if offset is None or (found := stamps.word(holder, offset)) not in expected:
        return None
    return offset, found


def _pointer_offset(place: places.Place) -> int | None:
    cls = type(place.args[0])
    if places.is_field(place):
        return _offsets().get((type if issubclass(cls, type) else cls, place.args[1]))
    if place.get is not vars or issubclass(cls, type):
        return None
    if cls.__flags__ & _MANAGED_DICT:
        return _offsets().get((object, vars))
    return cls.__dictoffset__ if cls.__dictoffset__ > 0 else None


@functools.cache
def _offsets() -> dict[tuple[type, Any], int | None]:
    class Old:
        pass

    class New:
        pass

    class Child(Old):
        pass

    def function(first: int = 0, *, second: int = 0) -> None:
        pass

    def field(obj: Any, name: str, new: Any) -> int | None:
        return _probe(obj, lambda: id(getattr(obj, name)), lambda: setattr(obj, name, new))

    code = function.__code__.replace(co_name="other")
    news = {"__code__": code, "__defaults__": (1,), "__kwdefaults__": {}}
    found: dict[tuple[type, Any], int | None] = {
        (types.FunctionType, name): field(function, name, new) for name, new in news.items()
    }
    found[types.CellType, "cell_contents"] = field(types.CellType(Old), "cell_contents", New)
    if Old.__flags__ & _MANAGED_DICT:
        found[object, vars] = field(Old(), "__dict__", {})
    found[type, "__mro__"] = _probe(
        Child, lambda: id(Child.__mro__), lambda: setattr(Child, "__bases__", (New,))
    )
    items = [None] * 7
    found[list, len] = _probe(items, items.__len__, items.pop)
    return found


def _probe(obj: Any, content: Callable[[], int], change: Callable[[], Any]) -> int | None:
    """The one word that has the content both before and after the change."""
    cls = type(obj)
    start = -_BEFORE if cls.__flags__ & _MANAGED_DICT else 0
    offsets = range(start, cls.__basicsize__, frames.WORD)
    before = content()
    offsets_before = [offset for offset in offsets if stamps.word(obj, offset) == before]
    change()
    after = content()
    found = [offset for offset in offsets_before if stamps.word(obj, offset) == after]
    return found[0] if len(found) == 1 and after != before else None
