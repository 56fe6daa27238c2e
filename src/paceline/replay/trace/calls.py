"""What a call does to Python's state. Python callees are traced; native ones are modelled here."""

import abc
import builtins
import contextlib
import contextvars
import functools
import re
import types
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from paceline.replay import compat, kinds, places
from paceline.replay.kinds import MISSING
from paceline.replay.refusal import Refusal, is_users
from paceline.replay.trace import natives, objects, torch_calls
from paceline.replay.trace.natives import Effect, Native

if TYPE_CHECKING:
    from paceline.replay.trace.tracer import Cursor

Kwargs = dict[str, Any]
_CONTAINER_OWNERS = {f"{cls.__module__}.{cls.__name__}" for cls in kinds.CONTAINERS} | {
    "collections.deque",
    "builtins.mappingproxy",
}
_ARITHMETIC = ("math", "_operator", "numpy.ufunc", "builtins")
_LOOKS_AT_ITEMS = frozenset("keys values items copy __iter__ __reversed__".split())
_COMPARES_ITEMS = frozenset(
    """index count __eq__ __ne__ __repr__ union intersection difference symmetric_difference
    issubset issuperset isdisjoint""".split()
)
_MOVES_ITEMS = frozenset(
    "append appendleft extend insert pop popleft popitem clear reverse update __init__".split()
)
_CALL_BACK = frozenset(
    """map filter _functools.reduce itertools.accumulate itertools.groupby
    collections.defaultdict""".split()
)
_REDUCERS = ("__reduce__", "__getnewargs_ex__", "__getnewargs__", "__getstate__")
_OWN_CLASS = vars(object)["__class__"]
_FIELD_WITH_PATH = re.compile(r"\{[^}:]*[.\[]")


def call(at: "Cursor", function: Any, args: list[Any], kwargs: Kwargs) -> None:
    state, cls = at.state, type(function)
    if cls is types.FunctionType:
        return None
    if function is isinstance:  # by far the most frequent
        return _class_of(at, args, kwargs)
    if cls is types.MethodType:
        return call(at, function.__func__, [function.__self__, *args], kwargs)
    if cls is functools.partial:
        state.contents(function.keywords)
        return call(at, function.func, [*function.args, *args], {**function.keywords, **kwargs})
    if objects.is_python(state, function, "__call__"):
        method = state.lookup(cls, "__call__")
        if type(method) is types.FunctionType:
            return None
        return call(at, method, [function, *args], kwargs)
    if isinstance(function, type) and kinds.is_mutable_class(function):
        constructors = [state.lookup(function, name) for name in ("__new__", "__init__")]
        if kinds.native_base(function) is object or all(map(_is_python_function, constructors)):
            return None
    native, bound = natives.identify(function, args)
    if not kwargs and state.numbers.can_compute(args) and _is_arithmetic(native):
        return at.then(functools.partial(state.numbers.computed, function, args), args)
    args, at.feeds_native = bound, True
    special = _SPECIAL.get(native)
    if special is not None:
        at.require_arguments(native)
        return special(at, args, kwargs)
    is_method = native.name and natives.effect(native) in (None, Effect.PURE)
    if is_method and native.owner in _CONTAINER_OWNERS:
        return _container_method(at, native.name, args, kwargs)
    return _by_effect(at, function, native, args, kwargs)


def _is_arithmetic(native: Native) -> bool:
    if native.owner in ("builtins.float", "builtins.int", "builtins.bool"):
        return not native.name
    return native.owner in _ARITHMETIC and natives.effect(native) is Effect.PURE


def _is_python_function(found: Any) -> bool:
    return isinstance(found, types.FunctionType | staticmethod)


def _by_effect(
    at: "Cursor", function: Any, native: Native, args: list[Any], kwargs: Kwargs
) -> None:
    state, effect = at.state, natives.effect(native)
    everything = [*args, *kwargs.values()]
    if effect is None:
        raise Refusal(natives.reason(native))
    if effect is Effect.TORCH:
        torch_calls.operation(at, native.name, args, kwargs)
    elif effect is Effect.ITERATES:
        for item in everything:
            objects.iterate(state, item)
    elif effect is Effect.LOOKS_UP:
        _look_up(at, function, args, kwargs)
    elif effect is not Effect.NONE:
        _check_pure(native, args, kwargs)
        for item in everything:
            _check_callback(item, takes_classes=str(native) in _CALL_BACK or "key" in kwargs)
            objects.use(state, item, pin=effect is Effect.PURE)
    return None


def _check_pure(native: Native, args: list[Any], kwargs: Kwargs) -> None:
    if native.owner.startswith("numpy") and _writes_array(native.name, args, kwargs):
        raise Refusal(objects.CHANGES_ARRAY)
    is_format = native.owner == "builtins.str" and native.name.startswith("format")
    if is_format and _FIELD_WITH_PATH.search(args[0]):
        raise Refusal("reads attributes through str.format; use an f-string")


