"""The tensors that one replayed call keeps for its backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from paceline.replay import compat
from paceline.replay.autograd.template import Saved
from paceline.replay.backends.copies import Port, copy, like
from paceline.replay.backends.program import Origin
from paceline.replay.backends.runner import Kept, Loan, Ran, Runner
from paceline.replay.refusal import Refusal
from paceline.replay.tape import Tape
from paceline.replay.timing import Sample
from paceline.replay.tuning.layouts import Stride, with_stride

# PyTorch's own words begin these, since scripts and people search for them.
FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Pass retain_graph=True to the first backward call."
)
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a tensor of shape {} is at version {}; expected version {} instead."
)
_COPIED_SHARE = 0.25
_FEW = 32  # saved tensors, which are checked sooner one by one


class Visible:
    """Which of a tape's saved tensors the script can change in place, and through what."""

    def __init__(self, tape: Tape | None, results: int = 0) -> None:
        self.positions: list[int] = []  # among the inputs followed by the results
        self.by_index: dict[int, int] = {}
        if tape is None:
            return
        slots = (*tape.inputs, *tape.outputs[:results])
        counters = {v.counter: i for i, slot in enumerate(slots) if (v := tape.values[slot])}
        for index, slot in enumerate(tape.outputs[results:]):
            if (position := counters.get(tape.tensor(slot).counter)) is not None:
                self.by_index[index] = len(self.positions)
                self.positions.append(position)


class Piece(NamedTuple):
    """One saved tensor, outside any pool."""

    value: Tensor
    is_resident: bool | None
    watched: tuple[Tensor, int] | None  # with the version that it must have
    stride: Stride | None  # the recorded one, if tuning may have changed it


@dataclass(slots=True)
class Order:
    """What one order of differentiation saved, by index."""

    values: list[Tensor] | dict[int, Tensor]
    resident: list[bool] | dict[int, bool] | None
    loan: Loan | None
    _by_index: dict[int, int]
    _watched: list[Tensor]
    _versions: list[int]
    origin: Origin | None = None  # if the values are just as a program gave them
    _strides: Sequence[Stride] | dict[int, Stride] | None = None

    @staticmethod
    def whole(kept: Kept, visible: Visible, tensors: Sequence[Any]) -> "Order":
        watched = [tensors[position] for position in visible.positions]
        versions = list(map(compat.version, watched))
        values, resident, loan, origin, strides = kept
        return Order(values, resident, loan, visible.by_index, watched, versions, origin, strides)

    @staticmethod
    def of(pieces: dict[int, Piece]) -> "Order":
        flags = {i: p.is_resident for i, p in pieces.items() if p.is_resident is not None}
        watched = {index: piece.watched for index, piece in pieces.items() if piece.watched}
        return Order(
            {index: piece.value for index, piece in pieces.items()},
            flags or None,
            None,
            {index: position for position, index in enumerate(watched)},
            [tensor for tensor, _ in watched.values()],
            [version for _, version in watched.values()],
            None,
            {i: piece.stride for i, piece in pieces.items() if piece.stride is not None} or None,
        )

    def pieces(self, indices: set[int]) -> dict[int, Piece] | None:
        """Those tensors, copied out of the pool. None if they are too much of it."""
        copied: Any = {}
        if self.loan is not None:
            lent = {index: self.values[index] for index in indices & self.loan.indices}
            if sum(tensor.nbytes for tensor in lent.values()) > _COPIED_SHARE * self.loan.nbytes:
                return None
            Port(lent).clone_into(copied)

        def piece(index: int) -> Piece:
            at = self._by_index.get(index)
            return Piece(
                copied.get(index, self.values[index]),
                None if self.resident is None else self.resident[index] and index not in copied,
                None if at is None else (self._watched[at], self._versions[at]),
                None if self._strides is None else self._strides[index],
            )

        return {index: piece(index) for index in indices}

    def as_recorded(self, index: int, tensor: Tensor) -> Tensor:
        """One of its values in plain Python's layout, which then is the gradients' too."""
        stride = None if self._strides is None else self._strides[index]
        return (
            tensor if stride is None or len(stride) != tensor.dim() else with_stride(tensor, stride)
        )

    def is_untouched(self) -> bool:
        return list(map(compat.version, self._watched)) == self._versions

    def check(self, index: int) -> None:
        if (position := self._by_index.get(index)) is not None:
            tensor, expected = self._watched[position], self._versions[position]
            if compat.version(tensor) != expected:
                shape = list(tensor.shape)
                raise RuntimeError(_MODIFIED.format(shape, compat.version(tensor), expected))


@dataclass
class News:
    """What backward passes have to tell their variant."""

    faults: list[Refusal] = field(default_factory=list)  # reasons to stop replaying it
    setup: float = 0.0  # seconds
    tuned: set[str] = field(default_factory=set)
    last_pass: Runner | None = None

    def note(self, runner: Runner, ran: Ran) -> None:
        if ran.setup:
            self.setup += ran.setup
            self.tuned.update(runner.changes)


@dataclass
class Call:
    orders: tuple[Order, ...]
    sample: Sample | None = None  # takes the backward pass's time
    news: News = field(default_factory=News)
    inherited: Sequence[Saved] = ()  # lower orders' tensors that this one may have saved again

    def check(self, used: Sequence[Saved]) -> None:
        is_few = len(used) + len(self.inherited) < _FEW  # a call may have a thousand segments
        if is_few or not all(order.is_untouched() for order in self.orders):
            for depth, index in (*used, *self.inherited):
                self.orders[depth].check(index)

    def replacing(self, tensors: dict[int, Tensor]) -> "Call":
        """A first-order call with other contents for some tensors, in the recorded layout."""
        (order,) = self.orders
        values: Any = order.values.copy()
        resident: Any = order.resident and order.resident.copy()
        for index, tensor in tensors.items():
            values[index] = like(values[index])
            copy(values[index], tensor.data)
            if resident:
                resident[index] = False
        return replace(
            self, orders=(replace(order, values=values, resident=resident, origin=None),)
        )

    def tensors(self, used: Sequence[Saved]) -> list[Tensor]:
        values = [order.values for order in self.orders]
        try:
            return [values[depth][index] for depth, index in used]
        except LookupError:
            raise RuntimeError(FREED) from None

    def resident(self, used: Sequence[Saved]) -> list[bool] | None:
        """Which of them stay at one address; None unless CUDA graphs made them all."""
        flags = [order.resident for order in self.orders]
        if None in flags:
            return None
        return [flags[depth][index] for depth, index in used]  # type: ignore[index]
