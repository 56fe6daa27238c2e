"""Take the closure out of an optimizer step, which could never be replayed with it.

Lightning passes one that does the whole forward and backward pass. Most of torch's optimizers call
it once, before they read anything, so calling it just ahead of the step does the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from paceline import tracebacks
from paceline.replay import compat, skipping
from paceline.replay.engine import ENGINE

Step = Callable[..., Any]

OPTIMIZERS = frozenset(
    """ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD
    SparseAdam""".split()
)


def taken_out(step: Step, routed: Step) -> Step:
    """`routed` stands for `step`. It gets no closure if `step` is known to call that first."""
    if not _calls_it_first(step):
        return routed

    @functools.wraps(step)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            closure = None if compat.is_compiling() else _closure(self, args, kwargs)
            if closure is None:
                return routed(self, *args, **kwargs)
            with torch.enable_grad():
                loss = closure()
            routed(self)
            return loss
        except BaseException as error:
            if not compat.is_compiling():
                tracebacks.strip(error)
            raise

    compat.hide_from_compiler(call)
    return call


def _closure(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) + len(kwargs) != 1 or ENGINE.quiet or not ENGINE.takes_all:
        return None
    if ENGINE.mode == "off" or skipping.names_object(optimizer):
        return None
    return args[0] if args else kwargs.get("closure")


def _calls_it_first(step: Any) -> bool:
    """A wrapper from outside torch may have taken the name of the step that it wraps."""
    if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
        return False
    if (inner := getattr(step, "__wrapped__", None)) is not None:
        return _calls_it_first(inner)
    return step.__qualname__.removesuffix(".step") in OPTIMIZERS
