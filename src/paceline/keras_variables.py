"""Give each replica's thread its own tensors behind Keras variables.

A Keras layer reaches its weights through variables, and a Keras model its layers through lists, so
copying the modules changes neither. This file is outside `parallel` because the tracer must follow
`_get`, to see which tensors a call reads.
"""

import threading
from typing import Any

from paceline.replay.compat import KERAS_VALUE


class _Local(threading.local):
    lent: dict[int, Any] | None = None  # by the identity of a variable


local = _Local()


def _get(variable: Any) -> Any:
    lent = local.lent
    if lent is not None and id(variable) in lent:
        return lent[id(variable)]
    try:
        return variable.__dict__[KERAS_VALUE]
    except KeyError:
        raise AttributeError(KERAS_VALUE) from None


def _set(variable: Any, value: Any) -> None:
    variable.__dict__[KERAS_VALUE] = value


def intercept(cls: type) -> None:
    """From now on, variables of this class look in `local` first."""
    if not isinstance(getattr(cls, KERAS_VALUE, None), property):
        setattr(cls, KERAS_VALUE, property(_get, _set))
