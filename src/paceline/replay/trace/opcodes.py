"""What each bytecode instruction of CPython 3.10 to 3.14 can do. An unknown one is a refusal."""

import dis
import functools
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from paceline.replay import kinds, places
from paceline.replay.kinds import MISSING
from paceline.replay.places import Target
from paceline.replay.refusal import Refusal
from paceline.replay.trace import calls, frames, objects, torch_calls
from paceline.replay.trace.frames import NULL, VERSION

if TYPE_CHECKING:
    from paceline.replay.trace.tracer import Cursor

Handler = Callable[["Cursor", dis.Instruction], None]

# They move references about, or compare them, without looking inside any object.
_INERT = frozenset(
    """NOP NOT_TAKEN RESUME PRECALL PUSH_NULL POP_TOP POP_ITER COPY SWAP DUP_TOP DUP_TOP_TWO ROT_TWO
    ROT_THREE ROT_FOUR ROT_N LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR
    LOAD_CLOSURE MAKE_CELL COPY_FREE_VARS SET_FUNCTION_ATTRIBUTE DELETE_FAST IS_OP BUILD_TUPLE
    BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP LIST_APPEND LIST_TO_TUPLE RETURN_VALUE
    RETURN_CONST RETURN_GENERATOR GEN_START YIELD_VALUE YIELD_FROM SEND END_SEND END_FOR
    CLEANUP_THROW JUMP_FORWARD JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT SETUP_FINALLY
    POP_BLOCK POP_EXCEPT PUSH_EXC_INFO CHECK_EXC_MATCH JUMP_IF_NOT_EXC_MATCH RERAISE RAISE_VARARGS
    WITH_EXCEPT_START MATCH_MAPPING MATCH_SEQUENCE""".split()
)
_LISTABLE = (set, frozenset, dict, range, str)  # whose items can be seen without using them up
_INERT_INTRINSICS = ("INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR")

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_METHODS = {
    **dict.fromkeys(_COMPARISONS, tuple(f"__{name}__" for name in _COMPARISONS.values())),
    **{
        symbol: (f"__{name}__", f"__r{name}__", f"__i{name}__")
        for symbol, name in zip(
            "+ - * / // % ** @ & | ^ << >>".split(),
            "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split(),
            strict=True,
        )
    },
}
_OLD_OPERATORS = {
    "ADD": "+",
    "SUBTRACT": "-",
    "MULTIPLY": "*",
    "TRUE_DIVIDE": "/",
    "FLOOR_DIVIDE": "//",
    "MODULO": "%",
    "POWER": "**",
    "MATRIX_MULTIPLY": "@",
    "AND": "&",
    "OR": "|",
    "XOR": "^",
    "LSHIFT": "<<",
    "RSHIFT": ">>",
}


def handler(instruction: dis.Instruction) -> Handler | None:
    name = instruction.opname
    if name in _INERT or name.startswith(("LOAD_FAST", "STORE_FAST")) or name.endswith("_NONE"):
        return None
    if name == "CALL_INTRINSIC_1":
        if instruction.argrepr in _INERT_INTRINSICS:
            return None
        return _unary if instruction.argrepr == "INTRINSIC_UNARY_POSITIVE" else _unknown
    if "_IF_TRUE" in name or "_IF_FALSE" in name:
        return _truth
    if name == "BINARY_OP":
        symbol = instruction.argrepr
        if symbol == "[]":
            return _get_item
        return functools.partial(_binary, symbol.removesuffix("="), symbol.endswith("="))
    if name == "COMPARE_OP":
        return functools.partial(_binary, instruction.argval, False)
    kind, _, rest = name.partition("_")
    if kind in ("BINARY", "INPLACE") and rest in _OLD_OPERATORS:
        return functools.partial(_binary, _OLD_OPERATORS[rest], kind == "INPLACE")
    return _HANDLERS.get(name, _unknown)


def has_followed_result(instruction: dis.Instruction) -> bool:
    """Whether a handler may ask for this instruction's result."""
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(instruction.argval == "data")
    return instruction.opname.startswith(("CALL", "BINARY", "INPLACE", "COMPARE", "UNARY"))


