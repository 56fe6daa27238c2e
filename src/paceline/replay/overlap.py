"""Find a write that reaches other memory unseen, as one does through `numpy()` or DLPack.

A tape knows that two tensors share memory only if they have one storage. An array is read before
the tape runs, and so is a tensor of state, while lanes reorder whatever seems to be separate.
"""

import bisect
import collections
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from paceline.replay import compat, mappings
from paceline.replay.refusal import Refusal

_ALIASED = "changes memory that it also reads through NumPy, DLPack or another mapping"


class Span(NamedTuple):
    start: int
    end: int
    is_written: bool = False


class Reach:
    """The memory of a tape's inputs, and of the arrays that its call read."""

    def __init__(
        self,
        inputs: Sequence[Any],
        loose: list[int],
        fixed: Collection[int],
        written: Container[int],
        arrays: Iterable[Any],
    ) -> None:
        self._written = written
        self._arrays = list(map(of_array, arrays))
        self._loose_on_host = [position for position in loose if inputs[position].is_cpu]
        on_host = (position for position in fixed if inputs[position].is_cpu)
        self._fixed_on_host = _of_storages(inputs, on_host, written)
        if not (
            are_apart(self._spans(inputs, [*loose, *fixed]))
            and _are_apart_in_files(self._spans(inputs, self._loose_on_host))
        ):
            raise Refusal(_ALIASED)

    def is_apart(self, inputs: Sequence[Any]) -> bool:
        """A GPU's tensors are left to audits: there are thousands, and NumPy cannot reach them."""
        return not self._loose_on_host or are_apart(self._spans(inputs, self._loose_on_host))

    def _spans(self, inputs: Sequence[Any], positions: list[int]) -> list[Span]:
        """Of the inputs at those positions, and of all that stays in place on the host."""
        spans = self._fixed_on_host | _of_storages(inputs, positions, self._written)
        return [*spans.values(), *self._arrays]


def of_array(array: Any) -> Span:
    plain = np.asarray(array)
    first = plain.__array_interface__["data"][0]
    reaches = [(size - 1) * step for size, step in zip(plain.shape, plain.strides, strict=True)]
    before, after = (sum(side(0, reach) for reach in reaches) for side in (min, max))
    return Span(first + before, first + after + plain.itemsize) if plain.size else Span(0, 0)


def of_storage(tensor: Tensor, is_written: bool) -> Span:
    storage = tensor.untyped_storage()
    return Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), is_written)


def _of_storages(
    inputs: Sequence[Tensor], positions: Iterable[int], written: Container[int]
) -> dict[int, Span]:
    """By the storage's id. A tape's `written` holds either all inputs of a storage or none."""
    spans = {}
    for position in positions:
        if (span := of_storage(inputs[position], position in written)).start:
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


def _are_apart_in_files(spans: Sequence[Span]) -> bool:
    """The same for the host's spans, given that a file or shared memory may be mapped twice."""
    mapped = mappings.of_files() if any(span.is_written for span in spans) else []
    by_file = collections.defaultdict(list)
    for start, end, is_written in spans:
        index = bisect.bisect(mapped, start, key=lambda mapping: mapping.start)
        if index and start < (home := mapped[index - 1]).end:
            shift = home.offset - home.start
            by_file[home.file].append(Span(start + shift, end + shift, is_written & home.is_shared))
    return all(map(are_apart, by_file.values()))
