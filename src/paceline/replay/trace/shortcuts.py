"""The reads of `nn.Module`'s own plumbing, stated outright: it is half of a model's instructions.

Each shortcut covers the common path only, and returns False to have the frame traced instead.
"""

import types
from collections.abc import Callable
from typing import cast

from paceline.replay import compat, kinds
from paceline.replay.kinds import MISSING
from paceline.replay.trace.frames import Frame
from paceline.replay.trace.state import State

_IDENTITY = ("__hash__", "__eq__")


def _method(state: State, module: object, attributes: dict[str, object], name: str) -> object:
    own = state.item(attributes, name)
    return state.lookup(type(module), name) if own is MISSING else own


def _attributes(state: State, module: object) -> dict[str, object] | None:
    if not state.is_external(module):
        return None
    plain = state.lookup(state.class_of(module), "__getattribute__") is object.__getattribute__
    return state.dict_of(module) if plain else None


def _is_python(function: object) -> bool:
    return type(function) is types.FunctionType


def _outer_call(state: State, frame: Frame) -> bool:
    module = frame.argument(0)
    attributes = _attributes(state, module)
    return (
        attributes is not None
        and _method(state, module, attributes, compat.COMPILED_CALL) is None
        and _is_python(_method(state, module, attributes, compat.INNER_CALL))
    )


def _inner_call(state: State, frame: Frame) -> bool:
    module = frame.argument(0)
    attributes = _attributes(state, module)
    if attributes is None or not _is_python(_method(state, module, attributes, "forward")):
        return False
    tables = [state.item(attributes, name) for name in compat.MODULE_HOOKS]
    tables += [state.item(compat.MODULE_GLOBALS, name) for name in compat.GLOBAL_HOOKS]
    return all(type(table) in kinds.MAPPINGS and not state.size(table) for table in tables)


def _get_attribute(state: State, frame: Frame) -> bool:
    attributes, name = _attributes(state, frame.argument(0)), frame.argument(1)
    for table_name in compat.MODULE_TABLES if attributes is not None else ():
        table = state.item(attributes, table_name)
        if type(table) not in kinds.MAPPINGS:
            break
        if state.item(table, name) is not MISSING:
            return True
    return False


def _walk(state: State, frame: Frame) -> bool:
    """Each module that `named_modules` yields resumes the frames of all those above it."""
    module, memo = frame.argument(0), frame.argument(1)
    if id(memo) in state.external or (memo is not None and type(memo) is not set):
        return False
    if id(module) in state.examined:
        return True
    attributes = _attributes(state, module)
    children = attributes and state.item(attributes, compat.MODULE_TABLES[-1])
    is_plain = all(state.lookup(type(module), name) is vars(object)[name] for name in _IDENTITY)
    if type(children) not in kinds.MAPPINGS or not is_plain:
        return False
    state.contents(children)
    for child in cast(dict[str, object], children).values():
        own = None if child is None else _attributes(state, child)
        if own is None or not _is_python(_method(state, child, own, "named_modules")):
            return False
    state.examined[id(module)] = module
    return True


def _constant(state: State, frame: Frame) -> bool:
    return True


SHORTCUTS: dict[int, Callable[[State, Frame], bool]] = {
    id(code): shortcut
    for code, shortcut in zip(
        compat.PLUMBING, (_outer_call, _inner_call, _get_attribute, _walk, _constant), strict=True
    )
}
