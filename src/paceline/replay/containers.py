"""Take tuples, lists, dictionaries and plain objects apart, and make new ones like them."""

import collections
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from paceline.replay import kinds


class Layout(NamedTuple):
    """All of a container but its parts, which are its items, attributes and slots, in order."""

    cls: type
    keys: tuple[Any, ...] | int  # a mapping's keys, or a sequence's length
    attributes: tuple[str, ...] = ()
    slots: tuple[str, ...] = ()


def take_apart(obj: Any) -> tuple[Layout, list[Any]] | None:
    cls = type(obj)
    if cls is tuple or cls is list:
        return Layout(cls, len(obj)), list(obj)
    if cls is dict:
        return Layout(cls, tuple(obj)), list(obj.values())
    base = kinds.native_base(cls)
    keys: tuple[Any, ...] | int
    if base in kinds.MAPPINGS:
        keys = tuple(base.__iter__(obj))
        parts = [dict.__getitem__(obj, key) for key in keys]
    elif issubclass(base, tuple) or base is list:
        parts = list(base.__iter__(obj))
        keys = len(parts)
    elif base is object or base is types.SimpleNamespace:
        keys, parts = 0, []
    else:
        return None
    attributes = kinds.instance_dict(obj) or {}
    slots = {
        name: value for name in _slots(cls) if (value := _slot(obj, name)) is not kinds.MISSING
    }
    layout = Layout(cls, keys, tuple(attributes), tuple(slots))
    return layout, [*parts, *attributes.values(), *slots.values()]


def assemble(layout: Layout, parts: Sequence[Any]) -> Any:
    """A container of that layout, made without running its class's Python."""
    base = kinds.native_base(layout.cls)
    count = layout.keys if isinstance(layout.keys, int) else len(layout.keys)
    if issubclass(base, tuple):
        obj = base.__new__(layout.cls, parts[:count])
    else:
        obj = base.__new__(layout.cls)
        if base is list:
            list.extend(obj, parts[:count])
        elif not isinstance(layout.keys, int):
            for key, part in zip(layout.keys, parts, strict=False):
                base.__setitem__(obj, key, part)
    if layout.attributes:
        attributes = kinds.instance_dict(obj)
        assert attributes is not None
        attributes.update(zip(layout.attributes, parts[count:], strict=False))
    for name, part in zip(layout.slots, parts[count + len(layout.attributes) :], strict=True):
        object.__setattr__(obj, name, part)
    return obj


def _slots(cls: type) -> list[str]:
    names = [
        name
        for parent in cls.__mro__
        if "__slots__" in vars(parent)
        for name, member in vars(parent).items()
        if type(member) is types.MemberDescriptorType
    ]
    return [*names, "default_factory"] if issubclass(cls, collections.defaultdict) else names


def _slot(obj: Any, name: str) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return kinds.MISSING
