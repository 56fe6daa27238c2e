"""Classify Python objects without running any of their own code."""

import collections
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")
MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
_HINT_PARTS = ("__origin__", "__args__", "__metadata__", "__unpacked__")

# Immutable, with nothing inside: an equal value serves as well as the same object.
ATOMS = frozenset(
    {
        *(type(None), bool, int, float, complex, str, bytes, range, type(...)),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    }
)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
CONTAINERS = frozenset({*MAPPINGS, list, set})
NATIVE_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_mutable_class(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE) and not cls.__flags__ & _IMMUTABLE_TYPE


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember what a function says of each class."""
    return functools.lru_cache(maxsize=4096)(function)


@by_class
def is_from_pybind(cls: type) -> bool:
    return any(parent.__module__ == "pybind11_builtins" for parent in cls.__mro__)


@by_class
def native_base(cls: type) -> Any:
    """The class written in C that gives instances of `cls` their layout."""
    while (
        is_mutable_class(cls)
        and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
        and not is_from_pybind(cls)
    ):
        cls = cls.__base__ or object
    return cls


# A dictionary whose items are its attributes is commonly made of these.
ITEM_GETTERS = (dict.get, dict.__getitem__)
_BORROWED = {
    "__getattr__": ITEM_GETTERS,
    "__setattr__": (dict.__setitem__,),
    "__delattr__": (dict.__delitem__,),
}
_SPECIAL_METHODS = {
    name
    for cls in (type, int, float, list, dict, property, types.GeneratorType, torch.Tensor)
    for name in dir(cls)
    if name.startswith("__") and callable(inspect.getattr_static(cls, name))
} - {"__class__", "__new__", "__class_getitem__"} | {
    "__getattr__",
    "__missing__",
    "__enter__",
    "__exit__",
}


def odd_special_method(cls: type) -> str | None:
    """One that Python would call unseen: neither Python code nor a native class's own."""
    for parent in cls.__mro__:
        is_written_in_python = parent is not object and native_base(parent) is not parent
        for name in _SPECIAL_METHODS.intersection(vars(parent)) if is_written_in_python else ():
            method = vars(parent)[name]
            method = method.__func__ if isinstance(method, (classmethod, staticmethod)) else method
            owner = getattr(method, "__objclass__", None)
            is_own = owner is not None and (method.__name__ == name or owner in ATOMS)
            is_seen = method is None or type(method) is types.FunctionType
            if not (is_own or is_seen or any(method is ok for ok in _BORROWED.get(name, ()))):
                return name
    return None


def class_dict(cls: type) -> dict[str, Any]:
    """The dictionary behind `vars(cls)`, for reading only."""
    return proxied(vars(cls))  # type: ignore[no-any-return]


def proxied(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def instance_dict(obj: Any) -> dict[str, Any] | None:
    try:
        found = native_base(type(obj)).__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None  # a generic alias shows its class's


def is_tensor(obj: Any) -> bool:
    return torch.Tensor in type(obj).__mro__


def is_numpy(obj: Any, name: str) -> bool:
    cls = getattr(sys.modules.get("numpy"), name, None)
    return cls is not None and issubclass(type(obj), cls)


def keras_layer() -> Any:
    """The class of all Keras layers, or None until the script has imported it."""
    return getattr(getattr(sys.modules.get("keras"), "layers", None), "Layer", None)


def is_float(obj: Any) -> bool:
    return type(obj) is float or (issubclass(type(obj), float) and _is_numpy_number(obj))


def is_atom(obj: Any) -> bool:
    return type(obj) in ATOMS or _is_numpy_number(obj)


def _is_numpy_number(obj: Any) -> bool:
    is_number = is_numpy(obj, "number") or is_numpy(obj, "bool_")
    return is_number and not is_mutable_class(type(obj))


def _is_only_its_fields(cls: type) -> bool:
    """A named tuple without attributes, such as those that saving a Keras model makes anew."""
    return issubclass(cls, tuple) and hasattr(cls, "_make") and not cls.__dictoffset__


def _hint_parts(obj: Any) -> tuple[Any, ...] | None:
    """Those of a type hint such as `Union[int, str]`, which `typing` makes anew now and then."""
    if type(obj).__module__ != "typing" and type(obj) not in (types.GenericAlias, types.UnionType):
        return None
    origin, args, *rest = (getattr(obj, name, None) for name in _HINT_PARTS)
    return None if args is None else (origin, args, *rest)


def same(first: Any, second: Any) -> bool:
    """Whether code that was given `first` would do just the same with `second`."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(same, first, second))
    if _is_only_its_fields(type(first)):
        return same(tuple(tuple.__iter__(first)), tuple(tuple.__iter__(second)))
    if is_float(first):
        return first.hex() == second.hex()  # type: ignore[no-any-return]
    if type(first) in (complex, range):  # equal ones can differ
        return repr(first) == repr(second)
    if _is_numpy_number(first):  # likewise, in the sign of a zero or a unit of time
        return bool(first.dtype == second.dtype and first.tobytes() == second.tobytes())
    if type(first) is types.MethodType:
        return first.__self__ is second.__self__ and first.__func__ is second.__func__
    is_enum = is_from_pybind(type(first)) and hasattr(type(first), "__members__")
    if is_atom(first) or is_enum:
        return bool(first == second)
    parts = _hint_parts(first)
    return parts is not None and same(parts, _hint_parts(second))