def _unknown(at: "Cursor", instruction: dis.Instruction) -> None:
    raise Refusal(f"uses Python that Paceline does not follow ({instruction.opname})")


# Variables


def _load_global(at: "Cursor", instruction: dis.Instruction) -> None:
    state, scope, name = at.state, at.frame.f_globals, instruction.argval
    if (id(scope), (name,)) not in state.followed:
        state.followed.add((id(scope), (name,)))
        if state.item(scope, name) is MISSING:
            state.item(at.frame.f_builtins, name)


def _store_global(at: "Cursor", instruction: dis.Instruction) -> None:
    at.state.write_item(at.frame.f_globals, instruction.argval)


def _outer_cell(at: "Cursor", instruction: dis.Instruction) -> Any:
    """The instruction's cell, if it existed before the call."""
    code = at.frame.f_code
    index = instruction.arg or 0
    index += code.co_nlocals if VERSION == (3, 10) else 0
    if index < at.code.local_count - len(code.co_freevars):
        return None
    cell = at.view.item(index)
    return None if id(cell) in at.tracer.new_cells else cell


def _load_cell(at: "Cursor", instruction: dis.Instruction) -> None:
    if (cell := _outer_cell(at, instruction)) is not None:
        at.state.read(places.field(cell, "cell_contents"))


def _store_cell(at: "Cursor", instruction: dis.Instruction) -> None:
    if (cell := _outer_cell(at, instruction)) is not None:
        place = places.field(cell, "cell_contents")
        at.state.write(Target(place, places.store_field, cell, "cell_contents"))


def _make_function(at: "Cursor", instruction: dis.Instruction) -> None:
    code = at.frame.f_code
    own = frames.local_names(code)[: at.code.local_count - len(code.co_freevars)]
    for index, name in enumerate(own):
        if name in code.co_cellvars:
            cell = at.view.item(index)
            at.tracer.new_cells[id(cell)] = cell


def _import(at: "Cursor", instruction: dis.Instruction) -> None:
    if instruction.argval in sys.modules:
        at.state.read(places.item(sys.modules, instruction.argval))


# Attributes


def _load_attribute(at: "Cursor", instruction: dis.Instruction) -> None:
    at.get_attribute(at.peek(1), instruction.argval)


def _load_super(at: "Cursor", instruction: dis.Instruction) -> None:
    obj = at.peek(1)
    owner = obj if isinstance(obj, type) else at.state.class_of(obj)
    at.state.lookup(owner, instruction.argval, everywhere=True)


def _store_attribute(at: "Cursor", instruction: dis.Instruction) -> None:
    calls.call(at, setattr, [at.peek(1), instruction.argval, at.peek(2)], {})


def _delete_attribute(at: "Cursor", instruction: dis.Instruction) -> None:
    calls.call(at, delattr, [at.peek(1), instruction.argval], {})


def _enter(at: "Cursor", instruction: dis.Instruction) -> None:
    manager = at.peek(1)
    for name in ("__enter__", "__exit__"):
        method = at.state.lookup(at.state.class_of(manager), name)
        if method is not MISSING:
            calls.call(at, method, [manager], {})


# Items


def _subscript(at: "Cursor", container: Any, key: Any, value: Any = MISSING) -> None:
    storing = value is not MISSING
    if kinds.is_tensor(container):
        at.state.lookup(type(container), "__setitem__" if storing else "__getitem__")
        torch_calls.check_index(key)
        objects.use(at.state, [key, value] if storing else key)
    elif not objects.is_python(at.state, container, "__setitem__" if storing else "__getitem__"):
        if storing:
            objects.set_item(at.state, container, key, value)
        else:
            objects.get_item(at.state, container, key)


def _get_item(at: "Cursor", instruction: dis.Instruction) -> None:
    _subscript(at, at.peek(2), at.peek(1))


def _set_item(at: "Cursor", instruction: dis.Instruction) -> None:
    _subscript(at, at.peek(2), at.peek(1), at.peek(3))


