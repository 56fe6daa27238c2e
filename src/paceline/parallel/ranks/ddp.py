"""DDP stays PyTorch's. Replay only learns of its buckets, and its buffers are copied in bulk."""

from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, reducer
from paceline.replay.engine import ENGINE


def run_module(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ENGINE.quiet:
        return original(ddp, *args, **kwargs)
    outer, reducer.current = (
        reducer.current,
        reducer.Reducer(ddp.bucket_bytes_cap, _is_settled(ddp)),
    )
    try:
        return original(ddp, *args, **kwargs)
    finally:
        reducer.current = outer


def _is_settled(ddp: Any) -> bool:
    """DDP sorts its buckets once, as the gradients arrive. That decides how they are added up."""
    return (
        compat.has_rebuilt_buckets(ddp)
        or (ddp.find_unused_parameters and not ddp.static_graph)  # it never does
        or not (torch.is_grad_enabled() and ddp.require_backward_grad_sync)
        or not any(parameter.requires_grad for parameter in compat.ddp_parameters(ddp))
    )


def broadcast(
    original: Any, ddp: Any, tensors: list[Tensor], buffer_size: int, authoritative_rank: int = 0
) -> None:
    """The same collectives, without a launch for each tensor to copy it back."""
    is_replayed = ENGINE.has_just_replayed(ddp.module) and not torch.is_grad_enabled()
    if not is_replayed or not all(map(compat.is_ordinary, tensors)):
        return original(ddp, tensors, buffer_size, authoritative_rank)  # type: ignore[no-any-return]
    for indices in compat.buckets_by_size(tensors, buffer_size):
        bucket = [tensors[index] for index in indices]
        flat = compat.flatten(bucket)
        original(ddp, [flat], buffer_size, authoritative_rank)
        if ddp.process_group.rank() != authoritative_rank:
            compat.foreach_copy(bucket, compat.unflatten(flat, bucket))
    return None
