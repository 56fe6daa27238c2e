"""The net beneath the guards: now and then, record a call again and compare the two."""

import operator
import time
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, guesses, kinds
from paceline.replay.recording import Recording
from paceline.replay.tape import Ref, Tape
from paceline.replay.variant import Variant

_FIRST, _GROWTH = 8, 4  # in calls
_TIME_SHARE = 0.005
_ANY_NUMBER = object()


def is_due(variant: Variant, is_thrifty: bool) -> bool:
    if variant.hits < _FIRST * _GROWTH**variant.audits:
        return False
    waited = time.perf_counter() - variant.audited_at
    return not is_thrifty or waited * _TIME_SHARE > variant.cost


def is_special(old: Recording, new: Recording) -> bool:
    """Whether a changing float had a value, such as a default, that torch treats in its own way."""
    both = (old.parts, new.parts)
    before, after = (
        sum(len(c.expectations) for p in parts for c in p.lookaheads) for parts in both
    )
    ran, runs = ([step[0] for part in parts for step in _steps(part.tape)] for parts in both)
    return after > before and ran == runs


def difference(old: Recording, new: Recording) -> str | None:
    """How two recordings made under the same guards disagree, if they do."""
    return next(filter(None, map(_difference, old.parts, new.parts)), None)


def _difference(old: Recording, new: Recording) -> str | None:
    outcomes = ([each.met_error, *guesses.outcomes(each.tape)] for each in (old, new))
    if any(map(operator.ne, *outcomes)):
        return None  # its data took this call along another branch
    for before, after in zip_longest(_steps(old.tape), _steps(new.tape)):
        if before is None or after is None or not _agree(before, after):
            if before and after and before[0] is after[0]:
                return f"the code now gives {_name(after)} other arguments"
            return f"the recording has {_name(before)} where the code now runs {_name(after)}"
    if len(old.results.stores) != len(new.results.stores):
        return "the code now stores other things"
    return None


def _name(step: list[Any] | None) -> str:
    return "nothing" if step is None else str(step[0])


def _steps(tape: Tape) -> Iterator[list[Any]]:
    """The tensor operations, with slots numbered in order of appearance."""
    numbers: dict[int, int] = {}

    def renamed(item: Any) -> Any:
        if type(item) is not Ref:
            return item
        if tape.values[item.slot] is None:
            return _ANY_NUMBER
        return ("slot", numbers.setdefault(item.slot, len(numbers)))

    for op in tape.ops:
        if isinstance(op.func, compat.OpOverload):
            outs = [Ref(slot) for slot in op.outs if slot is not None]
            yield [op.func, *map(renamed, (*op.arguments(), *outs))]
    yield ["its results", *(renamed(Ref(s)) for s in tape.outputs if tape.values[s] is not None)]


def _agree(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(map(_same, before, after))


def _same(first: Any, second: Any) -> bool:
    if first is _ANY_NUMBER or second is _ANY_NUMBER or isinstance(first, torch.Generator):
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        alike = first.shape == second.shape and first.dtype == second.dtype
        return alike and bool(((first == second) | (first != first)).all())
    return kinds.same(first, second)