def _writes_array(name: str, args: list[Any], kwargs: Kwargs) -> bool:
    if kwargs.get("out") is not None:
        return True
    if name == "__call__":
        return bool(len(args) - 1 > args[0].nin)
    # In the other functions that are allowed, `out` comes third or later.
    return any(kinds.is_numpy(item, "ndarray") for item in args[2:])


def _check_callback(item: Any, takes_classes: bool) -> None:
    """Native code may call `item` where no instruction shows it."""
    while type(item) in objects.BINDERS:
        item = item.func if type(item) is functools.partial else item.__func__
    if not callable(item) or type(item) is types.FunctionType:
        return
    if isinstance(item, type):
        if not takes_classes or item is type or kinds.native_base(item) is object:
            return
    elif isinstance(getattr(type(item), "__call__", None), types.FunctionType):  # noqa: B004
        return
    native, bound = natives.identify(item, [])
    effect = natives.effect(native)
    harmless = effect not in (None, Effect.LOOKS_UP) or item is len
    if effect is Effect.TORCH and native.name in torch_calls.CHECKED:
        raise Refusal(f"hands {native} to native code; call it in a comprehension")
    if not harmless or any(type(part) in kinds.CONTAINERS for part in bound):
        raise Refusal(natives.reason(native))


def _look_up(at: "Cursor", function: Any, args: list[Any], kwargs: Kwargs) -> None:
    at.require_arguments(getattr(function, "__name__", function))
    if getattr(function, "__self__", None) is (args[0] if args else MISSING):
        args = args[1:]
    for item in (*args, *kwargs.values()):
        if kinds.is_tensor(item):
            raise Refusal(f"passes a tensor to {function.__name__}, which remembers or inspects it")
        objects.use(at.state, item)
    place = places.result(function, tuple(args), kwargs)
    at.then(lambda result: at.state.read(place, result))


def _container_method(at: "Cursor", name: str, args: list[Any], kwargs: Kwargs) -> None:
    state, container, rest = at.state, args[0], [*args[1:], *kwargs.values()]
    if name in ("get", "__getitem__"):
        objects.get_item(state, container, rest[0], inserts=name != "get")
    elif name == "__contains__":
        objects.contains(state, container, rest[0])
    elif name == "__setitem__":
        objects.set_item(state, container, *rest)
    elif name == "__init__" and state.is_external(container):
        _initialise(at, args, kwargs)
    elif name == "__len__":
        objects.measure(state, container)
    elif name in _LOOKS_AT_ITEMS:
        objects.iterate(state, container)
    elif name in ("pop", "setdefault", "__delitem__") and isinstance(container, dict):
        objects.get_item(state, container, rest[0], inserts=False)
        if dict.__contains__(container, rest[0]) != (name == "setdefault"):
            objects.set_item(state, container, rest[0])
    else:
        if name not in _COMPARES_ITEMS:
            objects.mutate(state, container)
        if name in ("append", "appendleft"):
            return
        pin = name not in _MOVES_ITEMS or isinstance(container, set)
        if pin:
            objects.compare_with_items(state, container)
        for item in rest:
            _check_callback(item if name == "sort" else None, takes_classes=True)
            objects.use(state, item, pin)


