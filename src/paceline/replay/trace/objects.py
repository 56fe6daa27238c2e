"""What attribute access, indexing and native code do to Python objects, as reads and writes."""

import collections
import enum
import functools
import gc
import types
import weakref
from typing import Any

from paceline.replay import compat, kinds, places
from paceline.replay.kinds import MISSING, NATIVE_FIELDS
from paceline.replay.places import Target
from paceline.replay.refusal import Refusal
from paceline.replay.trace.state import State

_NATIVE_METHODS = (
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.BuiltinFunctionType,
)
BINDERS = (functools.partial, types.MethodType)
_BOUND_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_LARGEST_ARRAY = 1 << 16
CHANGES_ARRAY = "changes a NumPy array"
# What a tensor's guarded metadata decides, or what is an operation in disguise.
_TENSOR_FIELDS = frozenset(
    """shape dtype device ndim layout requires_grad is_leaf itemsize nbytes names data T mT H mH
    real imag __class__ is_cpu is_cuda is_meta is_mkldnn is_mps is_nested is_quantized is_sparse
    is_sparse_csr is_xla is_xpu""".split()
)
# Native types whose instances hold nothing that can change unseen.
_STABLE = frozenset(
    {
        *(object, type, tuple, frozenset, slice, property, staticmethod, classmethod, super),
        *(types.FunctionType, types.MethodType, types.ModuleType, types.CodeType),
        *(
            types.NotImplementedType,
            types.GenericAlias,
            types.UnionType,
            functools.partial,
            weakref.ref,
            enum.Enum,
        ),
        *_NATIVE_METHODS,
        *kinds.ATOMS,
    }
)
_STABLE_MODULES = ("torch", "re", "typing", "optree", "_thread", "functools", "_contextvars")


def is_python(state: State, obj: Any, method: str) -> bool:
    """Whether Python code, which is traced in its turn, implements a special method."""
    found = state.lookup(state.class_of(obj), method)
    return found is not MISSING and not isinstance(found, _NATIVE_METHODS)


# Attributes


def get_attribute(state: State, obj: Any, name: str) -> None:
    cls = state.class_of(obj)
    if cls in kinds.ATOMS or kinds.is_float(obj):
        return state.numbers.pin(obj) if name != "__class__" and hasattr(obj, name) else None
    if cls is super:
        state.lookup(obj.__self_class__, name, everywhere=True)
        return None
    if cls in weakref.ProxyTypes:
        raise Refusal("reads through a weakref.proxy")
    if cls is types.MethodType:
        return get_attribute(state, obj.__func__, name)
    if name in ("base", "flags") and _leads_to_an_array(obj):
        raise Refusal(f"reads a NumPy array's `{name}`")
    found = state.lookup(cls, name)
    state.lookup(cls, "__getattribute__")
    if found is MISSING and state.lookup(cls, "__getattr__") in kinds.ITEM_GETTERS:
        get_item(state, obj, name, inserts=False)
    if isinstance(found, property) and not _is_traced(found.fget):
        # These only look something up, and so can be called again as a guard.
        looks_up = type(found.fget).__module__ in ("builtins", "operator", "_operator")
        if not looks_up or not (
            state.is_external(obj) or type(found.fget).__module__ == "builtins"
        ):
            raise Refusal(f"reads `{name}`, a property that native code computes")
    if kinds.is_tensor(obj):
        _get_tensor_attribute(state, obj, name, found)
    elif issubclass(cls, type):
        if name == "__dict__":
            state.adopt(kinds.class_dict(obj))
        elif state.lookup(obj, name) is MISSING and isinstance(found, NATIVE_FIELDS):
            state.read(places.field(obj, name))
    elif state.is_external(obj):
        _get_external_attribute(state, obj, name, found)
    return None


def _get_external_attribute(state: State, obj: Any, name: str, found: Any) -> None:
    attributes = state.dict_of(obj)
    if name in ("__dict__", "__class__"):
        return
    if kinds.is_numpy(obj, "ndarray"):
        use(state, obj)
        if type(found) is types.MemberDescriptorType:  # these two are for subclasses
            state.read(places.field(obj, name))
        elif attributes is not None:
            state.item(attributes, name)
    elif isinstance(found, NATIVE_FIELDS) or (
        isinstance(found, property) and not _is_traced(found.fget)
    ):
        state.read(places.field(obj, name))
    elif attributes is not None and not isinstance(found, property):  # which comes first
        missing = state.item(attributes, name) is MISSING
        if missing and isinstance(obj, types.ModuleType):
            state.item(attributes, "__getattr__")
    elif found is MISSING and type(obj) not in kinds.CONTAINERS:
        state.read(places.hidden(obj, name))


def _is_traced(function: Any) -> bool:
    return function is None or type(function) is types.FunctionType


