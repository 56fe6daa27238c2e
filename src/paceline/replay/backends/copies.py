"""Move tensors into and out of a graph's memory with few launches, keeping their layout."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.garbage import no_collection
from paceline.replay.signature import misalignment

MANY = 512  # tensors, which take the host a millisecond or two to allocate


def allocate(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device, skew: int
) -> Tensor:
    """An uninitialised tensor that starts `skew` bytes past an aligned address."""
    span = (
        0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
    )
    storage = torch.UntypedStorage(skew + span * dtype.itemsize, device=device)
    return compat.over(storage, dtype, skew // dtype.itemsize, shape, stride)


def like(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    home = device or tensor.device
    return allocate(tensor.shape, tensor.stride(), tensor.dtype, home, misalignment(tensor))


def copy(target: Tensor, source: Tensor) -> None:
    for dim, (size, step) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if step == 0 and size > 1:  # an expanded dimension has one element
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def is_dense(tensor: Tensor) -> bool:
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return expected > 0 and not misalignment(tensor)


def lie_alike(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two strides put every element in the same place."""
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


class Port:
    """Some tensors in a graph's memory, and the positions of their twins in a list outside."""

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        groups: dict[torch.dtype, dict[int, Tensor]] = {}
        self._odd: dict[int, Tensor] = {}
        for position, tensor in tensors.items():
            dense = tensor.is_floating_point() and tensor.element_size() > 1 and is_dense(tensor)
            (groups.setdefault(tensor.dtype, {}) if dense else self._odd)[position] = tensor
        for dtype in [dtype for dtype, group in groups.items() if len(group) == 1]:
            self._odd.update(groups.pop(dtype))
        whole = [(list(group), list(group.values())) for group in groups.values()]
        self._groups = [
            (positions[start : start + MANY], members[start : start + MANY])
            for positions, members in whole
            for start in range(0, len(members), MANY)
        ]
        self._blanks: list[list[Tensor]] = []  # the next clones of the first groups

    def fill(self, outside: Sequence[Tensor]) -> None:
        for positions, tensors in self._groups:
            compat.foreach_copy(tensors, [outside[position] for position in positions])
        for position, tensor in self._odd.items():
            copy(tensor, outside[position])

    def write_back(self, outside: Sequence[Tensor]) -> None:
        for positions, tensors in self._groups:
            compat.foreach_copy([outside[position] for position in positions], tensors)
        for position, tensor in self._odd.items():
            copy(outside[position], tensor)

    @no_collection()  # each would age the tensors made so far, and bring a full collection nearer
    def allocate_until(self, is_time_up: Callable[[], bool]) -> None:
        """Do some of the next `clone_into`'s work now. Both must run on one stream."""
        for _, tensors in self._groups[len(self._blanks) :]:
            if is_time_up():
                break
            self._blanks.append(_cloned(tensors))

    def clone_into(self, outside: list[Tensor]) -> None:
        blanks, self._blanks = self._blanks, []
        for (positions, tensors), made in itertools.zip_longest(self._groups, blanks):
            if made:
                compat.foreach_copy(made, tensors)
            for position, clone in zip(positions, made or _cloned(tensors), strict=True):
                outside[position] = clone
        for position, tensor in self._odd.items():
            if tensor.is_contiguous() and not misalignment(tensor):
                outside[position] = tensor.clone()
            else:
                outside[position] = like(tensor)
                copy(outside[position], tensor)


def _cloned(tensors: list[Tensor]) -> list[Tensor]:
    """Multiplying by one is exact, and the only way to allocate them all in one call."""
    return list(compat.foreach_mul(tensors, 1))
