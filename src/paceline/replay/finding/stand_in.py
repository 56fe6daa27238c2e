"""Send a function's calls elsewhere by giving it other code, and give it its own back.

The function stays the same object, so every name and container that holds it is covered, and it
still pickles. The new code has the same parameters, so Python applies the same defaults and raises
the same errors. One more parameter, which only has a default, says where calls go.
"""

import gc
import inspect
import sys
import weakref
from collections.abc import Collection
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from paceline import tracebacks

_TARGET = "_paceline_target"
_SOURCE = """
def outer({free}):
    def inner({parameters}):
        {declaration}
        try:
            return {target}.call({arguments})
        except:
            {target}.strip()
            raise
    return inner
"""


_originals: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def functions_with(codes: Collection[CodeType]) -> list[FunctionType]:
    """Those of the script, without the copies that stand-ins have made."""
    holders = gc.get_referrers(*codes) if codes else []
    return [f for f in holders if type(f) is FunctionType and f not in _originals]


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
        self._code = _forwarding(code)
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), _TARGET: self}
        vars(function)["__wrapped__"] = self.original  # which `inspect` follows
        function.__code__ = self._code

    def restore(self, function: FunctionType) -> None:
        if function.__code__ is self._code:  # or else the script has reloaded it
            function.__code__ = self.original.__code__
        defaults = {k: v for k, v in (function.__kwdefaults__ or {}).items() if v is not self}
        function.__kwdefaults__ = defaults or None
        if vars(function).get("__wrapped__") is self.original:
            del vars(function)["__wrapped__"]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def strip(self) -> None:
        if (error := sys.exc_info()[1]) is not None:
            tracebacks.strip(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled by value works without Paceline."""
        return SimpleNamespace, (), {"call": self.original, "strip": int}


def _forwarding(code: CodeType) -> CodeType:
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    named = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    listed = list(positional)
    if code.co_posonlyargcount:
        listed.insert(code.co_posonlyargcount, "/")
    free = ", ".join(f"_paceline_cell{index}" for index in range(len(code.co_freevars)))
    source = _SOURCE.format(
        free=free,  # a function's code must have as many free variables as it has cells
        declaration=f"nonlocal {free}" if free else "pass",
        parameters=", ".join([*listed, *(rest or ["*"]), *keywords, _TARGET, *named]),
        arguments=", ".join([*positional, *rest, *(f"{k}={k}" for k in keywords), *named]),
        target=_TARGET,
    )
    scope: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), scope)
    made: CodeType = scope["outer"](*code.co_freevars).__code__
    return made.replace(co_name=code.co_name)
