"""Scatter, broadcast and gather between any devices. PyTorch's own refuse the CPU."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.parallel import devices
from paceline.replay import compat

_SCALARS = (
    "Was asked to gather along dimension 0, but all input tensors were scalars; "
    "will instead unsqueeze and return a vector."
)  # PyTorch's words, which scripts filter by


def scatter(
    targets: Sequence[Any], sizes: Sequence[int] | None, dim: int, tensor: Tensor
) -> tuple[Tensor, ...]:
    chunks = tensor.chunk(len(targets), dim) if sizes is None else tensor.split(list(sizes), dim)
    # Copies, so that a replica may change its share in place, as on a GPU of its own.
    pairs = zip(chunks, devices.ids_of(targets), strict=False)
    return tuple(chunk.to(devices.device(target), copy=True) for chunk, target in pairs)


def gather(target: Any, dim: int, *tensors: Tensor) -> Tensor:
    if dim == 0 and not any(tensor.dim() for tensor in tensors):
        warnings.warn(_SCALARS, stacklevel=2)
        tensors = tuple(tensor.view(1) for tensor in tensors)
    place = devices.device(devices.id_of(target))
    return _Gather.apply(place, dim, *tensors)  # type: ignore[no-any-return]


class _Gather(torch.autograd.Function):
    """Unlike `cat`, and like PyTorch's, it turns a missing gradient into zeros."""

    @staticmethod
    def forward(ctx: Any, place: torch.device, dim: int, *tensors: Tensor) -> Tensor:
        ctx.dim, ctx.origins = dim, [tensor.device for tensor in tensors]
        ctx.sizes = [tensor.size(dim) for tensor in tensors]
        return torch.cat([tensor.to(place) for tensor in tensors], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(Tensor.to, grad.split(ctx.sizes, ctx.dim), ctx.origins)


def copies(tensors: Sequence[Tensor], targets: Sequence[Any]) -> list[list[Tensor]]:
    """The tensors themselves for the first target, and for each other a copy in its own memory."""
    places = map(devices.device, devices.ids_of(targets[1:]))
    with torch.no_grad():
        return [list(tensors), *([t.to(place, copy=True) for t in tensors] for place in places)]


def broadcast(targets: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
    """`copies` in one tuple, with gradients that are summed."""
    return _Broadcast.apply(targets, *tensors)  # type: ignore[no-any-return]


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, targets: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        made = copies(tensors, targets)
        frozen = [not needed for needed in ctx.needs_input_grad[1:]]
        ctx.mark_non_differentiable(*(t for row in made for t in itertools.compress(row, frozen)))
        return tuple(itertools.chain.from_iterable(made))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        each = (grads[index :: len(needed)] for index in range(len(needed)))
        return None, *(total(row) if need else None for row, need in zip(each, needed, strict=True))


def total(grads: Sequence[Tensor]) -> Tensor:
    """Their sum, on the first one's device. It is sparse if they all are."""
    if not all(grad.is_sparse for grad in grads):
        grads = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
    result = grads[0]
    for grad in addends(grads):
        result = result + grad.to(result.device)
    return result


def addends(grads: Sequence[Tensor]) -> list[Tensor]:
    """All but the first, in an order that gives PyTorch's bits: its sum starts from the last
    replica on the first one's device. Training can magnify one bit to any size."""
    last = max(i for i, grad in enumerate(grads) if grad.device == grads[0].device)
    return [grads[i] for i in sorted(range(1, len(grads)), key=lambda i: i != last)]


def involves_cpu(targets: Sequence[Any]) -> bool:
    return devices.CPU in devices.ids_of(targets)


# What stands in for the `apply` of PyTorch's three functions, given the original


def scatter_apply(original: Any, targets: Any, sizes: Any, dim: int, tensor: Tensor) -> Any:
    if involves_cpu(targets):
        return scatter(targets, sizes, dim, tensor)
    return original(devices.ids_of(targets), sizes, dim, tensor)


def gather_apply(original: Any, target: Any, dim: int, *tensors: Tensor) -> Any:
    if any(tensor.is_cpu for tensor in tensors):
        return gather(target, dim, *tensors)
    return original("cpu" if devices.is_cpu(target) else devices.id_of(target), dim, *tensors)


def broadcast_apply(original: Any, targets: Any, *tensors: Tensor) -> Any:
    if involves_cpu(targets):
        return broadcast(targets, *tensors)
    return original(devices.ids_of(targets), *tensors)


def broadcast_coalesced(original: Any, tensors: Any, targets: Any, *more: Any, **named: Any) -> Any:
    if involves_cpu(targets):
        real = [torch.view_as_real(t) if t.is_complex() else t for t in tensors]  # as it gives them
        return copies(real, targets)
    return original(tensors, devices.ids_of(targets), *more, **named)


STAND_INS = (
    (compat.Scatter, "apply", scatter_apply),
    (compat.Gather, "apply", gather_apply),
    (compat.Broadcast, "apply", broadcast_apply),
    (torch.nn.parallel.comm, "broadcast_coalesced", broadcast_coalesced),
)
