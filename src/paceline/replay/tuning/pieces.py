"""A few operations of a tape as a tape of their own, with a name that their repeats share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.tape import Op, Ref, Tape, Value
from paceline.replay.tuning import store


class Piece(NamedTuple):
    tape: Tape  # its slots are numbered in order of appearance
    inputs: tuple[int, ...]  # the slots of the whole tape
    outputs: tuple[int, ...]

    def as_one(self, kernel: Callable[..., Any]) -> Op:
        """The operation that stands for all of it in the whole tape."""
        writes = tuple(self.inputs[position] for position in self.tape.written)
        return Op(kernel, tuple(map(Ref, self.inputs)), {}, self.outputs, writes)


def cut(values: Sequence[Value | None], ops: Sequence[Op], outputs: Sequence[int]) -> Piece:
    """Each input stands for memory of its own."""
    made = {slot for op in ops for slot in op.outs}
    inputs = tuple(dict.fromkeys(slot for op in ops for slot in op.reads if slot not in made))
    order = [*inputs, *(slot for op in ops for slot in op.outs if slot is not None)]
    number = {slot: index for index, slot in enumerate(order)}
    storage = dict(number)
    renumbered = []
    for op in ops:
        outs = tuple(None if slot is None else number[slot] for slot in op.outs)
        writes = tuple(number[slot] for slot in op.writes)
        moved = op.substituted(lambda ref: Ref(number[ref.slot]))
        renumbered.append(replace(moved, outs=outs, writes=writes, grad=False))
        if op.is_view:
            storage.update((slot, storage[op.reads[0]]) for slot in op.outs if slot is not None)
    own = [(v := values[s]) and v._replace(storage=storage[s], counter=0) for s in order]
    ends = tuple(number[slot] for slot in outputs)
    tape = Tape(tuple(range(len(inputs))), tuple(renumbered), ends, tuple(own))
    return Piece(tape, inputs, tuple(outputs))


def name_of(tape: Tape) -> str:
    """Equal for tapes with the same operations, shapes and layouts, in any process."""
    forms = [v and (v.shape, v.stride, v.dtype, v.device.type) for v in tape.values]
    steps = [
        (_function(op), [*map(_argument, op.arguments())], [*op.kwargs], op.outs) for op in tape.ops
    ]
    return store.digest((tape.inputs, steps, tape.outputs, forms))


def _function(op: Op) -> str:
    return str(op.func) if isinstance(op.func, compat.OpOverload) else op.name


def _argument(item: Any) -> Any:
    if isinstance(item, torch.device):
        return item.type
    return type(item).__name__ if callable(item) or isinstance(item, _BY_TYPE) else item


_BY_TYPE = (Tensor, torch.Generator)
