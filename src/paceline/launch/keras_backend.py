"""Keras on TensorFlow or JAX runs as written. Say so, and how to switch, when it builds a layer."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX", "numpy": "NumPy", "openvino": "OpenVINO"}

_has_looked = False


def check() -> None:
    """Call it once `keras` is imported. That alone means little: other libraries import it too."""
    global _has_looked
    keras = sys.modules["keras"]
    try:
        backend, layer = keras.backend.backend(), keras.layers.Layer
    except AttributeError:  # a file of the script's by that name
        return
    if backend == "torch" or _has_looked:
        return
    _has_looked, original = True, layer.__init__

    def first_layer(*args: Any, **kwargs: Any) -> None:
        if layer.__init__ is first_layer:
            layer.__init__ = original
            print(_advice(backend, keras.__version__), file=sys.stderr, flush=True)
        original(*args, **kwargs)

    vars(first_layer).update(__wrapped__=original)
    layer.__init__ = first_layer


def _advice(backend: str, version: str) -> str:
    upgrade = "install Keras 3, " if version.startswith("2.") else ""
    return (
        f"paceline: Keras is running on {_NAMES.get(backend, backend)}, which Paceline can neither "
        f"speed up nor observe. To switch to PyTorch, {upgrade}set KERAS_BACKEND=torch before "
        "`import keras`, and use `keras` and `keras.ops` in place of `tf.keras`, `tf` or `jax`."
    )
