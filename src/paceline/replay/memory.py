"""Which memory each slot of a tape lies in, and so which operations must keep their order."""

import collections
import re
from collections.abc import Hashable, Iterable

import torch

from paceline.replay.tape import Op, Tape

_SPLIT = torch.ops.aten.split_with_sizes.default
# Their libraries keep scratch memory or state of their own, which no slot stands for.
_SHARE_A_HANDLE = re.compile("linalg|fft|cholesky|lu_|triangular|geqrf|ormqr|sparse")
_HANDLE = "handle"


class Memory:
    """A *block* is one allocation. It is known by the first slot that lies in it."""

    def __init__(self, tape: Tape) -> None:
        self.block: dict[int, int] = {}  # by slot
        self._tape = tape
        self._piece: dict[int, int] = {}  # for a slot within one piece of a split block
        self._pieces: dict[int, list[int]] = {}  # by block
        given: dict[int, int] = {}
        for slot in tape.inputs:
            if (value := tape.values[slot]) is not None:
                self.block[slot] = given.setdefault(value.storage, slot)
        for op in tape.ops:
            self._note_results(op)

    def _note_results(self, op: Op) -> None:
        values = self._tape.values
        for slot in op.outs:
            if slot is None or (value := values[slot]) is None:
                continue
            same = (r for r in op.reads if (read := values[r]) and read.storage == value.storage)
            base = op.reads[0] if op.is_view else next(same, slot)
            self.block[slot] = slot if base == slot else self.block[base]
            if base in self._piece:
                self._piece[slot] = self._piece[base]
        if op.func is _SPLIT:
            self._note_pieces(op.reads[0], [slot for slot in op.outs if slot is not None])

    def _note_pieces(self, whole: int, pieces: list[int]) -> None:
        """Replicas cut all their buffers from one flat tensor, and write them one by one."""
        if self.block[whole] not in self._pieces and self._tape.tensor(whole).stride == (1,):
            self._pieces[self.block[whole]] = pieces
            self._piece.update(zip(pieces, pieces, strict=True))

    def blocks(self, slots: Iterable[int | None]) -> set[int]:
        return {self.block[slot] for slot in slots if slot in self.block}

    def made_by(self, op: Op) -> list[int]:
        """The blocks that it allocates."""
        return [slot for slot in op.outs if slot is not None and self.block.get(slot) == slot]

    def dependencies(self) -> list[set[int]]:
        """For each operation, the earlier ones that it must follow. Views do no work."""
        writer: dict[Hashable, int] = {}
        readers: dict[Hashable, list[int]] = collections.defaultdict(list)
        found: list[set[int]] = []
        for index, op in enumerate(self._tape.ops):
            found.append(set())
            if op.is_view:
                continue
            read, written = self.cells(op.reads), self.cells((*op.writes, *op.outs))
            if _SHARE_A_HANDLE.search(op.name):
                written.add(_HANDLE)
            found[index].update(writer[cell] for cell in read | written if cell in writer)
            for cell in written:
                found[index].update(readers.pop(cell, ()))
                writer[cell] = index
            for cell in read - written:
                readers[cell].append(index)
        return found

    def cells(self, slots: Iterable[int | None]) -> set[Hashable]:
        """Two slots can overlap only if they have one of these in common."""
        cells: set[Hashable] = set()
        for slot in slots:
            if slot in self._piece:
                cells.add(self._piece[slot])
            elif slot is not None:
                block = self.block.get(slot, slot)  # a number is a cell of its own
                cells.update((block, *self._pieces.get(block, ())))
        return cells

    def last_uses(self) -> dict[int, int]:
        """For each block that holds no output, the last operation that needs it."""
        last = {
            block: index
            for index, op in enumerate(self._tape.ops)
            for block in self.blocks((*op.reads, *op.outs))
        }
        for block in self.blocks(self._tape.outputs):
            last.pop(block, None)
        return last
