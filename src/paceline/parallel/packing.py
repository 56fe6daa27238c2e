"""Rewrite a replica's recording to take a few flat pieces in place of thousands of tensors.

The tape then cuts its weights out of the pieces itself. The backward pass of that is a
concatenation, so gradients leave the replica's graph in flat pieces too, at any order.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.parallel.flat import Piece, in_memory_order
from paceline.parallel.job import Job
from paceline.parallel.mailbox import Contents, Mailbox
from paceline.replay import compat
from paceline.replay.recorder import data_of
from paceline.replay.recording import Recording
from paceline.replay.refusal import Refusal
from paceline.replay.tape import Op, Ref, Tape, Value

aten = torch.ops.aten
_MAY_BE_SPARSE = ("embedding", "_embedding_bag", "gather")


def contents(job: Job, recordings: Sequence[Recording]) -> Contents:
    """What any of the replicas uses."""
    used = dict.fromkeys(index for made in recordings for index in _first_uses(made))
    sources, weights = job.blueprint.sources, job.blueprint.weights
    trained = {
        i for i in used if job.copying.differentiable and i < weights and sources[i].requires_grad
    }
    return Contents(
        tuple(index for index in used if index in trained),
        tuple(index for index in used if index < weights and index not in trained),
        tuple(index for index in used if index >= weights),
    )


def _first_uses(made: Recording) -> Iterator[int]:
    tape = made.tape
    sources = {tape.inputs[position]: index for position, index in made.lent.items()}
    ops = [*tape.ops, *(op for check in made.lookaheads for op in check.ops)]
    slots = [*(slot for op in ops for slot in op.reads), *tape.outputs]
    return (sources[slot] for slot in slots if slot in sources)


def require_packable(job: Job, replica: int, made: Recording) -> None:
    tape, blueprint = made.tape, job.blueprint
    for position in tape.written:
        if replica == 0 and position in made.lent:
            raise Refusal("changes a parameter in its forward pass")
        if replica > 0 and position not in made.lent and position >= made.guards.arguments:
            raise Refusal("changes a tensor that all its replicas share")
    if made.feeds_back:
        raise Refusal("updates Python state that all its replicas share")
    if made.drops_stores and job.is_seen:
        raise Refusal("sets attributes on replicas that the script holds")
    if (
        job.copying.differentiable
        and job.modes.grad
        and blueprint.weights
        and any(map(_is_sparse, tape.ops))
    ):
        raise Refusal("has sparse gradients")


def _is_sparse(op: Op) -> bool:
    if not getattr(op.func, "__name__", "").startswith(_MAY_BE_SPARSE):
        return False
    names = (argument.name for argument in compat.schema(op.func).arguments)
    given = dict(zip(names, op.args, strict=False)) | op.kwargs
    return bool(given.get("sparse") or given.get("sparse_grad"))


def packed(
    job: Job, replica: int, made: Recording, mailbox: Mailbox
) -> tuple[Recording, list[int]]:
    """The new recording, and the pieces that it takes. Its old inputs keep their positions."""
    slots = {index: made.tape.inputs[position] for position, index in made.lent.items()}
    used = set(_first_uses(made))
    pieces = [i for i, piece in enumerate(mailbox.pieces) if not used.isdisjoint(piece.sources)]
    writer = _Writer(made.tape, saves=made.outline is not None)
    at_hand = _at_hand(job, replica, made, mailbox, pieces)
    for position in made.lent:
        writer.set_aside(position, is_kept=position in at_hand, is_watched=replica == 0)
    writer.tell_apart(made.lent)
    appended, packs = [], []
    unpacked: dict[int, int] = {}
    positions = {index: position for position, index in made.lent.items()}
    for number in pieces:
        piece, flat = mailbox.pieces[number], mailbox.flats[number][replica]
        wanted = {index: slots[index] for index in piece.sources if index in used}
        writer.add(piece, flat, wanted)
        appended.append(flat.data.requires_grad_(piece.has_grad))
        if piece.has_grad:
            packs.append(len(writer.inputs) - 1)
            unpacked |= {slot: positions[index] for index, slot in wanted.items()}
    made.guards.supply(at_hand, appended)
    bumped = [position for position in made.bumped if position not in made.lent]
    changes = {"bumped": bumped, "unpacked": unpacked, "packs": tuple(packs)}
    return dataclasses.replace(made, tape=writer.tape(), **changes), pieces  # type: ignore[arg-type]


def _at_hand(
    job: Job, replica: int, made: Recording, mailbox: Mailbox, pieces: list[int]
) -> dict[int, Tensor]:
    """The lent inputs that a replay still needs outside the tape: those read ahead, and the first
    replica's weights, whose versions a backward pass checks as PyTorch's would."""
    if replica == 0:
        return {at: job.blueprint.sources[index].detach() for at, index in made.lent.items()}
    ahead = {slot for check in made.lookaheads for op in check.ops for slot in op.reads}
    views: dict[int, Tensor] = {}
    for number in pieces if ahead else ():
        views.update(
            zip(mailbox.pieces[number].sources, mailbox.views(number, replica), strict=True)
        )
    return {at: views[index] for at, index in made.lent.items() if made.tape.inputs[at] in ahead}


class _Writer:
    def __init__(self, tape: Tape, saves: bool) -> None:
        self._old, self._saves = tape, saves
        self.inputs = list(tape.inputs)
        self._values = list(tape.values)
        self._cuts: dict[int, list[Op]] = {}  # by slot, the operations to run before its first use
        # The next call fills the mailbox anew, so what is changed or outlasts the call is a copy.
        self._touched = tape.storages([*tape.outputs, *(s for op in tape.ops for s in op.writes)])

    def set_aside(self, position: int, is_kept: bool, is_watched: bool) -> None:
        """Give that input a slot that no operation reads."""
        value, slot = self._old.tensor(self.inputs[position]), len(self._values)
        counter = value.counter if is_watched else slot
        self._values.append(value._replace(storage=-slot, counter=counter) if is_kept else None)
        self.inputs[position] = slot

    def tell_apart(self, lent: Collection[int]) -> None:
        """The first replica's weights shared memory with the module's own, and no longer do."""
        old = self._old
        moved = old.storages(old.inputs[position] for position in lent)
        for position, slot in enumerate(old.inputs):
            if position not in lent and (value := old.values[slot]) and value.storage in moved:
                self._values[slot] = value._replace(storage=-slot)

    def add(self, piece: Piece, flat: Tensor, wanted: dict[int, int]) -> None:
        """Take a piece as an input, and fill the `wanted` slots, by source, from it."""
        whole = self._new_slot(flat)
        self.inputs.append(whole)
        shared = []
        if self._saves or not self._touched.isdisjoint(self._old.storages(wanted.values())):
            shared.append(Op(aten.clone.default, (Ref(whole),), grad=piece.has_grad))
            shared[0].outs = (whole := self._new_slot(flat),)
        chunks = flat.split(piece.sizes)
        outs: list[int | None] = [None] * len(chunks)
        shared.append(_view(aten.split_with_sizes.default, whole, piece, list(piece.sizes)))
        for entry in piece.entries:
            if (slot := wanted.get(entry.source)) is not None:
                chunk = outs[entry.chunk] = self._new_slot(chunks[entry.chunk], slot)
                self._cuts[slot] = [
                    *shared,
                    *self._shaping(piece, entry.cut(chunks), chunk, slot),
                ]
        shared[-1].outs = tuple(outs)

    def _shaping(self, piece: Piece, sent: Tensor, first: int, last: int) -> list[Op]:
        """From the chunk in one slot to the tensor in another, with its recorded strides.

        Those of the tensor as it is `sent` may differ, but only where its size is 1.
        """
        value = self._old.tensor(last)
        shape, order = in_memory_order(value.shape, value.stride)
        made = torch.empty(shape, device="meta").permute(order or tuple(range(len(shape))))
        steps_of = zip(value.shape, value.stride, sent.stride(), strict=True)
        if made.stride() != value.stride or any(n > 1 and a != b for n, a, b in steps_of):
            raise Refusal("has a parameter or buffer with gaps or overlaps in its memory")
        steps: list[tuple[Any, ...]] = [(aten.view.default, list(shape))]
        steps += [(aten.permute.default, list(order))] if order else []
        steps += [] if piece.has_grad else [(data_of,)]  # for a version counter of its own
        slots = [first, *(self._new_slot(sent, last) for _ in steps[1:]), last]
        ops = [_view(step[0], at, piece, *step[1:]) for step, at in zip(steps, slots, strict=False)]
        for op, slot in zip(ops, slots[1:], strict=True):
            op.outs = (slot,)
        return ops

    def tape(self) -> Tape:
        """Each piece is cut just before it is needed, so its gradient is complete soonest."""
        ops: dict[int, Op] = {}
        for op in (*self._old.ops, None):
            for slot in op.reads if op else self._old.outputs:
                ops.update((id(cut), cut) for cut in self._cuts.pop(slot, ()))
            if op:
                ops[id(op)] = op
        return Tape(tuple(self.inputs), tuple(ops.values()), self._old.outputs, tuple(self._values))

    def _new_slot(self, tensor: Tensor, like: int | None = None) -> int:
        slot = len(self._values)
        storage = -slot if like is None else self._old.tensor(like).storage
        shape, stride = tuple(tensor.shape), tensor.stride()
        self._values.append(Value(shape, stride, tensor.dtype, tensor.device, storage, slot))
        return slot


def _view(function: Any, slot: int, piece: Piece, *args: Any) -> Op:
    return Op(function, (Ref(slot), *args), grad=piece.has_grad, is_view=True)
