"""Lay many tensors out in a few flat pieces."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat

_ALIGNMENT = 16  # bytes; GPU kernels are chosen by it
_MOST_PIECES = 4  # of the gradients: the sum of each overlaps the backward pass of the next
_LEAST_BYTES = 4 << 20


class Entry(NamedTuple):
    source: int  # its index among the module's tensors
    chunk: int  # its index among the piece's chunks, some of which are padding
    shape: tuple[int, ...]  # in memory order
    order: tuple[int, ...] | None  # the permutation that gives it back its own shape

    def cut(self, chunks: Sequence[Tensor]) -> Tensor:
        return self.arrange(chunks[self.chunk].view(self.shape))

    def arrange(self, tensor: Tensor) -> Tensor:
        return tensor if self.order is None else tensor.permute(self.order)


class Piece:
    """Tensors of one type, each with its own strides and aligned as if allocated alone."""

    def __init__(self, sources: Sequence[Tensor], indices: Sequence[int], has_grad: bool) -> None:
        self.dtype, self.has_grad = sources[indices[0]].dtype, has_grad
        self.entries: list[Entry] = []
        shapes: list[tuple[int, ...]] = []
        for index in indices:
            tensor = sources[index]
            dense = torch.empty_like(tensor, device="meta")  # as a copy of it would be laid out
            self.entries.append(
                Entry(index, len(shapes), *in_memory_order(dense.shape, dense.stride()))
            )
            shapes.append(self.entries[-1].shape)
            if padding := -tensor.nbytes % _ALIGNMENT // tensor.element_size():
                shapes.append((padding,))
        self._likes = [torch.empty(shape, device="meta") for shape in shapes]
        self.sizes = [like.numel() for like in self._likes]
        self.numel = sum(self.sizes)
        self.nbytes = self.numel * self.dtype.itemsize
        self.sources = list(indices)
        self._is_plain = len(shapes) == len(indices) and not any(e.order for e in self.entries)

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros(self.numel, dtype=self.dtype, device=device)

    def unpack(self, flat: Tensor) -> list[Tensor]:
        """Views with a version counter each, and no history."""
        with compat.below_autograd():
            chunks: list[Tensor] = compat.unflatten(flat, self._likes)
            return chunks if self._is_plain else [e.arrange(chunks[e.chunk]) for e in self.entries]

    def unpack_with_history(self, flat: Tensor) -> list[Tensor]:
        chunks = flat.split(self.sizes)
        return [entry.cut(chunks) for entry in self.entries]


def in_memory_order(
    shape: Sequence[int], stride: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    dims = sorted(range(len(shape)), key=lambda dim: (-stride[dim], -shape[dim]))
    if dims == sorted(dims):
        return tuple(shape), None
    return tuple(shape[dim] for dim in dims), tuple(map(dims.index, range(len(dims))))


def by_type(sources: Sequence[Tensor], indices: Iterable[int], has_grad: bool) -> list[Piece]:
    groups: dict[torch.dtype, list[int]] = {}
    for index in indices:
        groups.setdefault(sources[index].dtype, []).append(index)
    return [Piece(sources, group, has_grad) for group in groups.values()]


def by_stretch(sources: Sequence[Tensor], indices: Sequence[int]) -> list[Piece]:
    """For weights that take gradients, in order of first use."""
    sizes = [sources[index].nbytes for index in indices]
    stretch = max(_LEAST_BYTES, sum(sizes) // _MOST_PIECES + 1)
    starts = zip(indices, itertools.accumulate(sizes, initial=0), strict=False)
    runs = itertools.groupby(starts, key=lambda pair: pair[1] // stretch)
    return [piece for _, run in runs for piece in by_type(sources, (i for i, _ in run), True)]
