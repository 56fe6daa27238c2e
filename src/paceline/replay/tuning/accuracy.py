"""Compare other kernels with the original ones, by how far each is from a run in float64."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay.backends import copies, loop
from paceline.replay.tape import Op, Tape

Candidate = Callable[[Sequence[Any]], Sequence[Tensor]]
_ROUNDINGS = 4  # an error of this many in the last place is no sign of anything
_OWN_REFERENCE = 1024  # the same, where the original's error cannot be measured
_FAR = 0.1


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
    try:
        with _without_search():
            wide = replace(piece, ops=tuple(map(_widened, piece.ops)))
            exact = _results(piece, list(map(_double, inputs)), lambda x: loop.run(wide, x))
    except Exception:  # such as an operation that is only for half precision
        exact = original
    return list(map(error, original, other, exact))


def _results(piece: Tape, inputs: Sequence[Any], run: Candidate) -> list[Tensor]:
    items = list(inputs)
    for position in piece.written:
        items[position] = copies.like(inputs[position])
        copies.copy(items[position], inputs[position])
    return [*run(items), *(items[position] for position in piece.written)]


def _double(item: Any) -> Any:
    return item.double() if isinstance(item, Tensor) and item.is_floating_point() else item


def _widened(op: Op) -> Op:
    def wide(item: Any) -> Any:
        return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item

    kwargs = {name: wide(item) for name, item in op.kwargs.items()}
    return replace(op, args=tuple(map(wide, op.args)), kwargs=kwargs)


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
    exact = original.double() if is_own else exact
    valid = original.isfinite() & exact.isfinite()  # a scaled loss overflows now and then
    parts = (exact, original - exact, other - exact)
    size, *gaps = (float(torch.where(valid, part, 0).norm()) for part in parts)
    first, second = (gap / (size or 1) if gap == gap else math.inf for gap in gaps)
    return Error(first, second, min(floor, _FAR / 4))


def are_near(original: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two runs of a tape could differ by rounding alone, which a deep one magnifies."""
    size = gap = 0.0
    for first, second in zip(original, other, strict=True):
        if not isinstance(first, Tensor):
            continue
        if (first.shape, first.stride()) != (second.shape, second.stride()):
            return False
        if first.is_floating_point():
            valid = first.isfinite() & second.isfinite()
            size += float(torch.where(valid, first, 0).double().norm()) ** 2
            gap += float(torch.where(valid, first - second, 0).double().norm()) ** 2
    return gap <= _FAR**2 * size
