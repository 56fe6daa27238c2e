"""Batch norm in terms that a compiler can trace, and that a CPU can run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.tape import Op

aten = torch.ops.aten


def portable(op: Op) -> Callable[..., Any]:
    """What to call with its arguments. For any other operation, that is its own function."""
    return _PORTABLE.get(op.name, op.func)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: float
) -> Any:
    """By the operations whose schemas say that they write the running statistics."""
    if not training:
        return compat.BATCH_NORM_EVAL(x, weight, bias, mean, var, *rest)
    if mean is None:
        return compat.BATCH_NORM.no_stats(x, weight, bias, True, *rest)
    return compat.BATCH_NORM.default(x, weight, bias, mean, var, True, *rest)


def _cudnn_batch_norm(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    result, *saved = _batch_norm(x, weight, *rest)
    saved = saved if rest[3] else [weight.new_zeros(0), weight.new_zeros(0)]
    return [result, *saved, x.new_zeros(0, dtype=torch.uint8)]


def _cudnn_batch_norm_backward(x: Tensor, grad: Tensor, *rest: Any) -> Any:
    *tensors, eps, _ = rest
    return aten.native_batch_norm_backward.default(grad, x, *tensors, True, eps, [True] * 3)


_PORTABLE: dict[str, Callable[..., Any]] = {
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
}
