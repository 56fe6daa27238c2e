"""Keras on TensorFlow or JAX runs as written. Say so, and how to switch, when it uses a layer."""

from __future__ import annotations

import sys

from paceline import tracebacks
from paceline.launch.shadowing import OwnImports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX", "numpy": "NumPy", "openvino": "OpenVINO"}
_USES = ("__init__", "__call__")  # in a notebook, the model may be there before Paceline is

_in_use: str | None = None  # the backend's name, once a layer has been used
_originals: dict[str, tuple[Any, Any]] = {}  # by method: Keras's, and ours
_listeners: list[Callable[[str], None]] = []


def check(listener: Callable[[str], None] | None = None) -> None:
    """Call it once `keras` is imported. That alone means little: other libraries import it too.

    `listener` gets the backend's name when the message is given.
    """
    if listener is not None and listener not in _listeners:
        _listeners.append(listener)
    keras = sys.modules["keras"]
    try:
        backend, layer = keras.backend.backend(), keras.layers.Layer
    except (AttributeError, ImportError):  # a file of the script's by that name
        return
    if backend == "torch":
        return
    if _in_use is None and not _originals:
        version = str(getattr(keras, "__version__", ""))
        for method in filter(vars(layer).__contains__, _USES):
            _watch(layer, method, _NAMES.get(backend, backend), version)
    _tell_listeners()


def _watch(layer: type, method: str, backend: str, version: str) -> None:
    original = vars(layer)[method]

    def use(*args: Any, **kwargs: Any) -> Any:
        if _in_use is None:
            _notice(layer, backend, version)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            tracebacks.strip(error)
            raise

    with OwnImports():
        import inspect

    # Keras reads a constructor's arguments with `getfullargspec`, which ignores `__wrapped__`.
    vars(use).update(__wrapped__=original, __signature__=inspect.signature(original))
    _originals[method] = original, use
    setattr(layer, method, use)


def _notice(layer: type, backend: str, version: str) -> None:
    global _in_use
    _in_use = backend
    for method, (theirs, ours) in _originals.items():
        if vars(layer).get(method) is ours:
            setattr(layer, method, theirs)
    try:  # noqa: SIM105
        sys.stderr.write(_advice(backend, version))
    except (AttributeError, OSError, ValueError):  # there is none, or it is closed
        pass
    _tell_listeners()


def _tell_listeners() -> None:
    while _in_use is not None and _listeners:
        _listeners.pop()(_in_use)


def _advice(backend: str, version: str) -> str:
    upgrade = "install Keras 3, " if version.startswith("2.") else ""
    return (
        f"paceline: Keras is running on {backend}, which Paceline can neither speed up nor "
        f"observe. To switch to PyTorch, {upgrade}set KERAS_BACKEND=torch before `import keras`, "
        "and use `keras` and `keras.ops` in place of `tf.keras`, `tf` or `jax`.\n"
    )