def _getattr(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    at.feeds_native = False
    at.get_attribute(args[0], args[1])


def _setattr(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    obj, _, *value = args
    method = at.state.lookup(at.state.class_of(obj), "__setattr__" if value else "__delattr__")
    if method in (dict.__setitem__, dict.__delitem__):
        call(at, method, args, kwargs)
    elif type(method) is not types.FunctionType:
        _native_setattr(at, args, kwargs)


def _native_setattr(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    objects.set_attribute(at.state, args[0], args[1], args[2] if len(args) > 2 else MISSING)


def _class_of(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if len(args) == 3:
        raise Refusal("defines a class")
    at.state.lookup(at.state.class_of(args[0]), "__class__")  # and with that, its bases


def _subclass(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if isinstance(args[0], type):
        at.state.lookup(args[0], "__class__")


def _callable(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    at.state.lookup(at.state.class_of(args[0]), "__call__")


def _reduce(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    """How `copy` takes an object apart. Any of these methods that is Python is traced."""
    state, obj = at.state, args[0]
    cls = state.class_of(obj)
    for name in _REDUCERS:
        state.lookup(cls, name)
        at.get_attribute(obj, name)
    if kinds.native_base(cls) is not object or state.lookup(cls, "__slots__") is not MISSING:
        raise Refusal(f"copies a {cls.__name__}, which is not a plain object")
    if state.is_external(obj):
        state.contents(state.dict_of(obj))


def _initialise(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if at.state.is_writable(args[0]):
        raise Refusal(f"initialises a {type(args[0]).__name__} that outlives it")


def _len(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if not objects.is_python(at.state, args[0], "__len__"):
        objects.measure(at.state, args[0])


def _vars(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if not args:
        raise Refusal("reads its own local variables by name")
    at.get_attribute(args[0], "__dict__")


def _globals(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    at.state.adopt(at.frame.f_globals)


def _id(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    # The frameworks use identities only as keys within a call; user code might keep one.
    (obj,), state = args, at.state
    is_passing = (kinds.is_tensor(obj) or id(obj) in state.arguments) and not state.is_external(obj)
    if is_passing and is_users(at.frame.f_code.co_filename):
        raise Refusal(f"takes the id() of a passing {type(obj).__name__}")


def _iter(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if len(args) > 1:
        _check_callback(args[0], takes_classes=True)
        objects.use(at.state, args)
    objects.iterate(at.state, args[0])


def _float(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if args and kinds.is_tensor(args[0]):
        torch_calls.operation(at, "item", args, kwargs)
    else:
        _by_effect(at, float, Native("builtins.float", ""), args, kwargs)


def _cached(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    _look_up(at, args[0], args[1:], kwargs)


def _dereference(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    state, reference = at.state, args[0]
    if state.is_external(reference):
        # A guard holds what it expects, so that had better be kept alive by something else.
        if reference() is not None and not state.is_external(reference()):
            raise Refusal("reads an object through a weak reference")
        state.read(places.result(reference, (), {}))


def _get_variable(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    state, variable = at.state, args[0]
    if state.is_external(variable) and not state.variable_depths.get(id(variable)):
        state.read(places.result(variable.get, (MISSING,), {}))
        with contextlib.suppress(LookupError):
            state.adopt(variable.get())  # its default, which cannot change


def _set_variable(step: int) -> Callable[["Cursor", list[Any], Kwargs], None]:
    def handle(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
        _get_variable(at, args, kwargs)
        depths = at.state.variable_depths
        depths[id(args[0])] = depths.get(id(args[0]), 0) + step

    return handle


def _abstract_instance(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    (abstract, item), state = args, at.state
    may_pose = type(item) in weakref.ProxyTypes or objects.is_python(
        state, item, "__getattribute__"
    )
    is_honest = not may_pose and state.lookup(type(item), "__class__") is _OWN_CLASS
    _abstract_subclass(at, [abstract, type(item) if is_honest else None], kwargs)


def _abstract_subclass(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    """Guards this answer alone if it can, since a late import often registers unrelated classes."""
    (abstract, cls), state = args, at.state
    if type(abstract) is abc.ABCMeta and issubclass(type(cls), type):
        place = places.result(issubclass, (cls, abstract), {})
        at.then(lambda answer: state.read(place, answer))
    else:
        state.read(places.result(abc.get_cache_token, (), {}))  # changes at each `register`


def _warn(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    """A warning that is shown goes on to print. One that is not depends on the filters."""
    objects.use(at.state, args)
    at.state.contents(at.state.read(places.item(vars(warnings), "filters")))


def _custom_function(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    at.tracer.custom_function = at.tracer.where()


def _set_compiler(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if args[0] is not None:
        raise Refusal("runs code under torch.compile, which Paceline leaves alone")


def _push_function_mode(at: "Cursor", args: list[Any], kwargs: Kwargs) -> None:
    if not compat.is_default_device(args[0]):
        raise Refusal("enters a torch function mode")


_SPECIAL: dict[Native, Callable[["Cursor", list[Any], Kwargs], None]] = {
    natives.identify(function, [])[0]: handler
    for handler, functions in {
        _getattr: (getattr, hasattr, object.__getattribute__, type.__getattribute__),
        _setattr: (setattr, delattr),
        _native_setattr: (
            *(object.__setattr__, object.__delattr__, type.__setattr__, type.__delattr__),
            *(types.ModuleType.__setattr__, types.SimpleNamespace.__setattr__),
        ),
        _class_of: (type,),
        _subclass: (issubclass,),
        _callable: (callable,),
        _initialise: (types.SimpleNamespace.__init__,),
        _reduce: (object.__reduce_ex__,),
        _len: (len,),
        _vars: (vars,),
        _globals: (builtins.globals,),
        _id: (id,),
        _iter: (iter,),
        _float: (float,),
        _cached: (functools.cache(id),),
        _dereference: (weakref.ref(call),),
        _get_variable: (contextvars.ContextVar.get,),
        _set_variable(1): (contextvars.ContextVar.set,),
        _set_variable(-1): (contextvars.ContextVar.reset,),
        _warn: (warnings.warn,),
        _set_compiler: (compat.set_compiler_callback,),
        _push_function_mode: (compat.push_function_mode,),
        torch_calls.backward: (compat.Engine.run_backward,),
    }.items()
    for function in functions
}
_SPECIAL[Native(compat.PYTHON_NODE_NAME, "apply")] = _custom_function
_SPECIAL[Native("_abc", "_abc_instancecheck")] = _abstract_instance
_SPECIAL[Native("_abc", "_abc_subclasscheck")] = _abstract_subclass
_SPECIAL[Native("builtins.dict", "__getattribute__")] = _getattr
_SPECIAL[Native("builtins.module", "__getattribute__")] = _getattr