def _get_tensor_attribute(state: State, tensor: Any, name: str, found: Any) -> None:
    position = state.inputs.position(tensor)
    if not isinstance(found, NATIVE_FIELDS):
        if id(tensor) in state.external:
            state.item(state.dict_of(tensor), name)
        elif position is not None and found is MISSING:
            if name in vars(tensor):
                raise Refusal(f"reads `{name}`, which was set on {state.inputs.origin(tensor)}")
            state.inputs.sources.absent.add((position, name))
    elif name in _TENSOR_FIELDS or (position is None and name in ("grad", "grad_fn", "__dict__")):
        pass
    elif name == "grad":
        if id(tensor) not in state.external:
            raise Refusal(f"reads `grad` of {state.inputs.origin(tensor)}")
        state.read(places.field(tensor, "grad"), moves=True)
    elif name == "__dict__" and id(tensor) in state.external:
        state.dict_of(tensor)
    elif name in (compat.TENSOR_HOOKS, compat.ACCUMULATION_HOOKS):
        raise Refusal("registers a hook on a tensor")
    elif name != "grad_fn" or tensor.grad_fn is not None:
        raise Refusal(f"reads a tensor's `{name}`")


def set_attribute(state: State, obj: Any, name: str, value: Any) -> None:
    """Native attribute assignment, or deletion if `value` is MISSING."""
    found = state.lookup(state.class_of(obj), name)
    is_field = isinstance(found, NATIVE_FIELDS)
    if kinds.is_tensor(obj) and is_field:
        return _set_tensor_field(state, obj, name, value)
    if is_field and _leads_to_an_array(obj):
        raise Refusal(CHANGES_ARRAY)
    if not is_field and found is not MISSING and hasattr(type(found), "__set__"):
        if isinstance(found, property) and not all(map(_is_traced, (found.fset, found.fdel))):
            raise Refusal(f"sets `{name}` on a {type(obj).__name__}")
        return None  # a property, traced in its turn
    if not state.is_writable(obj):
        if kinds.is_tensor(obj) and state.inputs.position(obj) is not None:
            raise Refusal(f"sets `{name}` on {state.inputs.origin(obj)}")
    elif isinstance(obj, type) and not is_field:
        state.write(Target(places.item(kinds.class_dict(obj), name), places.store_field, obj, name))
    elif type(found) is types.MemberDescriptorType:
        state.write(Target(places.field(obj, name), places.store_field, obj, name))
    elif not is_field and (attributes := state.dict_of(obj)) is not None:
        if value is MISSING:
            state.item(attributes, name)
        state.write_item(attributes, name)
    else:
        raise Refusal(f"sets `{name}` on a {type(obj).__name__}")
    return None


def _set_tensor_field(state: State, tensor: Any, name: str, value: Any) -> None:
    is_new = state.inputs.position(tensor) is None
    if name == "grad" and id(tensor) in state.external:
        state.write(Target(places.field(tensor, name), places.store_field, tensor, name))
    elif name == "requires_grad" and not is_new:
        if value is not tensor.requires_grad:
            raise Refusal("changes `requires_grad` on a tensor from outside")
    elif name == "grad" and is_new:
        if kinds.is_tensor(value):
            state.graded[id(tensor)] = weakref.ref(tensor)
    elif name != "requires_grad":
        raise Refusal(f"assigns a tensor's `{name}`")


# Containers


def _unwrapped(container: Any) -> Any:
    return kinds.proxied(container) if type(container) is types.MappingProxyType else container


def _check_key(state: State, key: Any) -> None:
    if type(key) is tuple:
        for part in key:
            _check_key(state, part)
    elif kinds.is_tensor(key) and id(key) not in state.external:
        raise Refusal("looks a passing tensor up by its identity")


def get_item(state: State, container: Any, key: Any, inserts: bool = True) -> None:
    container = _unwrapped(container)
    base = kinds.native_base(type(container))
    use(state, key)
    if id(container) not in state.external:
        return
    if base in kinds.MAPPINGS:
        _check_key(state, key)
        missing = state.item(container, key) is MISSING
        if missing and inserts and base is collections.defaultdict:
            use(state, state.read(places.field(container, "default_factory")))
            state.write_item(container, key)
    elif base is list and type(key) is int:
        state.size(container)
        if -len(container) <= key < len(container):
            state.read(places.element(container, key % len(container)))
    else:
        iterate(state, container)


def contains(state: State, container: Any, key: Any) -> None:
    if kinds.native_base(type(_unwrapped(container))) in kinds.MAPPINGS:
        return get_item(state, container, key, inserts=False)
    if id(container) in state.external:
        _check_key(state, key)
    use(state, key)
    return compare_with_items(state, container)


