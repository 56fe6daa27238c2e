"""The log of what a call read from, and wrote to, the objects that existed before it.

An object is *external* once it has been read from an external place; globals, classes and modules
always are. All else was made by the call, and needs neither guards nor repeating.
"""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from paceline.replay import kinds, places
from paceline.replay.kinds import MISSING
from paceline.replay.places import Place, Target
from paceline.replay.recorder import Recorder
from paceline.replay.refusal import Refusal, Where
from paceline.replay.signature import Arguments
from paceline.replay.trace.inputs import Inputs
from paceline.replay.trace.numbers import Numbers

_MOST_READS = 2_000_000
_CONVERSIONS = tuple(
    f"__{name}__"
    for name in """bool len iter reversed contains getitem format str repr eq ne lt le gt ge hash
    float int index abs round call""".split()
)
_WRAPPED = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


class Read(NamedTuple):
    place: Place
    value: Any
    where: Where | None


@dataclass
class _Before:
    """A container as the call found it."""

    container: Any
    keys: tuple[Any, ...]
    values: list[Any]


class State:
    def __init__(
        self, recorder: Recorder, arguments: Arguments, root: Any, changing: frozenset[Hashable]
    ) -> None:
        self.numbers = Numbers(recorder)
        self.inputs = Inputs(recorder, self.numbers, arguments, changing)
        self.reads: dict[Hashable, Read] = {}
        self.writes: dict[Hashable, tuple[Target, Where | None]] = {}
        self.external: dict[int, Any] = {}
        self.arguments = {id(item): i for i, item in enumerate(arguments.containers)}
        # Attributes of external objects, and globals, that need no second look: by id and name.
        self.followed: set[tuple[int, Any]] = set()
        self.examined: dict[int, Any] = {}  # by id, large things that need no second look
        # New tensors whose `.grad` was assigned, by id. Asking a non-leaf for it could warn.
        self.graded: dict[int, weakref.ref[Any]] = {}  # a callback would be traced as the script's
        self.variable_depths: dict[int, int] = {}  # context variables' sets less their resets
        self.where: Callable[[], Where | None] = lambda: None
        self._root = root
        self._changing = changing
        self._seen: set[Hashable] = set()
        self._before: dict[int, _Before] = {}
        self._mutated: dict[int, Where | None] = {}
        self._found: dict[tuple[type, str, bool], Any] = {}
        self._vetted: set[type] = set()
        self._converted: set[type] = set()
        self._typed: set[int] = {id(root)}  # the signature has the root's class
        self._dicts: dict[int, dict[str, Any] | None] = {}
        self._argument_dicts = {id(kinds.instance_dict(item)) for item in arguments.containers}
        for item in (root, *arguments.objects):
            self.adopt(item)

    def is_external(self, obj: Any) -> bool:
        return id(obj) in self.external or issubclass(type(obj), (type, types.ModuleType))

    def adopt(self, obj: Any) -> None:
        """Note that `obj`, and whatever it holds immutably, existed before the call."""
        cls = type(obj)
        if cls is float or (cls not in kinds.CONTAINERS and kinds.is_float(obj)):
            self.numbers.constant(obj)
        elif cls not in kinds.ATOMS and id(obj) not in self.external:
            self.external[id(obj)] = obj
            self._adopt_parts(obj, cls)

    def _adopt_parts(self, obj: Any, cls: type) -> None:
        if cls in kinds.CONTAINERS:
            return
        if Tensor in cls.__mro__:
            self.inputs.add_known(obj)
        elif cls is types.FunctionType:
            self.read(places.field(obj, "__code__"))
            self.read(places.field(obj, "__defaults__"))
            self.contents(self.read(places.field(obj, "__kwdefaults__")))
        elif cls is types.MappingProxyType:
            self.adopt(kinds.proxied(obj))
        elif issubclass(cls, tuple | frozenset):
            for part in places.keys(obj):
                self.adopt(part)
        else:
            for name in _WRAPPED.get(kinds.native_base(cls), ()):
                self.adopt(getattr(obj, name))

    # Reading

    def read(self, place: Place, value: Any = MISSING, moves: bool = False) -> Any:
        """Guard a place. `moves` says that it is expected to hold a new tensor at each call."""
        value = place.value() if value is MISSING else value
        token = place.token()
        if token not in self._seen:
            self._first_read(place, token, value, moves)
        return value

    def _first_read(self, place: Place, token: Hashable, value: Any, moves: bool) -> None:
        if self._mutated and id(place.args[0]) in self._mutated:
            return
        self._seen.add(token)
        if len(self._seen) > _MOST_READS:
            raise Refusal("reads too much Python state to guard")
        if value is MISSING or value is None:
            self.reads[token] = Read(place, value, self.where())
        elif type(value) is tuple and token in self._changing:
            self.read(places.outline(place))
            for index in range(len(value)):
                self.read(places.part(place, index))
        elif not self.inputs.add_fetched(place, value, moves, self.where):
            self.reads[token] = Read(place, value, self.where())
            if place.get not in places.BY_VALUE:
                self.adopt(value)

    def item(self, mapping: Any, key: Any) -> Any:
        """`read`, for the commonest kind of place."""
        value = dict.get(mapping, key, MISSING)
        token = (dict.get, id(mapping), key)
        if token not in self._seen:
            self._first_read(Place(dict.get, (mapping, key, MISSING)), token, value, False)
        return value

    def lookup(self, cls: type, name: str, everywhere: bool = False) -> Any:
        """Find and guard a class attribute; `everywhere` guards overridden ones too."""
        if (cls, name, everywhere) in self._found:
            return self._found[cls, name, everywhere]
        found = MISSING
        if kinds.is_mutable_class(cls):
            self.read(places.field(cls, "__mro__"))
        for parent in cls.__mro__:
            if kinds.is_mutable_class(parent):
                value = self.item(kinds.class_dict(parent), name)
            else:
                value = vars(parent).get(name, MISSING)
            found = value if found is MISSING else found
            if found is not MISSING and not everywhere:
                break
        self._found[cls, name, everywhere] = found
        return found

    def class_of(self, obj: Any) -> type:
        cls = type(obj)
        if cls not in self._vetted:
            self._vetted.add(cls)
            if not kinds.is_tensor(obj) and (name := kinds.odd_special_method(cls)) is not None:
                raise Refusal(f"uses a {cls.__name__}, whose {name} is native code")
        if id(obj) not in self._typed and id(obj) in self.external:
            self._typed.add(id(obj))
            if kinds.is_mutable_class(cls) and Tensor not in cls.__mro__:
                self.read(Place(type, (obj,)))
        return cls

    def conversions(self, cls: type) -> None:
        """Guard the special methods that native code would call, lest a class gain one."""
        if cls not in self._converted:
            self._converted.add(cls)
            for name in _CONVERSIONS if kinds.is_mutable_class(cls) else ():
                self.lookup(cls, name)

    def dict_of(self, obj: Any) -> dict[str, Any] | None:
        """The attributes of an external object."""
        if id(obj) not in self._dicts:
            getter = self.lookup(type(obj), "__dict__")
            if getter is not MISSING and not isinstance(getter, kinds.NATIVE_FIELDS):
                raise Refusal(f"uses a {type(obj).__name__}, which hides its own `__dict__`")
            self.adopt(obj)
            attributes = self._dicts[id(obj)] = kinds.instance_dict(obj)
            if attributes is not None and obj is self._root:
                self.adopt(attributes)  # a guard that held the root would keep it alive
            elif attributes is not None:
                overridden = self.lookup(type(obj), "__getattribute__")
                plain = type(overridden) is types.WrapperDescriptorType
                self.read(Place(vars, (obj,)) if plain else places.field(obj, "__dict__"))
        return self._dicts[id(obj)]

    def size(self, container: Any) -> int:
        place, before = places.size(container), self._before.get(id(container))
        size: int = place.value()
        self.read(place, len(before.keys) if before else size)
        return size

    def contents(self, container: Any) -> None:
        """Guard every item of a container, if it is an external one."""
        base = kinds.native_base(type(container))
        if base not in kinds.CONTAINERS or id(container) not in self.external:
            return
        if (State.contents, id(container)) in self._seen:
            return
        self._seen.add((State.contents, id(container)))
        if base is list:
            self.size(container)
            for index in range(list.__len__(container)):
                self.read(places.element(container, index))
            return
        before = self._before.get(id(container))
        for key in self.read(places.order(container), before.keys if before else MISSING):
            self.adopt(key)
            if base is not set:
                self.item(container, key)

    def arrays(self) -> Iterator[Any]:
        """The external NumPy arrays that the call has read."""
        return (read.place.args[0] for read in self.reads.values() if places.is_array(read.place))

    # Writing

    def is_writable(self, holder: Any) -> bool:
        """Whether a write to `holder` outlives the call, and so has to be repeated."""
        if id(holder) in self.arguments or id(holder) in self._argument_dicts:
            raise Refusal(f"changes a {type(holder).__name__} that it was given as an argument")
        return self.is_external(holder)

    def write(self, target: Target) -> None:
        token = target.place.token()
        self._seen.add(token)
        self.writes[token] = (target, self.where())
        if isinstance(target.holder, type):
            self._found.clear()
            self.followed.clear()

    def write_item(self, container: Any, key: Any) -> None:
        self._remember(container)
        reach = places.element if isinstance(container, list) else places.item
        self.write(Target(reach(container, key), places.store_item, container, key))

    def mutate(self, container: Any) -> None:
        """The container is about to change in a way that depends on what it holds."""
        self.contents(container)
        self._remember(container)
        self._mutated.setdefault(id(container), self.where())

    def _remember(self, container: Any) -> None:
        if id(container) not in self._before:
            keys = places.keys(container)
            values = [dict.get(container, k) for k in keys] if isinstance(container, dict) else []
            self._before[id(container)] = _Before(container, keys, values)

    def finish(self) -> None:
        """Turn what became of the mutated containers into writes."""
        if any(self.variable_depths.values()):
            raise Refusal("leaves a context variable set")
        for identity, where in self._mutated.items():
            before = self._before[identity]
            container, keys = before.container, places.keys(before.container)
            if isinstance(container, dict):
                old = dict(zip(before.keys, before.values, strict=True))
                for key in {**old, **dict.fromkeys(keys)}:
                    if dict.get(container, key, MISSING) is not old.get(key, MISSING):
                        self.write_item(container, key)
                survivors = tuple(key for key in before.keys if dict.__contains__(container, key))
                kept = kinds.same(keys[: len(survivors)], survivors)
            else:
                kept = kinds.same(keys, before.keys)
            if not kept:
                raise Refusal(f"changes a {type(container).__name__} that outlives it", where)
