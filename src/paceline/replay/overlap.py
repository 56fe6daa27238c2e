"""Find a write that reaches other memory unseen, as one does through `numpy()` or DLPack.

A tape knows that two tensors share memory only if they have one storage. An array is read before
the tape runs, and so is a tensor of state, while lanes reorder whatever seems to be separate.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from paceline.replay import compat


class Span(NamedTuple):
    start: int
    end: int
    is_written: bool = False


def of_array(array: Any) -> Span:
    plain = np.asarray(array)
    first = plain.__array_interface__["data"][0]
    reaches = [(size - 1) * step for size, step in zip(plain.shape, plain.strides, strict=True)]
    before, after = (sum(side(0, reach) for reach in reaches) for side in (min, max))
    return Span(first + before, first + after + plain.itemsize) if plain.size else Span(0, 0)


def of_storages(
    inputs: Sequence[Tensor], positions: Iterable[int], written: Container[int]
) -> dict[int, Span]:
    """By the storage's id. A tape's `written` holds either all inputs of a storage or none."""
    spans = {}
    for position in positions:
        storage = inputs[position].untyped_storage()
        if start := storage.data_ptr():
            span = Span(start, start + storage.nbytes(), position in written)
            spans[compat.storage_id(inputs[position])] = span
    return spans


def are_apart(spans: Iterable[Span]) -> bool:
    """Whether no written span meets another. The host and its GPUs have one address space."""
    any_end = written_end = 0
    for start, end, is_written in sorted(spans):
        if start < (any_end if is_written else written_end):
            return False
        any_end = max(any_end, end)
        written_end = end if is_written else written_end
    return True
