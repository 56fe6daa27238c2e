"""Route module calls and optimizer steps through the engine, by patching classes only.

Nothing is ever stored on a module or an optimizer, so copies and pickles of them hold no trace.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from paceline import tracebacks
from paceline.replay import (
    casts,
    closures,
    compat,
    handlers,
    kinds,
    one_gpu,
    sharding,
    signals,
    skipping,
    waits,
)
from paceline.replay import settings as installed
from paceline.replay.backends import draws, eviction, pools
from paceline.replay.engine import ENGINE
from paceline.replay.finding import survey
from paceline.replay.finding.finder import FINDER
from paceline.replay.patches import Patches
from paceline.replay.settings import Settings
from paceline.replay.tuning import budget, fusing, optimizers

_undo = Patches()
_patched: set[str] = set()
_passed_on: tuple[type, ...] = ()  # modules whose regions begin before `Module.__call__`


def install(settings: Settings, takes_all: bool = True) -> None:
    """Patch torch. Calling it again only changes the settings."""
    if (settings.mode, settings.skip, settings.tune) != (
        ENGINE.mode,
        skipping.names,
        installed.active.tune,
    ):
        ENGINE.forget()
    installed.active = settings
    ENGINE.mode, ENGINE.takes_all, skipping.names = settings.mode, takes_all, settings.skip
    ENGINE.thread = threading.get_ident()
    _patched.add("settings")
    FINDER.stop()
    if takes_all and settings.mode != "off":
        FINDER.start()
    if settings.tune is not None and "tuning" not in _patched:
        _patched.add("tuning")
        optimizers.install(_undo)
    if settings.mode != "off" and "torch" not in _patched:
        _patched.add("torch")
        _undo.replace(torch.nn.Module, "__call__", routed("module", torch.nn.Module.__call__, True))
        _undo.replace(torch, "clear_autocast_cache", casts.end_block)
        _undo.replace(torch.cuda, "empty_cache", _empty_cache)
        _undo.wrap_steps(lambda step: closures.taken_out(step, routed("optimizer", step)))
        handlers.install(_undo)
        waits.install(_undo)
        _patch_data_parallel()
        _watch_for_graphs()


def install_keras() -> None:
    """Patch Keras, once `install` has run and `keras` is imported."""
    global _passed_on
    layer = kinds.keras_layer()
    if "torch" not in _patched or "keras" in _patched or layer is None:
        return
    if not issubclass(layer, torch.nn.Module):  # another backend
        return
    _patched.add("keras")
    original = layer.__call__
    through_engine = routed("module", original)
    is_symbolic = sys.modules["keras.src.backend"].any_symbolic_tensors
    global_value = sys.modules["keras.src.backend.common.global_state"].get_global_attribute

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not ENGINE.quiet and (is_symbolic(args, kwargs) or global_value("symbolic_scope")):
            # It is building a model, not running it.
            with ENGINE.hushed():
                return original(self, *args, **kwargs)
        if not ENGINE.quiet and global_value("current_call_ctx") is not None:
            return original(self, *args, **kwargs)  # it reads a context that is new at each call
        return through_engine(self, *args, **kwargs)

    compat.hide_from_compiler(call)
    _undo.replace(layer, "__call__", call)
    _passed_on = (layer,)


def uninstall() -> None:
    """Undo both, and free every tape and graph."""
    global _passed_on
    ENGINE.mode, _passed_on = "off", ()
    FINDER.stop()
    ENGINE.forget()
    installed.active = Settings()
    sharding.reset()
    budget.reset()
    fusing.reset()
    _patched.clear()
    _undo.close()


def is_installed() -> bool:
    return bool(_patched)


def routed(kind: str, function: Callable[..., Any], is_base: bool = False) -> Callable[..., Any]:
    """`function`, with its outermost calls going through the engine."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        try:
            if ENGINE.quiet:
                if ENGINE.tracing and kind != "function" and compat.compiler_callback() is None:
                    ENGINE.enter_traced(args[0])
            elif compat.compiler_callback() is None:
                root = function if kind == "function" else args[0]
                if not (is_base and isinstance(root, _passed_on)):
                    return ENGINE.call(kind, root, function, args, kwargs)
            return function(*args, **kwargs)
        except BaseException as error:
            if compat.compiler_callback() is None:
                tracebacks.strip(error)
            raise

    compat.hide_from_compiler(call)
    return call


def _empty_cache() -> None:
    FINDER.let_go()
    eviction.empty_cache_for_script()


def _patch_data_parallel() -> None:
    original = torch.nn.DataParallel.forward

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_compiling() and args and one_gpu.is_replayed(self):
            args, kwargs = one_gpu.scatter(self, args, kwargs)
            return self.module(*args, **kwargs)
        return original(self, *args, **kwargs)

    compat.hide_from_compiler(forward)
    _undo.replace(torch.nn.DataParallel, "forward", forward)


def _watch_for_graphs() -> None:
    """Capturing clears cuBLAS workspaces, which graphs other than Paceline's may be using.

    So Paceline launches none once the script captures. Those still running must not see it begin.
    """
    pools.look_for_script_graphs()
    original = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(original)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        if not pools.capturing and not pools.script_has_graphs:
            pools.script_has_graphs = True
            draws.finish_turns()
        original(*args, **kwargs)

    _undo.replace(torch.cuda.CUDAGraph, "capture_begin", capture_begin)


def _stop_in_child() -> None:
    ENGINE.mode = "off"
    survey.leave()
    signals.waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
