"""What a call left behind: its return value, and what it stored in objects that outlive it."""

import collections
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import containers, kinds
from paceline.replay.places import Target
from paceline.replay.recorder import Recorder
from paceline.replay.refusal import Refusal, Where
from paceline.replay.tape import Op, flatten
from paceline.replay.trace.state import State


class Scope(NamedTuple):
    built: list[Any]  # the value of each earlier step
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    containers: Sequence[Any]  # those among the arguments
    views: dict[int, list[Any]]  # what each view operation gave, by its id


Step = Callable[[Scope], Any]


@dataclass
class Results:
    """Steps that make those values again from a tape's inputs and outputs."""

    steps: list[Step] = field(default_factory=list)
    returned: int = 0
    stores: list[tuple[Target, int]] = field(default_factory=list)
    tensors: list[int] = field(default_factory=list)  # the steps that give new tensors
    slots: list[int] = field(default_factory=list)  # what the tape has to output
    attributes: list[tuple[int, dict[str, int]]] = field(default_factory=list)  # of new tensors
    stored_numbers: list[int] = field(default_factory=list)
    returned_slots: int = 0  # how many of the first `slots` are not merely stored

    def build(
        self, inputs: Sequence[Any], outputs: Sequence[Any], given: Sequence[Any]
    ) -> list[Any]:
        scope = Scope([], inputs, outputs, given, {})
        for step in self.steps:
            scope.built.append(step(scope))
        return scope.built

    def commit(self, built: list[Any]) -> Any:
        for index, named in self.attributes:
            vars(built[index]).update({name: built[part] for name, part in named.items()})
        for target, index in self.stores:
            target.store(target.holder, target.key, built[index])
        return built[self.returned]


def describe(
    returned: Any, state: State, recorder: Recorder, lent: Container[int]
) -> tuple[Results, list[Tensor]]:
    """The steps for this call's results, and the real tensor behind each of `Results.tensors`.

    A `lent` input is not at hand after a replay, so the tape has to output it.
    """
    writer = _Writer(state, recorder, lent)
    results = writer.results
    results.returned = writer.add(returned, None)
    writer.storing = True
    for token, (target, where) in state.writes.items():
        read = state.reads.get(token)
        if read and kinds.is_tensor(read.value) and read.value is target.place.value():
            continue  # a guard shows that it is there already, as each of SGD's momenta is
        if kinds.is_tensor(target.key) or not isinstance(target.key, str | int):
            writer.require_lasting(target.key, where)
        results.stores.append((target, writer.add(target.place.value(), where)))
    writer.resolve_tensors()
    return results, writer.real


class _Writer:
    def __init__(self, state: State, recorder: Recorder, lent: Container[int]) -> None:
        self.results = Results()
        self.real: list[Tensor] = []
        self.storing = False
        self._state = state
        self._recorder = recorder
        self._known: dict[int, int | None] = {}
        self._alive: list[Any] = []
        self._outputs: dict[int, int] = {}
        self._inputs = {slot: at for at, slot in enumerate(recorder.inputs) if at not in lent}

    def require_lasting(self, key: Any, where: Where | None) -> None:
        if type(key) is tuple:
            for part in key:
                self.require_lasting(part, where)
        elif not (kinds.is_atom(key) or self._state.is_external(key)):
            raise Refusal(f"stores something under a new {type(key).__name__}", where)

    def add(self, item: Any, where: Where | None) -> int:
        slot = self._state.numbers.slots.get(id(item))
        if slot is not None and self.storing:
            self.results.stored_numbers.append(slot)
        if id(item) not in self._known:
            self._alive.append(item)
            self._known[id(item)] = None
            self.results.steps.append(self._step(item, where))
            self._known[id(item)] = len(self.results.steps) - 1
        index = self._known[id(item)]
        if index is None:
            raise Refusal("returns or stores a structure that contains itself", where)
        return index

    def _step(self, item: Any, where: Where | None) -> Step:
        state = self._state
        if kinds.is_tensor(item):
            slot = self._recorder.slot_of(item)
            if slot in self._inputs:
                return self._of_slot(slot)
            graded = state.graded.get(id(item))
            may_ask = item.is_leaf or (graded is not None and graded() is item)
            if item.retains_grad or (may_ask and item.grad is not None):
                raise Refusal("returns or stores a new tensor that has a `.grad`", where)
            named = {name: self.add(part, where) for name, part in vars(item).items()}
            if named:
                self.results.attributes.append((len(self.results.steps), named))
            self.results.tensors.append(len(self.results.steps))
            self.real.append(item)
            return _unresolved
        if id(item) in state.numbers.slots:
            return self._of_slot(state.numbers.slots[id(item)])
        if id(item) in state.arguments and not (state.is_external(item) or item == ()):
            position = state.arguments[id(item)]
            return lambda scope: scope.containers[position]
        if id(item) in state.arguments and type(item) is not tuple:
            raise Refusal("returns or stores an argument that it also finds elsewhere", where)
        if kinds.is_atom(item) or item is kinds.MISSING or state.is_external(item):
            return lambda scope: item
        taken = None if hasattr(type(item), "__del__") else containers.take_apart(item)
        if taken is None or type(item) is object or isinstance(item, torch.nn.Module):
            raise Refusal(f"returns or stores a new {type(item).__name__}", where)
        layout, parts = taken[0], [self.add(part, where) for part in taken[1]]
        for key in () if isinstance(layout.keys, int) else layout.keys:
            self.require_lasting(key, where)
        return lambda scope: containers.assemble(layout, [scope.built[part] for part in parts])

    def _of_slot(self, slot: int) -> Step:
        if slot in self._inputs:
            position = self._inputs[slot]
            return lambda scope: scope.inputs[position]
        if slot not in self._outputs:
            self._outputs[slot] = len(self.results.slots)
            self.results.slots.append(slot)
        index = self._outputs[slot]
        return lambda scope: scope.outputs[index]

    def resolve_tensors(self) -> None:
        """Results that share memory have to again, so their views are taken outside the tape."""
        recorder = self._recorder
        slots = [recorder.slot_of(tensor) for tensor in self.real]
        values = [recorder.values[slot] for slot in (*slots, *recorder.inputs)]
        users = collections.Counter(value.storage for value in values if value)
        makers = {slot: op for op in recorder.ops if op.is_view for slot in op.outs}
        bases: dict[int, int] = {}
        for index, slot, value in zip(self.results.tensors, slots, values, strict=False):
            assert value is not None
            views: list[tuple[Op, int]] = []
            while users[value.storage] > 1 and slot in makers:
                views.append((makers[slot], slot))
                slot = makers[slot].reads[0]
            shared = slot not in self._inputs and bases.setdefault(value.storage, slot) != slot
            chain = {slot, *(view for _, view in views)} if views else set()
            if shared or not recorder.reshaped.isdisjoint(chain):
                raise Refusal("returns tensors that share memory in a way it cannot repeat")
            self.results.steps[index] = _viewed(self._of_slot(slot), views[::-1])
            if index <= self.results.returned:
                self.results.returned_slots = len(self.results.slots)


def _unresolved(scope: Scope) -> Any:
    raise AssertionError("resolve_tensors replaces this step")


def _viewed(base: Step, views: list[tuple[Op, int]]) -> Step:
    def step(scope: Scope) -> Any:
        tensor = base(scope)
        for op, slot in views:
            if id(op) not in scope.views:
                with torch.set_grad_enabled(op.grad):
                    scope.views[id(op)] = flatten((op.call({op.reads[0]: tensor}),))
            tensor = scope.views[id(op)][op.outs.index(slot)]
        return tensor

    return step if views else base
