"""Take back what a tape did before it failed, so that the call can run as written instead."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from paceline.replay.tape import Op, Tape

_CHECKS_FLOATS = ("binary_cross_entropy", "_assert_async", "histc")
_risks: weakref.WeakKeyDictionary[Tape, Tape] = weakref.WeakKeyDictionary()


class Undo:
    """The tensors and random streams that a tape changes, as they are before it runs."""

    def __init__(self, tape: Tape, inputs: Sequence[Any]) -> None:
        written = (inputs[position].data for position in tape.written)
        self._tensors = [(tensor, tensor.clone()) for tensor in written]
        self._generators = [(generator, generator.get_state()) for generator in tape.generators]

    def apply(self) -> None:
        for tensor, copy in self._tensors:
            tensor.copy_(copy)
        for generator, state in self._generators:
            generator.set_state(state)


def risky_part(tape: Tape) -> Tape:
    """The tape up to its last operation that may reject its data, such as an index out of range.

    On a GPU that is none of it: such an error ends the process's use of the device.
    """
    if tape not in _risks:
        ops = tape.ops if tape.gpu is None else ()
        end = max((i + 1 for i, op in enumerate(ops) if _may_reject(op, tape)), default=0)
        _risks[tape] = replace(tape, ops=ops[:end])
    return _risks[tape]


def _may_reject(op: Op, tape: Tape) -> bool:
    if op.is_random or getattr(op.func, "__name__", "").startswith(_CHECKS_FLOATS):
        return True
    values = (tape.values[slot] for slot in op.reads)
    return any(value and value.dtype in (torch.int64, torch.int32) for value in values)
