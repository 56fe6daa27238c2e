"""Find a write that reaches other memory unseen, as one does through `numpy()` or DLPack.

A tape knows that two tensors share memory only if they have one storage. An array is read before
the tape runs, and so is a tensor of state, while lanes reorder whatever seems to be separate.
"""

import bisect
import collections
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from paceline.replay import compat


class Span(NamedTuple):
    start: int
    end: int
    is_written: bool = False


class _Mapping(NamedTuple):
    start: int
    end: int
    file: tuple[bytes, bytes]  # its device and inode
    offset: int
    is_shared: bool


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


def are_apart_in_files(spans: Sequence[Span]) -> bool:
    """The same for the host's spans, given that a file or shared memory may be mapped twice."""
    mappings = _mappings() if any(span.is_written for span in spans) else []
    by_file = collections.defaultdict(list)
    for start, end, is_written in spans:
        index = bisect.bisect(mappings, start, key=lambda mapping: mapping.start)
        if index and start < (home := mappings[index - 1]).end:
            shift = home.offset - home.start
            by_file[home.file].append(Span(start + shift, end + shift, is_written & home.is_shared))
    return all(map(are_apart, by_file.values()))


def _mappings() -> list[_Mapping]:
    """Those of files, in order. Only Linux lists them."""
    try:
        with open("/proc/self/maps", "rb") as listing:
            rows = [line.split()[:5] for line in listing]
    except OSError:
        return []
    found = []
    for addresses, rights, offset, device, inode in rows:
        if inode != b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            found.append(_Mapping(start, end, (device, inode), int(offset, 16), b"s" in rights))
    return found
