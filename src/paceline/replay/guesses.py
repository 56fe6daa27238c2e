"""Split a tape where its Python read a value from the call's data.

A float that was only computed with is simply read again. One that decided a branch, like any
integer or truth value, is *guessed* to be as it was: the tape runs up to there and checks. After a
wrong guess the little that it has changed is taken back, so the call can still go another way.
"""

import collections
import functools
import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, kinds, ops
from paceline.replay.recorder import Expectation
from paceline.replay.refusal import Refusal, Where
from paceline.replay.tape import Op, Ref, Tape, Value

_MOST_UNDONE = 64 << 20  # bytes that every call would have to copy
_INFALLIBLE = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.neg,
    operator.eq,
    abs,
    bool,
    float,
)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


class WrongGuess(Refusal):
    def __init__(self, reason: str = ops.READS_VALUE, where: Where | None = None) -> None:
        super().__init__(reason, where)


def _check(number: Any, expectation: Expectation) -> None:
    if not kinds.same(expectation.value, number):
        raise WrongGuess(where=expectation.where)


def _compute(function: Callable[..., Any], *numbers: Any) -> Any:
    """Run as written, a division by zero is raised at the script's line, or avoided before it."""
    try:
        return function(*numbers)
    except Exception:
        raise WrongGuess from None


def _is_guess(op: Op) -> bool:
    return op.func is _check or getattr(op.func, "func", None) is _compute


def fallible(tape: Tape) -> set[int]:
    """The numbers whose arithmetic may raise an error for other values."""
    steps = (op for op in tape.ops if op.is_arithmetic and _may_fail(op))
    return {slot for op in steps for slot in op.outs if slot is not None}


def _may_fail(op: Op) -> bool:
    if op.func in _DIVISIONS:  # a constant divisor has worked once
        return type(op.args[1]) is Ref
    if op.func is round:
        return len(op.args) < 2 or type(op.args[1]) is not int or op.args[1] < 0
    return op.func not in _INFALLIBLE


def before_any(tape: Tape) -> Tape:
    """The part that is safe to run whatever the data."""
    end = next((i for i, op in enumerate(tape.ops) if op.func is _check), len(tape.ops))
    return replace(tape, ops=tuple(tape.ops[:end]))


def tentative(tape: Tape) -> Tape | None:
    """The part that a wrong guess takes back. None if the tape guesses nothing."""
    end = max((i + 1 for i, op in enumerate(tape.ops) if _is_guess(op)), default=0)
    return replace(tape, ops=tape.ops[:end]) if end else None


def outcomes(tape: Tape) -> list[str]:
    """Two recordings with equal ones took the same branches."""
    return [repr(op.args[1].value) for op in tape.ops if op.func is _check]


def inserted(tape: Tape, guessed: Iterable[Expectation], unknown: Container[int]) -> Tape:
    """With a check for each guess.

    `unknown` has the numbers that depend on the call's data. A failure to compute one of them is
    a wrong guess too.
    """
    expected: dict[int | None, Expectation] = {each.slot: each for each in guessed}
    writer = _Writer(tape)
    for op in tape.ops:
        if op.is_arithmetic and (expected or op.outs[0] in unknown):
            op = replace(op, func=functools.partial(_compute, op.func))
        if op.outs and op.outs[0] in unknown:
            writer.put_off(op, expected.get(op.outs[0]))
        else:
            writer.add(op)
    split = writer.tape()
    part = tentative(split)
    if part is not None and (part.communicates or part.written_bytes > _MOST_UNDONE):
        raise Refusal(ops.READS_VALUE, next((each.where for each in expected.values()), None))
    return split


class _Writer:
    """Each read waits for the GPU, so they are put off for as long as that can do no harm."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._values = list(tape.values)
        self._ops: list[Op] = []
        self._waiting: list[Op] = []
        self._numbers: set[int | None] = set()  # that those will give

    def put_off(self, op: Op, expectation: Expectation | None) -> None:
        self._waiting.append(op)
        self._numbers.update(op.outs)
        if expectation is not None:
            self._waiting.append(Op(_check, (Ref(expectation.slot), expectation)))

    def add(self, op: Op) -> None:
        may_harm = op.writes or op.is_collective or self._tape.may_reject(op)
        if may_harm or not self._numbers.isdisjoint(op.reads):
            self._catch_up()
        self._ops.append(op)

    def tape(self) -> Tape:
        self._catch_up()
        return replace(self._tape, ops=tuple(self._ops), values=tuple(self._values))

    def _catch_up(self) -> None:
        alike = collections.defaultdict(list)
        for op in self._waiting:
            if op.func is compat.READ_SCALAR:
                value = self._tape.tensor(op.reads[0])
                alike[value.shape, value.dtype, value.device].append(op)
        for reads in alike.values():
            self._ops += reads if len(reads) == 1 else self._read_at_once(reads)
        self._ops += [op for op in self._waiting if op.func is not compat.READ_SCALAR]
        self._waiting, self._numbers = [], set()

    def _read_at_once(self, reads: list[Op]) -> list[Op]:
        one, slot = self._tape.tensor(reads[0].reads[0]), len(self._values)
        shape = (len(reads), *one.shape)
        self._values.append(Value(shape, (1,) * len(shape), one.dtype, one.device, -slot, slot))
        return [
            Op(torch.ops.aten.stack.default, ([op.args[0] for op in reads],), outs=(slot,)),
            Op(Tensor.tolist, (Ref(slot),), outs=tuple(op.outs[0] for op in reads)),
        ]
