"""Tensors that a call makes over a NumPy array's memory, as `from_numpy` and indexing do.

A tape has only a copy of each, so nothing may tell that copy from the array.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from paceline.replay import compat, overlap
from paceline.replay.refusal import Refusal, Where, blame
from paceline.replay.tape import Tape

_EXPOSED = "changes, returns or stores a tensor that shares memory with a NumPy array; clone it"
_SAVED = "needs a NumPy array in its backward pass; pass torch.tensor(array)"


class Borrowed:
    def __init__(self) -> None:
        self._made_at: dict[int, Where | None] = {}  # by storage
        self._saved: dict[int, overlap.Span] = {}

    def note_made(self, tensor: Tensor) -> None:
        if not tensor.untyped_storage().resizable():  # torch can resize what it owns
            self._made_at[compat.storage_id(tensor)] = blame(sys._getframe())

    def note_operands(self, tensors: Sequence[Tensor]) -> None:
        """Of an operation in grad mode, whose node may keep any of them."""
        if self._made_at and any(tensor.requires_grad for tensor in tensors):
            for tensor in tensors:
                if (storage := compat.storage_id(tensor)) in self._made_at:
                    self._saved[storage] = overlap.of_storage(tensor, is_written=True)

    def check(self, tape: Tape, arrays: Iterable[Any]) -> None:
        """The script can reach `arrays`, and so change them before a backward pass."""
        if not self._made_at:
            return
        exposed = tape.storages([*tape.outputs, *(slot for op in tape.ops for slot in op.writes)])
        older = list(map(overlap.of_array, arrays))
        for storage, where in self._made_at.items():
            if storage in exposed:
                raise Refusal(_EXPOSED, where)
            if storage in self._saved and not overlap.are_apart([self._saved[storage], *older]):
                raise Refusal(_SAVED, where)
