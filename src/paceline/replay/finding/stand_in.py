"""Send a function's calls elsewhere by giving it other code, and give it its own back.

The function stays the same object, so every name and container that holds it is covered. The new
code has the same parameters, so Python applies the same defaults and raises the same errors. It
also holds the old code, and runs that in any copy of the function: one made from its `__code__`,
or pickled by value for a process that has no Paceline.
"""

import gc
import inspect
import sys
import uuid
import weakref
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from paceline import tracebacks
from paceline.replay import compat

_OLD_CODE = "old code"
_SOURCE = """
def outer({cells}):
    def inner({parameters}):
        from sys import modules as _paceline_modules
        _paceline_scope = lambda: [{cells}]
        _paceline_home = _paceline_modules.get({home!r})
        _paceline_target = _paceline_home and _paceline_home.find({number}, _paceline_scope)
        if _paceline_target is None:
            return _paceline_scope.__class__(
                {old!r}, _paceline_scope.__globals__, None, None, _paceline_scope.__closure__
            )({arguments})
        try:
            return _paceline_target.call({arguments})
        except:
            _paceline_target.strip()
            raise
    return inner
"""

_stand_ins: dict[int, "StandIn"] = {}
_originals: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def functions_with(codes: Collection[CodeType]) -> list[FunctionType]:
    """Those of the script, without the copies that stand-ins have made."""
    holders = gc.get_referrers(*codes) if codes else []
    return [f for f in holders if type(f) is FunctionType and f not in _originals]


def find(number: int, scope: FunctionType) -> "StandIn | None":
    """None for a copy with other globals or cells than those that `scope` shows."""
    if is_dynamo_compiling():
        return _stand_ins.get(number)
    found = _stand_ins.get(number)
    if found is None or found.original.__globals__ is not scope.__globals__:
        return None
    cells = zip(found.original.__closure__ or (), scope.__closure__ or (), strict=False)
    return found if all(ours is theirs for ours, theirs in cells) else None


compat.hide_from_compiler(find, callees=True)


class StandIn:
    """A subclass says what to do with a call. `original` does what the function did."""

    def __init__(self, function: FunctionType) -> None:
        code, closure = function.__code__, function.__closure__
        self.original = FunctionType(
            code, function.__globals__, function.__name__, function.__defaults__, closure
        )
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__qualname__ = function.__qualname__
        _originals.add(self.original)
        self._number = uuid.uuid4().int  # a copy may meet the stand-ins of another process
        self._code = _forwarding(code, self._number)
        _stand_ins[self._number] = self
        vars(function)["__wrapped__"] = self.original  # which `inspect` follows
        function.__code__ = self._code

    def restore(self, function: FunctionType | None) -> None:
        """None if the function is no more."""
        _stand_ins.pop(self._number, None)
        if function is None:
            return
        if function.__code__ is self._code:  # or else the script has reloaded it
            function.__code__ = self.original.__code__
        if vars(function).get("__wrapped__") is self.original:
            del vars(function)["__wrapped__"]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def strip(self) -> None:
        if (error := sys.exc_info()[1]) is not None:
            tracebacks.strip(error)


def _forwarding(code: CodeType, number: int) -> CodeType:
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    named = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    listed = list(positional)
    if code.co_posonlyargcount:
        listed.insert(code.co_posonlyargcount, "/")
    source = _SOURCE.format(
        # The code must have as many free variables as the function has cells. Python sorts them.
        cells=", ".join(f"_paceline_cell{index:06}" for index in range(len(code.co_freevars))),
        parameters=", ".join([*listed, *(rest or ["*"] * bool(keywords)), *keywords, *named]),
        arguments=", ".join([*positional, *rest, *(f"{k}={k}" for k in keywords), *named]),
        home=__name__,
        number=number,
        old=_OLD_CODE,
    )
    scope: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), scope)
    made: CodeType = scope["outer"](*code.co_freevars).__code__
    constants = tuple(code if item == _OLD_CODE else item for item in made.co_consts)
    return made.replace(co_name=code.co_name, co_consts=constants)
