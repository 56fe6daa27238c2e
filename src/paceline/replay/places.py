"""Places in Python's state that a region reads or writes, and how to reach them again later."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from paceline.replay import kinds
from paceline.replay.kinds import MISSING


class Place(NamedTuple):
    """Its value is `get(*args)`. Getters are C functions where possible, for checking in bulk."""

    get: Callable[..., Any]
    args: tuple[Any, ...]

    def value(self) -> Any:
        return self.get(*self.args)

    def token(self) -> Hashable:
        """Names the place without comparing its holder."""
        return (self.get, id(self.args[0]), *self.args[1:2])


def item(mapping: dict[Any, Any], key: Any) -> Place:
    return Place(dict.get, (mapping, key, MISSING))


def element(sequence: list[Any], index: int) -> Place:
    return Place(list.__getitem__, (sequence, index))


def field(obj: Any, name: str) -> Place:
    """An attribute that C code provides, such as a slot or a tensor's `grad`."""
    return Place(getattr if _is_plain(obj) else _field, (obj, name))


def hidden(obj: Any, name: str) -> Place:
    """An attribute that an object without a `__dict__` may have nonetheless."""
    return Place(_field, (obj, name))


def is_field(place: Place) -> bool:
    return place.get is getattr or place.get is _field


def _is_plain(obj: Any) -> bool:
    return kinds.is_tensor(obj) or not kinds.is_mutable_class(type(obj))


def _field(obj: Any, name: str) -> Any:
    base = kinds.native_base(type(obj))
    try:
        return base.__getattribute__(obj, name)
    except AttributeError:
        return MISSING


def result(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Place:
    """What a function that only looks something up returns."""
    return Place(_result, (function, (args, tuple(kwargs.items()))))


def _result(function: Callable[..., Any], call: tuple[Any, Any]) -> Any:
    return function(*call[0], **dict(call[1]))


def part(place: Place, index: int) -> Place:
    """An item of the tuple that a place holds."""
    return Place(_part, (place.args[0], (place.token(), index), place))


def _part(holder: Any, name: tuple[Hashable, int], place: Place) -> Any:
    return place.value()[name[1]]


def outline(place: Place) -> Place:
    """The class and length of the tuple that a place holds."""
    return Place(_outline, (place.args[0], (place.token(),), place))


def _outline(holder: Any, name: Hashable, place: Place) -> tuple[type, int]:
    value = place.value()
    return type(value), tuple.__len__(value)


def inputs_for(place: Place, old: Any, new: Any) -> set[Hashable] | None:
    """What would have to be inputs for a tape to allow both values. None if nothing would do."""
    if kinds.same(old, new):
        return set()
    if any(is_a(old) and is_a(new) for is_a in (kinds.is_float, kinds.is_tensor)):
        return {place.token()}
    if type(old) is not tuple or type(new) is not tuple or len(old) != len(new):
        return None
    parts = [inputs_for(part(place, i), *pair) for i, pair in enumerate(zip(old, new, strict=True))]
    return None if None in parts else {place.token()}.union(*filter(None, parts))


def size(container: Any) -> Place:
    return Place(len if type(container) in kinds.CONTAINERS else _size, (container,))


def is_size(place: Place) -> bool:
    return place.get is len or place.get is _size


def _size(container: Any) -> int:
    base = kinds.native_base(type(container))
    return base.__len__(container)  # type: ignore[no-any-return]


def order(container: Any) -> Place:
    return Place(tuple if type(container) in kinds.CONTAINERS else keys, (container,))


def keys(container: Any) -> tuple[Any, ...]:
    base = kinds.native_base(type(container))
    return tuple(base.__iter__(container))


def array(numbers: Any) -> Place:
    return Place(_array, (numbers,))


def is_array(place: Place) -> bool:
    return place.get is _array


def _array(numbers: Any) -> tuple[Any, ...]:
    return numbers.shape, numbers.dtype, numbers.tobytes()


# These getters make a new value each time, so it is compared with `==` and not with `is`.
BY_VALUE = frozenset({len, _size, tuple, keys, _array})


class Batch:
    """Many places, read at C speed."""

    def __init__(self, places: list[Place]) -> None:
        runs = itertools.groupby(places, key=lambda place: place.get)
        self._runs = [(get, [place.args for place in run]) for get, run in runs]

    def values(self) -> list[Any]:
        found: list[Any] = []
        for get, args in self._runs:
            found += itertools.starmap(get, args)
        return found


class Target(NamedTuple):
    """A place that a region wrote, and what stores a value there."""

    place: Place
    store: Callable[[Any, Any, Any], None]
    holder: Any
    key: Any


def store_item(container: Any, key: Any, value: Any) -> None:
    base = kinds.native_base(type(container))
    if value is not MISSING:
        base.__setitem__(container, key, value)
    elif base.__contains__(container, key):
        base.__delitem__(container, key)


def store_field(obj: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(obj, type) else object
    if value is not MISSING:
        base.__setattr__(obj, name, value)
    elif not isinstance(obj, type) or name in vars(obj):
        base.__delattr__(obj, name)
