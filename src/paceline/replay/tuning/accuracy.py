"""Compare other kernels with the original ones, by how far each is from a run in float64."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay.backends import copies, loop, pools
from paceline.replay.tape import Op, Tape
from paceline.replay.tuning import norms

Candidate = Callable[[Sequence[Any]], Sequence[Tensor]]
_ROUNDINGS = 4  # an error of this many in the last place is no sign of anything
_OWN_REFERENCE = 1024  # the same, where the original's error cannot be measured
_FAR = 0.1
_SLICE = 1 << 21  # elements


class Error(NamedTuple):
    """Of one result, relative to its norm."""

    original: float
    candidate: float
    floor: float

    def is_within(self, factor: float) -> bool:
        return self.candidate <= factor * self.original + self.floor


def errors(piece: Tape, inputs: Sequence[Any], candidate: Candidate) -> list[Error]:
    """For each output and each input that `piece` writes. The `inputs` stay as they are."""
    original = _results(piece, inputs, lambda items: loop.run(piece, items))
    other = _results(piece, inputs, candidate)
    device = _reference_device(piece)
    try:
        with _without_search():
            wide = replace(piece, ops=tuple(_widened(op, device) for op in piece.ops))
            items = [_double(item, device) for item in inputs]
            exact = _results(piece, items, lambda x: loop.run(wide, x))
    except Exception:  # such as an operation that is only for half precision
        exact = original
    return list(map(error, original, other, exact))


def _reference_device(piece: Tape) -> torch.device:
    """The host, where a large run in float64 would raise the GPU's peak memory."""
    needed = 8 * sum(math.prod(value.shape) for value in piece.values if value)
    if piece.gpu is not None and needed <= max(pools.LARGE, pools.below_peak(piece.gpu.index)):
        return piece.gpu
    return torch.device("cpu")


def _results(piece: Tape, inputs: Sequence[Any], run: Candidate) -> list[Tensor]:
    items = list(inputs)
    for position in piece.written:
        items[position] = copies.like(inputs[position])
        copies.copy(items[position], inputs[position])
    return [*run(items), *(items[position] for position in piece.written)]


def _double(item: Any, device: torch.device) -> Any:
    if not isinstance(item, Tensor):
        return item
    moved = item if item.device == device else copies.like(item, device)
    if moved is not item:
        copies.copy(moved, item)
    return moved.double() if item.is_floating_point() else moved


def _widened(op: Op, device: torch.device) -> Op:
    def wide(item: Any) -> Any:
        if isinstance(item, torch.device):
            return device
        return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item

    kwargs = {name: wide(item) for name, item in op.kwargs.items()}
    func = op.func if device.type == "cuda" else norms.portable(op)
    return replace(op, func=func, args=tuple(map(wide, op.args)), kwargs=kwargs)


@contextlib.contextmanager
def _without_search() -> Iterator[None]:
    """cuDNN would time every float64 kernel that it has."""
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = searches


def error(original: Tensor, other: Tensor, exact: Tensor) -> Error:
    if (original.shape, original.dtype) != (other.shape, other.dtype):
        return Error(0.0, math.inf, 0.0)
    if not original.is_floating_point():
        return Error(0.0, 0.0 if torch.equal(original, other) else math.inf, 0.0)
    is_own = exact is original or original.dtype is torch.float64 or exact.shape != original.shape
    floor = torch.finfo(original.dtype).eps * (_OWN_REFERENCE if is_own else _ROUNDINGS)
    squares = [0.0] * 3
    for ours, theirs, true in _slices(original, other, original if is_own else exact):
        valid = ours.isfinite() & true.isfinite()  # a scaled loss overflows now and then
        for index, part in enumerate((true, ours - true, theirs - true)):
            squares[index] += _squared_norm(part, valid)
    size, *gaps = map(math.sqrt, squares)
    first, second = (gap / (size or 1) if gap == gap else math.inf for gap in gaps)
    return Error(first, second, min(floor, _FAR / 4))


def _slices(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """In float64 on the first one's device, and so a little at a time."""
    count = -(-tensors[0].numel() // _SLICE) or 1
    for parts in zip(*(torch.atleast_1d(t).chunk(count) for t in tensors), strict=True):
        yield [part.to(tensors[0].device, torch.float64) for part in parts]


def _squared_norm(tensor: Tensor, valid: Tensor) -> float:
    return float(torch.where(valid, tensor, 0).square().sum())


def are_near(original: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two runs of a tape could differ by rounding alone, which a deep one magnifies."""
    size = gap = 0.0
    for first, second in zip(original, other, strict=True):
        if not isinstance(first, Tensor):
            continue
        if (first.shape, first.stride()) != (second.shape, second.stride()):
            return False
        if first.is_floating_point():
            for ours, theirs in _slices(first, second):
                valid = ours.isfinite() & theirs.isfinite()
                size += _squared_norm(ours, valid)
                gap += _squared_norm(ours - theirs, valid)
    return gap <= _FAR**2 * size
