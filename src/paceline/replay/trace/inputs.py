"""Where each input of a tape comes from at the next call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from paceline.replay import compat, kinds
from paceline.replay.places import Place
from paceline.replay.recorder import Recorder
from paceline.replay.refusal import Refusal, Where
from paceline.replay.signature import Arguments, argument_token
from paceline.replay.trace.numbers import Numbers


class Fetched(NamedTuple):
    """An input that is read from a place at each call."""

    position: int
    place: Place
    cls: type
    where: Where | None


@dataclass
class Sources:
    """The positions of a tape's inputs, by origin. The tensor arguments come first."""

    arguments: int
    floats: dict[int, int] = field(default_factory=dict)  # by index among the float arguments
    fetched: list[Fetched] = field(default_factory=list)
    known: dict[int, Tensor] = field(default_factory=dict)  # the same object at every call
    fixed: list[int] = field(default_factory=list)  # known, and always at the same address
    # An input that was reached twice has to be one object again.
    twins: list[Fetched] = field(default_factory=list)
    identical: list[tuple[int, Tensor]] = field(default_factory=list)
    absent: set[tuple[int, str]] = field(default_factory=set)  # attributes that inputs lack


def address_token(tensor: Tensor) -> Hashable:
    return ("address", id(tensor))


class Inputs:
    """`changing` names the floats, tensors and addresses that were seen to change."""

    def __init__(
        self,
        recorder: Recorder,
        numbers: Numbers,
        arguments: Arguments,
        changing: frozenset[Hashable],
    ) -> None:
        self.sources = Sources(len(arguments.tensors))
        self.items: list[Any] = []
        self.edges: list[compat.Edge | None] = []  # where a non-leaf's history began
        self.versions: list[int | None] = []
        self._positions: dict[int, int] = {}
        self._recorder = recorder
        self._numbers = numbers
        self._changing = changing
        for tensor in arguments.tensors:
            self._add(tensor)
        for index, number in enumerate(arguments.floats):
            if argument_token(index) in changing:
                self.sources.floats[index] = self._add(number)
            else:
                numbers.constant(number)

    def position(self, tensor: Tensor) -> int | None:
        return self._positions.get(id(tensor))

    def origin(self, tensor: Tensor) -> str:
        """For a refusal: an input that may be another object at each call."""
        is_argument = self._positions[id(tensor)] < self.sources.arguments
        return "a tensor that it is given" if is_argument else "a tensor that has been replaced"

    def add_known(self, tensor: Tensor) -> None:
        position = self.position(tensor)
        if position is not None:
            self.sources.identical.append((position, tensor))
            return
        position = self._add(tensor)
        self.sources.known[position] = tensor
        if tensor.is_leaf and address_token(tensor) not in self._changing:
            self.sources.fixed.append(position)

    def add_fetched(
        self, place: Place, value: Any, moves: bool, where: Callable[[], Where | None]
    ) -> bool:
        """Make the place's value an input, if it is of the kind that changes."""
        if kinds.is_tensor(value):
            position = self.position(value)
            if position is not None and position not in self.sources.known:
                self.sources.twins.append(Fetched(position, place, type(value), where()))
                return True
            if position is not None or not (moves or place.token() in self._changing):
                return False
        elif not kinds.is_float(value) or place.token() not in self._changing:
            return False
        self.sources.fetched.append(Fetched(self._add(value), place, type(value), where()))
        return True

    def _add(self, item: Any) -> int:
        if kinds.is_tensor(item):
            if self._recorder.find(item) is not None:
                raise Refusal("fills a cache with a tensor")
            self._recorder.add_input(item)
            self._positions[id(item)] = len(self.items)
            self.edges.append(None if item.grad_fn is None else (item.grad_fn, item.output_nr))
            self.versions.append(None if item.is_inference() else compat.version(item))
        else:
            self._numbers.source(item)
            self.edges.append(None)
            self.versions.append(None)
        self.items.append(item)
        return len(self.items) - 1
