"""Check that everything a recorded call read is as it was, and gather the tape's inputs."""

import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, kinds, overlap, places
from paceline.replay.fixed import Fixed
from paceline.replay.reads import Reads
from paceline.replay.refusal import Refusal, Where
from paceline.replay.signature import Arguments, alignment, argument_token, is_data
from paceline.replay.tape import Tape
from paceline.replay.trace.inputs import address_token
from paceline.replay.trace.state import State


@dataclass
class Miss:
    """How the present differs from a recording."""

    changing: set[Hashable] = field(default_factory=set)  # what a new tape could take as inputs
    other: Refusal | None = None

    def note(self, what: str, where: Where | None = None) -> None:
        self.other = self.other or Refusal(f"reads {what}, which keeps changing", where)


def name_of(place: places.Place) -> str:
    while isinstance(place.args[-1], places.Place):
        place = place.args[-1]
    key = place.args[1] if len(place.args) > 1 else None
    if key == "cell_contents":
        return "a variable of an enclosing function"
    return f"`{key}`" if isinstance(key, str) else f"a {type(place.args[0]).__name__}"


def grad_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autograd casts each term of its gradient to. Only a leaf can choose."""
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype


class Guards:
    def __init__(self, state: State, arguments: Arguments, tape: Tape) -> None:
        reads, items = list(state.reads.values()), state.inputs.items
        self._sources = sources = state.inputs.sources
        self._reads = Reads(reads)
        self._objects = list(arguments.objects)  # alive, so that their ids stay theirs
        found = state.external.values() if arguments.containers else ()
        self._outside = {id(item) for item in found if type(item) is not tuple and is_data(item)}
        self._shared = self._also_outside(arguments)
        self._floats = {i: x for i, x in enumerate(arguments.floats) if i not in sources.floats}
        self._template = [sources.known.get(position) for position in range(len(items))]
        self._fetch = places.Batch([fetched.place for fetched in sources.fetched])
        self._fetched_at = [fetched.position for fetched in sources.fetched]
        self._fetched_types = [fetched.cls for fetched in sources.fetched]

        self._known_ids = frozenset(map(id, sources.known.values()))
        in_place = [sources.known[position] for position in sources.fixed]
        self._fixed = Fixed(in_place)
        self._storages = [tensor.untyped_storage() for tensor in in_place]  # keeps them unique

        fixed = set(sources.fixed)
        self.arguments = sources.arguments  # how many of the first inputs are
        self.resident = [position in fixed for position in range(len(items))]
        tensors = [position for position, item in enumerate(items) if isinstance(item, Tensor)]
        self.loose = [position for position in tensors if position not in fixed]
        self._passing = [position for position in self.loose if position not in sources.known]
        self._moving = [position for position in self.loose if position >= sources.arguments]
        moving = [items[position] for position in self._moving]
        self._moving_hold = compat.metadata_check(moving)
        self._alignments = list(map(alignment, moving))
        self._needs_gradient = [tensor.requires_grad for tensor in moving]  # the others are leaves
        self._moving_form = self._forms(moving)
        self._trained = [position for position in self.loose if items[position].requires_grad]
        self._grad_dtypes = [grad_dtype(items[position]) for position in self._trained]

        written = set(tape.written)
        self._writes = bool(written)
        self._loose_written = [position in written for position in self.loose]
        self._fixed_storages = frozenset(map(compat.storage_id, in_place))
        self._written_storages = frozenset(compat.storage_id(items[p]) for p in written & fixed)
        if not self._are_separate(items):
            raise Refusal("changes a tensor that shares memory with another that it is given")

        arrays = state.arrays()
        self._reach = overlap.Reach(items, self.loose, fixed, written, arrays) if written else None

    def supply(self, lent: dict[int, Tensor], appended: Sequence[Tensor]) -> None:
        """Hand these to every replay unchecked: some by position, and more that never move."""
        for position, tensor in lent.items():
            self._template[position] = tensor
        self._template += appended
        self.resident += [True] * len(appended)

    def bind(self, arguments: Arguments) -> list[Any] | Miss:
        """The tape's inputs for this call, if every guard holds."""
        miss = Miss()
        try:
            inputs = self._bind(arguments, miss)
        except Exception:  # a place is gone: a list got shorter, or a variable was deleted
            miss.note("a container")
            return miss
        return miss if miss.other or miss.changing else inputs

    def _also_outside(self, arguments: Arguments) -> dict[int, int]:
        """The containers among the arguments that the call also reaches in another way."""
        identities = enumerate(map(id, arguments.containers))
        return {index: identity for index, identity in identities if identity in self._outside}

    def _bind(self, arguments: Arguments, miss: Miss) -> list[Any]:
        if self._outside and self._also_outside(arguments) != self._shared:
            miss.note("which containers are one and the same")
        for index, number in self._floats.items():
            if not kinds.same(number, arguments.floats[index]):
                miss.changing.add(argument_token(index))
        for read, value in self._reads.differences():
            tokens = places.inputs_for(read.place, read.value, value)
            if tokens:
                miss.changing |= tokens
            else:
                miss.note(name_of(read.place), read.where)
        if miss.other or miss.changing:
            return []
        if (moved := self._fixed.moved()) is None:
            miss.note("a tensor's shape, type, `requires_grad` or `grad_dtype`")
        else:
            miss.changing.update(map(address_token, moved))
        inputs = self._gather(arguments, miss)
        if not miss.other:
            self._check_loose(inputs, miss)
        return inputs

    def _gather(self, arguments: Arguments, miss: Miss) -> list[Any]:
        sources = self._sources
        inputs: list[Any] = self._template.copy()
        inputs[: sources.arguments] = arguments.tensors
        for index, position in sources.floats.items():
            inputs[position] = arguments.floats[index]
        values = self._fetch.values()
        for position, value in zip(self._fetched_at, values, strict=True):
            inputs[position] = value
        other_types = map(operator.is_not, map(type, values), self._fetched_types)
        for fetched in itertools.compress(sources.fetched, other_types):
            miss.note(name_of(fetched.place), fetched.where)
        return inputs

    def _check_loose(self, inputs: list[Any], miss: Miss) -> None:
        sources = self._sources
        moving = [inputs[position] for position in self._moving]
        if not self._moving_hold(*moving) or self._forms(moving) != self._moving_form:
            miss.note("a stored tensor's shape or type")
        elif [grad_dtype(inputs[position]) for position in self._trained] != self._grad_dtypes:
            miss.note("a tensor's `grad_dtype`")
        passing = set(map(id, map(inputs.__getitem__, self._passing)))
        if (
            len(passing) < len(self._passing)
            or not passing.isdisjoint(self._known_ids)
            or any(twin.place.value() is not inputs[twin.position] for twin in sources.twins)
            or any(inputs[position] is not tensor for position, tensor in sources.identical)
            or not self._are_separate(inputs)
            or (self._reach is not None and not self._reach.is_apart(inputs))
        ):
            miss.note("which tensors are one and the same")
        for position, name in sources.absent:
            if name in vars(inputs[position]):
                miss.note(f"a tensor's `{name}`")

    def _are_separate(self, inputs: Sequence[Any]) -> bool:
        """A graph works on copies of loose inputs, which must not hide a write to shared memory."""
        if not self._writes:
            return True
        storages = list(map(compat.storage_id, map(inputs.__getitem__, self.loose)))
        if not self._written_storages.isdisjoint(storages):
            return False
        written = list(itertools.compress(storages, self._loose_written))
        if not written:
            return True
        others = itertools.compress(storages, map(operator.not_, self._loose_written))
        distinct = set(written)
        return len(distinct) == len(written) and distinct.isdisjoint(
            itertools.chain(others, self._fixed_storages)
        )

    def _forms(self, moving: list[Tensor]) -> list[Any]:
        skews = map(operator.mod, map(Tensor.data_ptr, moving), self._alignments)
        differentiable = itertools.compress(moving, self._needs_gradient)
        return [*skews, *map(operator.attrgetter("is_leaf"), differentiable)]
