"""The classes, functions and modules that the user wants run as written."""

import inspect
import sys
import weakref
from types import CodeType, FrameType
from typing import Any

from paceline.replay import compat
from paceline.replay.refusal import OWN_CODE

names: frozenset[str] = frozenset()
_codes: set[CodeType] = set()
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def add(target: Any) -> None:
    function = inspect.unwrap(getattr(target, "__func__", target))
    if inspect.isfunction(function):
        _codes.add(function.__code__)
    else:
        _objects[id(target)] = target


def names_code(code: CodeType) -> bool:
    if _codes and code in _codes:
        return True
    is_named = code.co_name in names or getattr(code, "co_qualname", None) in names
    return is_named and not code.co_filename.startswith(OWN_CODE)


def names_object(obj: Any) -> bool:
    if not names and not _objects:
        return False
    return id(obj) in _objects or any(
        id(cls) in _objects or not names.isdisjoint(_names_of(cls)) for cls in type(obj).__mro__
    )


def _names_of(cls: type) -> tuple[str, ...]:
    return cls.__name__, cls.__qualname__, f"{cls.__module__}.{cls.__qualname__}"


def in_skipped_module() -> bool:
    frame: FrameType | None = sys._getframe() if names or _objects else None
    while frame is not None:
        if frame.f_code.co_name == compat.INNER_CALL and names_object(frame.f_locals.get("self")):
            return True
        frame = frame.f_back
    return False


def in_skipped_function() -> bool:
    frame: FrameType | None = sys._getframe() if names or _codes else None
    while frame is not None and not names_code(frame.f_code):
        frame = frame.f_back
    return frame is not None
