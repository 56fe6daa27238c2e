"""Around DDP's call of its model: tell replay of the buckets, and `takeover` of the replay."""

import weakref
from typing import Any

import torch

from paceline.parallel.ranks import takeover
from paceline.replay import compat, reducer
from paceline.replay.engine import ENGINE

# By PyTorch's reducer, so that it is never the last to let go of its group. It would wait for
# Gloo's threads with the GIL held, and they need the GIL to free their last collective.
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def run_module(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (native := getattr(ddp, "reducer", None)) is not None:
        _groups[native] = ddp.process_group
    if ENGINE.quiet:
        return original(ddp, *args, **kwargs)
    outer = reducer.current
    reducer.current = reducer.Reducer(ddp.bucket_bytes_cap, _is_settled(ddp))
    try:
        result = original(ddp, *args, **kwargs)
    finally:
        reducer.current = outer
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        takeover.offer(ddp, ENGINE.has_just_replayed(ddp.module))
    return result


def _is_settled(ddp: Any) -> bool:
    """DDP sorts its buckets once, as the gradients arrive. That decides how they are added up."""
    return (
        compat.has_rebuilt_buckets(ddp)
        or (ddp.find_unused_parameters and not ddp.static_graph)  # it never does
        or not (torch.is_grad_enabled() and ddp.require_backward_grad_sync)
        or not any(parameter.requires_grad for parameter in compat.ddp_parameters(ddp))
    )
