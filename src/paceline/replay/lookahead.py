"""Before a replay, work out the numbers that the region's Python branched on or baked in.

They may come from changing floats, from small tensors of state such as a buffer, or from a plain
test of an argument such as a mask. Any other number that depends on the call's data is only known
once some work is done, and is left to `guesses`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, guesses, kinds, ops
from paceline.replay.backends import loop
from paceline.replay.recorder import Expectation, Recorder
from paceline.replay.refusal import Refusal
from paceline.replay.tape import Op, Tape, Value, pruned, sliced
from paceline.replay.trace.inputs import Sources

_LARGEST_STATE = 4096  # elements in a tensor that is read ahead
_TESTS = frozenset(
    """eq ne lt le gt ge equal all any isnan isinf logical_not logical_and logical_or bitwise_not
    bitwise_and bitwise_or triu tril _to_copy clone""".split()
)


class Lookahead:
    """Its `fallible` numbers may have any value, so long as they can be worked out."""

    def __init__(
        self, tape: Tape, expectations: list[Expectation], fallible: list[int], arguments: int
    ) -> None:
        self.expectations = expectations
        self._slice = sliced(tape, [*(each.slot for each in expectations), *fallible])
        self.ops = self._slice.ops
        positions = {slot: position for position, slot in enumerate(tape.inputs)}
        self._positions = [positions[slot] for slot in self._slice.inputs]
        written = [self._slice.inputs[position] for position in self._slice.written]
        if len(self._slice.storages(written)) < len(written):  # cloning them would part them
            raise Refusal(ops.READS_VALUE, expectations[0].where if expectations else None)
        inputs = [tape.values[slot] for slot in self._slice.inputs]
        self.reads_tensors = any(inputs)
        # An argument is new at each call, so comparing it with the last would only add a wait.
        is_state = all(position >= arguments for position in self._positions)
        self._remembers = is_state and not written and not any(v and _is_large(v) for v in inputs)
        self._passed: tuple[list[Any], list[Tensor]] | None = None

    def failure(self, inputs: Sequence[Any]) -> Expectation | None:
        items = [inputs[position] for position in self._positions]
        with compat.as_recorded(), compat.below_autograd():
            snapshot = _snapshot(items) if self._remembers else None
            if snapshot and self._passed and _unchanged(snapshot, self._passed):
                return None
            for position in self._slice.written:
                items[position] = items[position].clone()
            found = loop.run(self._slice, items)
        for expectation, number in zip(self.expectations, found, strict=False):
            if not kinds.same(expectation.value, number):
                return expectation
        self._passed = snapshot
        return None


def _snapshot(items: list[Any]) -> tuple[list[Any], list[Tensor]]:
    """Contents, not versions: a write through `.data` changes no version."""
    groups: dict[Any, list[Tensor]] = {}
    for item in items:
        if isinstance(item, Tensor):
            flat = item if item.dim() == 1 else item.reshape(-1)
            groups.setdefault((item.dtype, item.device), []).append(flat)
    numbers = [item for item in items if not isinstance(item, Tensor)]
    return numbers, [torch.cat(group).view(torch.uint8) for group in groups.values()]


def _unchanged(now: tuple[list[Any], list[Tensor]], then: tuple[list[Any], list[Tensor]]) -> bool:
    return all(map(kinds.same, now[0], then[0])) and all(map(torch.equal, now[1], then[1]))


def plan(
    tape: Tape,
    recorder: Recorder,
    sources: Sources,
    stored: list[int],
    may_split: bool,
    *,
    fallible: set[int],
) -> tuple[Tape, list[Lookahead]]:
    """The tape to replay, and the checks before it.

    A call in which a `fallible` number cannot be worked out gets to run as written.
    """
    arguments = sources.arguments
    gradients = [each.position for each in sources.fetched if each.place.args[1:] == ("grad",)]
    origin = _data_reads(tape, arguments, [tape.inputs[position] for position in gradients])
    pinned = {expectation.slot: expectation for expectation in recorder.expectations}
    fed = [slot for op in tape.ops if isinstance(op.func, compat.OpOverload) for slot in op.reads]
    splits = [slot for slot in (*pinned, *stored, *fed) if slot in origin]
    splits += sorted(fallible.intersection(origin))
    if splits and not may_split:
        raise Refusal(ops.READS_VALUE, recorder.read_at.get(origin[splits[0]]))
    guessed = [pinned.pop(slot) for slot in list(pinned) if slot in origin]
    # Apart, so that a float that changes at every call does not cost a wait for the GPU.
    from_tensors = _descendants(tape, set(recorder.read_at))
    known, checks = sorted(fallible.difference(origin, pinned)), []
    for reads_tensors in (False, True):
        expected = [e for slot, e in pinned.items() if (slot in from_tensors) == reads_tensors]
        tried = [slot for slot in known if (slot in from_tensors) == reads_tensors]
        if expected or tried:
            checks.append(Lookahead(tape, expected, tried, arguments))
    tape = pruned(tape, (op for check in checks for op in check.ops), [e.slot for e in guessed])
    return guesses.inserted(tape, guessed, origin) if splits else tape, checks


def _data_reads(tape: Tape, arguments: int, gradients: list[int]) -> dict[int, int]:
    """For each number that cannot be known ahead, the slot of the read that it came from."""
    data = tape.storages(tape.inputs[:arguments])  # these may be tested, as a mask is
    unknown = tape.storages(gradients)  # there are too many to test one by one
    origin: dict[int, int] = {}

    def is_data(slot: int) -> bool:
        value = tape.values[slot]
        return value is not None and (value.storage in data or _is_large(value))

    for op in tape.ops:
        outs = [slot for slot in op.outs if slot is not None]
        made = tape.storages((*outs, *op.writes))
        is_known = not (op.is_random or op.is_collective)
        is_known = is_known and unknown.isdisjoint(tape.storages(op.reads))
        is_known = is_known and not any(slot in origin for slot in op.reads)
        if is_known and any(map(is_data, op.reads)):
            data |= made
            is_known = _only_tests(op, tape)
        if not is_known:
            unknown |= made
            for slot in outs:
                if tape.values[slot] is None:
                    origin[slot] = next((origin[r] for r in op.reads if r in origin), slot)
    return origin


def _is_large(value: Value) -> bool:
    return math.prod(value.shape) > _LARGEST_STATE


def _only_tests(op: Op, tape: Tape) -> bool:
    if op.func in (compat.READ_SCALAR, torch.ops.aten.sum.default):
        return tape.tensor(op.reads[0]).dtype is torch.bool
    return op.is_view or (not op.writes and ops.facts(op.func).name in _TESTS)


def _descendants(tape: Tape, slots: set[int]) -> set[int]:
    for op in tape.ops:
        if not slots.isdisjoint(op.reads):
            slots.update(slot for slot in op.outs if slot is not None)
    return slots
