"""Find the groups of operations that one compiled kernel, or a few, could stand for.

A group lies between the convolutions and matrix products, which no compiler fuses across and which
keep their kernels. So a model's repeated blocks come down to a few distinct groups.
"""

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from paceline.replay.memory import Memory
from paceline.replay.tape import Op, Tape
from paceline.replay.tuning import fusible, pieces

_LARGEST = 48  # operations


class Group(NamedTuple):
    name: str  # shared by its repeats
    ops: list[Op]
    piece: pieces.Piece
    views: list[Op]  # those of its operations that the rest of the tape may still need


def grouped(tape: Tape) -> list[Op | Group]:
    """The tape's operations, in an order that gives the same results."""
    return _Finder(tape).parts()


def fused(tape: Tape, parts: list[Op | Group], kernels: Mapping[str, Callable[..., Any]]) -> Tape:
    """With each group that has a kernel as one operation."""
    ops: list[Op] = []
    for part in parts:
        if not isinstance(part, Group):
            ops.append(part)
        elif part.name not in kernels:
            ops += part.ops
        else:
            ops += [part.piece.as_one(kernels[part.name]), *part.views]
    return replace(tape, ops=tuple(ops))


class _Finder:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._memory = tape, Memory(tape)
        self._users: dict[int, set[int]] = collections.defaultdict(set)  # ids, by block
        for op in tape.ops:
            for block in self._memory.blocks(op.reads):
                self._users[block].add(id(op))
        self._lasting = self._memory.blocks(tape.outputs)

    def parts(self) -> list[Op | Group]:
        parts: list[Op | Group] = []
        run: list[Op] = []
        made: set[int] = set()
        for op in self._tape.ops:
            is_inner_view = op.is_view and self._memory.block[op.reads[0]] in made
            if is_inner_view or fusible.is_fusible(self._tape, op):
                run.append(op)
                made.update(self._memory.made_by(op))
                continue
            if not (op.is_view or (op.name == "empty" and not op.reads)):  # those can go first
                parts += self._split(run)
                run, made = [], set()
            parts.append(op)
        return parts + list(self._split(run))

    def _split(self, run: list[Op]) -> Iterator[Op | Group]:
        """Into the parts that share nothing but what they only read."""
        changed = self._memory.cells(slot for op in run for slot in (*op.outs, *op.writes))
        leaders = list(range(len(run)))
        first: dict[Hashable, int] = {}

        def leader(index: int) -> int:
            while leaders[index] != index:
                leaders[index] = leaders[leaders[index]]
                index = leaders[index]
            return index

        for index, op in enumerate(run):
            for cell in self._memory.cells((*op.reads, *op.outs)) & changed:
                leaders[leader(index)] = leader(first.setdefault(cell, index))
        members = collections.defaultdict(list)
        for index, op in enumerate(run):
            members[leader(index)].append(op)
        for ops in members.values():
            for start in range(0, len(ops), _LARGEST):
                few = ops[start : start + _LARGEST]
                yield from [group] if (group := self._group(few)) else few

    def _group(self, ops: list[Op]) -> Group | None:
        kernels = [op for op in ops if not op.is_view]
        if len(kernels) < 2 and not any(op.name in fusible.NORMS for op in kernels):
            return None
        memory, own = self._memory, set(map(id, ops))
        made = [block for op in ops for block in memory.made_by(op)]
        outputs = [b for b in made if b in self._lasting or not self._users[b] <= own]
        piece = pieces.cut(self._tape.values, ops, outputs)
        for position in piece.tape.written:  # a compiler takes its inputs to be separate
            others = (slot for i, slot in enumerate(piece.inputs) if i != position)
            if memory.cells([piece.inputs[position]]) & memory.cells(others):
                return None
        is_aliased = any(memory.block[s] != s for op in kernels for s in op.outs if s is not None)
        if is_aliased or not (outputs or piece.tape.written):
            return None
        if fusible.moves_what_it_overwrites(piece.tape):
            return None
        inner = set(made).difference(outputs)
        views = [op for op in ops if op.is_view and memory.block[op.reads[0]] not in inner]
        return Group(pieces.name_of(piece.tape), ops, piece, views)