def _get_slice(at: "Cursor", instruction: dis.Instruction) -> None:
    _subscript(at, at.peek(3), slice(at.peek(2), at.peek(1)))


def _set_slice(at: "Cursor", instruction: dis.Instruction) -> None:
    _subscript(at, at.peek(3), slice(at.peek(2), at.peek(1)), at.peek(4))


def _delete_item(at: "Cursor", instruction: dis.Instruction) -> None:
    container = at.peek(2)
    calls.call(at, at.state.lookup(type(container), "__delitem__"), [container, at.peek(1)], {})


def _contains(at: "Cursor", instruction: dis.Instruction) -> None:
    if not objects.is_python(at.state, at.peek(1), "__contains__"):
        at.feeds_native = True
        objects.contains(at.state, at.peek(1), at.peek(2))


def _iterate(at: "Cursor", instruction: dis.Instruction) -> None:
    at.feeds_native = True
    at.state.lookup(at.state.class_of(at.peek(1)), "__iter__")
    objects.iterate(at.state, at.peek(1))


def _next(at: "Cursor", instruction: dis.Instruction) -> None:
    at.feeds_native = True


def _length(at: "Cursor", instruction: dis.Instruction) -> None:
    calls.call(at, len, [at.peek(1)], {})


def _use(*depths: int) -> Handler:
    def handle(at: "Cursor", instruction: dis.Instruction) -> None:
        objects.use(at.state, [at.peek(depth) for depth in depths])

    return handle


def _build_hashed(at: "Cursor", instruction: dis.Instruction) -> None:
    step = 2 if instruction.opname == "BUILD_MAP" else 1
    _use(*range(step, step * (instruction.arg or 0) + 1, step))(at, instruction)


def _format_value(at: "Cursor", instruction: dis.Instruction) -> None:
    (_use(1, 2) if (instruction.arg or 0) & 4 else _use(1))(at, instruction)


# Operators


def _truth(at: "Cursor", instruction: dis.Instruction) -> None:
    obj, state = at.peek(1), at.state
    if id(obj) in state.numbers.slots:
        state.numbers.computed(bool, [obj], bool(obj))
    elif id(obj) in state.external and not any(
        objects.is_python(state, obj, name) for name in ("__bool__", "__len__")
    ):
        objects.measure(state, obj)


def _unary(at: "Cursor", instruction: dis.Instruction) -> None:
    operands = [at.peek(1)]
    for method in ("__neg__", "__pos__", "__invert__"):
        at.state.lookup(at.state.class_of(operands[0]), method)
    if instruction.opname == "UNARY_NEGATIVE" and at.state.numbers.can_compute(operands):
        at.then(functools.partial(at.state.numbers.computed, operator.neg, operands), operands)
    else:
        objects.use(at.state, operands)


def _holds(comparison: Callable[..., Any], left: float, right: float) -> bool:
    return bool(comparison(left, right))


def _binary(symbol: str, in_place: bool, at: "Cursor", instruction: dis.Instruction) -> None:
    state, operands = at.state, [at.peek(2), at.peek(1)]
    function = _OPERATORS.get(symbol)
    for operand in operands:
        if type(operand) not in kinds.ATOMS:
            for method in _METHODS[symbol]:
                state.lookup(state.class_of(operand), method)
    if symbol in _COMPARISONS and state.numbers.can_compute(operands):
        # Its result may be NumPy's boolean or Python's, depending on Python's version.
        test = functools.partial(_holds, _OPERATORS[symbol])
        at.then(lambda result: state.numbers.computed(test, operands, bool(result)), operands)
    elif function is not None and state.numbers.can_compute(operands):
        at.then(functools.partial(state.numbers.computed, function, operands), operands)
    elif any(map(kinds.is_tensor, operands)):
        torch_calls.operation(at, function.__name__ if function else "operator", operands, {})
    else:
        left = operands[0]
        mutable = kinds.native_base(type(left)) in kinds.CONTAINERS or hasattr(
            type(left), "__iadd__"
        )
        if in_place and mutable and kinds.native_base(type(left)) is not object:
            objects.mutate(state, left)
        joins = symbol in ("+", "*") and all(type(item) in (list, tuple, int) for item in operands)
        objects.use(state, operands, pin=not joins)


