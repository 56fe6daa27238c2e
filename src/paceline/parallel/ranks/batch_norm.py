"""SyncBatchNorm in a form that a tape can hold: PyTorch's kernels and collectives, no host read."""

from typing import Any

import torch
from torch import Tensor

from paceline.replay import collectives, compat, recording
from paceline.replay.engine import ENGINE


def apply(original: Any, *args: Any) -> Any:
    """Stands in for the autograd function's `apply`."""
    if not (ENGINE.tracing and recording.is_going_well() and args[0].numel()):
        return original(*args)
    with recording.unwatched(args):
        return _forward(*args)


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    process_group: Any,
    ranks: int,
) -> Any:
    group, channels = collectives.number_of(process_group), x.shape[1]
    x, weight = _dense(x), None if weight is None else weight.contiguous()
    with torch.no_grad():
        mean, invstd = torch.batch_norm_stats(x, eps)
        own = torch.cat([mean, invstd, mean.new_full((1,), x.numel() // channels)])
        rows = own.new_empty(ranks, len(own))
        collectives.all_gather(rows, own, group)
        means, invstds, counts = _empty_ranks_last(rows).split(channels, dim=1)
        counts = counts.reshape(-1)
        weights = counts if running_mean is None else counts.to(running_mean.dtype)
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x, means, invstds, running_mean, running_var, momentum, eps, weights
        )
        counts = counts.to(torch.int32)
    return _normalize(x, weight, bias, mean, invstd, counts, eps, group)


def _dense(tensor: Tensor) -> Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    is_dense = any(tensor.is_contiguous(memory_format=each) for each in formats)
    return tensor if is_dense else tensor.contiguous()


def _empty_ranks_last(rows: Tensor) -> Tensor:
    """A rank without samples sends zeros, which PyTorch drops by reading the counts on the host.

    The kernel merges the rows in turn. Such a row adds nothing if it is not first and has no zero
    to divide by.
    """
    is_empty = rows[:, -1:] == 0
    order = is_empty[:, 0].argsort(stable=True)
    rows[:, :-1].masked_fill_(is_empty, 1)
    return rows.index_select(0, order)


def _kernel(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    counts: Tensor,
    eps: float,
    group: int,
) -> Tensor:
    return torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps)


class SyncBatchNorm(collectives.Exchange):
    @staticmethod
    def forward(ctx: Any, grad_mode: bool, *args: Any) -> Any:
        x, weight, _, mean, invstd, counts, _, ctx.group = args
        ctx.save_for_backward(x, weight, mean, invstd, counts)
        # A pass through one segment of a template also visits the nodes below, with no gradient.
        ctx.set_materialize_grads(not collectives.is_rehearsal())
        with torch.set_grad_enabled(grad_mode), compat.below_autograd():  # as the recorder sees it
            return _normalize(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grad is None:
            return tuple(found)
        grad, wants = _dense(grad), ctx.needs_input_grad[1:4]
        x, weight, mean, invstd, counts = ctx.saved_tensors
        *sums, for_weight, for_bias = torch.batch_norm_backward_reduce(
            grad, x, mean, invstd, weight, *wants
        )
        if wants[0]:
            both = torch.cat(sums)
            collectives.all_reduce(both, ctx.group)
            scale = None if weight is None else weight.to(mean.dtype)
            of_grads, of_products = both.chunk(2)
            found[1] = torch.batch_norm_backward_elemt(
                grad, x, mean, invstd, scale, of_grads, of_products, counts
            )
        if weight is not None:
            found[2], found[3] = for_weight if wants[1] else None, for_bias if wants[2] else None
        return tuple(found)


_normalize = collectives.define(
    "sync_batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor invstd, "
    "Tensor counts, float eps, int group) -> Tensor",
    _kernel,
)
collectives.LIBRARY.impl(
    _normalize, lambda *args: SyncBatchNorm.apply(torch.is_grad_enabled(), *args), "Autograd"
)