def compare_with_items(state: State, container: Any) -> None:
    """Whatever joins a set is used then, so a walk that keeps one need not look at it all again."""
    if type(container) is not set or id(container) not in state.examined:
        use(state, container)
        if type(container) is set:
            state.examined[id(container)] = container


def set_item(state: State, container: Any, key: Any, value: Any = None) -> None:
    use(state, key)
    if type(key) is slice:
        iterate(state, value)
    base = kinds.native_base(type(container))
    if kinds.is_numpy(container, "ndarray") or not state.is_writable(container):
        mutate(state, container)
    elif base in kinds.MAPPINGS:
        _check_key(state, key)
        state.write_item(container, key)
    elif base is list and type(key) is int and -len(container) <= key < len(container):
        state.size(container)
        state.write_item(container, key % len(container))
    else:
        mutate(state, container)


def mutate(state: State, container: Any) -> None:
    if _leads_to_an_array(container):
        raise Refusal(CHANGES_ARRAY)
    if state.is_writable(container):
        if kinds.native_base(type(container)) not in kinds.CONTAINERS:
            raise Refusal(f"changes a {type(container).__name__} that outlives it")
        state.mutate(container)


def _leads_to_an_array(obj: Any) -> bool:
    """Even one that the call made may be a view of an older one, or be seen through a tensor."""
    return type(obj) is memoryview or kinds.native_base(type(obj)).__module__ == "numpy"


def measure(state: State, obj: Any) -> None:
    """`len(obj)`, or its truth."""
    obj = _unwrapped(obj)
    if id(obj) in state.external:
        if kinds.native_base(type(obj)) in kinds.CONTAINERS:
            state.size(obj)
        else:
            iterate(state, obj)


def iterate(state: State, obj: Any) -> None:
    """Native code is about to look at the items of `obj`, but not inside them."""
    obj = _unwrapped(obj)
    state.conversions(type(obj))
    if id(obj) not in state.external:
        return
    base = kinds.native_base(state.class_of(obj))
    if base in kinds.CONTAINERS:
        state.contents(obj)
    elif base is types.SimpleNamespace:
        state.contents(state.dict_of(obj))
    elif kinds.is_numpy(obj, "ndarray"):
        if obj.dtype.hasobject or obj.dtype.names:
            raise Refusal("reads a NumPy array of objects or records; use a list or a dictionary")
        if obj.nbytes > _LARGEST_ARRAY:
            raise Refusal("reads a large NumPy array; make it a buffer")
        state.read(places.array(obj))
    elif not _is_stable(obj, base):
        raise Refusal(f"reads a {base.__name__}, whose changes cannot be seen")


def _is_stable(obj: Any, base: type) -> bool:
    if kinds.is_numpy(obj, "void"):  # a row of a structured array is a view of it
        return False
    return (
        base in _STABLE
        or issubclass(base, tuple)
        or base.__module__.partition(".")[0] in _STABLE_MODULES
        or any(kinds.is_numpy(obj, name) for name in ("generic", "dtype", "ufunc"))
    )


def use(state: State, obj: Any, pin: bool = True) -> None:
    """Native code may look at anything inside `obj`; with `pin`, at its floats' values too."""
    if type(obj) in kinds.ATOMS:
        return state.numbers.pin(obj) if pin else None
    todo, seen = [obj], set()
    while todo:
        item = todo.pop()
        if type(item) in kinds.ATOMS or kinds.is_float(item):
            if pin:
                state.numbers.pin(item)
        elif id(item) not in seen and not kinds.is_tensor(item):
            seen.add(id(item))
            iterate(state, item)
            if _shows_its_parts(kinds.native_base(type(item))):
                todo += gc.get_referents(item)
            elif type(item) in BINDERS:
                todo += _bound_for_native_code(state, item)
            elif type(item) in _BOUND_METHODS and _shows_its_parts(type(item.__self__)):
                todo.append(item.__self__)
    return None


def _bound_for_native_code(state: State, function: Any) -> list[Any]:
    """The arguments that calling it would add, unless a Python function gets them."""
    bound: list[Any] = []
    while type(function) in BINDERS:
        if type(function) is functools.partial:
            state.contents(function.keywords)
            bound += (function.args, function.keywords)
            function = function.func
        else:
            bound.append(function.__self__)
            function = function.__func__
    return [] if type(function) is types.FunctionType else bound


@kinds.by_class
def _shows_its_parts(base: type) -> bool:
    if base is types.GeneratorType:  # what it yields is seen then
        return False
    holders = (tuple, list, dict, set, frozenset, slice, collections.deque, types.SimpleNamespace)
    views: tuple[type, ...] = (
        type({}.keys()),
        type({}.values()),
        type({}.items()),
        types.MappingProxyType,
    )
    return issubclass(base, holders + views) or hasattr(base, "__next__")