# Calls


def _call(at: "Cursor", instruction: dis.Instruction) -> None:
    name = instruction.opname
    has_names = name.endswith("_KW")
    count = (instruction.arg or 0) + (1 if name.startswith("CALL_FUNCTION") else 2)
    names, at.keywords = (at.peek(1) if has_names else at.keywords), ()
    depth = count + has_names
    if (function := at.peek(depth)) is NULL:
        depth -= 1
        function = at.peek(depth)
    if type(function) is FunctionType:
        return
    args = [item for d in range(depth - 1, has_names, -1) if (item := at.peek(d)) is not NULL]
    kwargs = {name: args.pop() for name in reversed(names)}
    calls.call(at, function, args, dict(reversed(kwargs.items())) if kwargs else kwargs)


def _keywords(at: "Cursor", instruction: dis.Instruction) -> None:
    at.keywords = at.frame.f_code.co_consts[instruction.arg or 0]


def _call_unpacked(at: "Cursor", instruction: dis.Instruction) -> None:
    has_kwargs = int(VERSION >= (3, 14) or bool((instruction.arg or 0) & 1))
    kwargs = at.peek(1) if has_kwargs else NULL
    args = at.peek(1 + has_kwargs)
    function = at.peek(2 + has_kwargs + (VERSION >= (3, 13)))
    objects.iterate(at.state, args)
    objects.iterate(at.state, kwargs)
    if not isinstance(args, tuple | list):
        objects.use(at.state, args)
        at.feeds_native = True
    at.hides_arguments = not isinstance(args, tuple | list) and type(args) not in _LISTABLE
    listed = [] if at.hides_arguments else list(places.keys(args))
    calls.call(at, function, listed, {} if kwargs is NULL else dict(kwargs))
    at.hides_arguments = False


_HANDLERS: dict[str, Handler] = {
    name: handle
    for names, handle in {
        "LOAD_GLOBAL": _load_global,
        "STORE_GLOBAL DELETE_GLOBAL": _store_global,
        "LOAD_DEREF": _load_cell,
        "STORE_DEREF DELETE_DEREF": _store_cell,
        "MAKE_FUNCTION": _make_function,
        "IMPORT_NAME": _import,
        "LOAD_ATTR LOAD_METHOD IMPORT_FROM": _load_attribute,
        "LOAD_SUPER_ATTR": _load_super,
        "STORE_ATTR": _store_attribute,
        "DELETE_ATTR": _delete_attribute,
        "SETUP_WITH BEFORE_WITH LOAD_SPECIAL": _enter,
        "BINARY_SUBSCR": _get_item,
        "STORE_SUBSCR": _set_item,
        "DELETE_SUBSCR": _delete_item,
        "BINARY_SLICE": _get_slice,
        "STORE_SLICE": _set_slice,
        "CONTAINS_OP": _contains,
        "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX": _iterate,
        "LIST_EXTEND DICT_UPDATE DICT_MERGE": _iterate,
        "FOR_ITER": _next,
        "GET_LEN": _length,
        "SET_ADD SET_UPDATE FORMAT_SIMPLE CONVERT_VALUE": _use(1),
        "MAP_ADD": _use(2),
        "FORMAT_WITH_SPEC MATCH_KEYS": _use(1, 2),
        "FORMAT_VALUE": _format_value,
        "BUILD_MAP BUILD_SET": _build_hashed,
        "TO_BOOL UNARY_NOT": _truth,
        "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT": _unary,
        "CALL CALL_KW CALL_METHOD CALL_FUNCTION CALL_FUNCTION_KW": _call,
        "CALL_FUNCTION_EX": _call_unpacked,
        "KW_NAMES": _keywords,
    }.items()
    for name in names.split()
}
