"""The tensors that one replayed call keeps for its backward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from paceline.replay import compat
from paceline.replay.autograd.template import Saved
from paceline.replay.backends.runner import Kept
from paceline.replay.refusal import Refusal
from paceline.replay.tape import Tape
from paceline.replay.timing import Sample

# PyTorch's own words begin these, since scripts and people search for them.
FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Pass retain_graph=True to the first backward call."
)
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a tensor of shape {} is at version {}; expected version {} instead."
)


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


class Order:
    """What one order of differentiation saved."""

    def __init__(self, kept: Kept, visible: Visible, tensors: Sequence[Any]) -> None:
        self.kept = kept
        self._by_index = visible.by_index
        self._watched = [tensors[position] for position in visible.positions]
        self._versions = list(map(compat.version, self._watched))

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


@dataclass
class Call:
    orders: tuple[Order, ...]  # empty once a backward pass has freed them
    sample: Sample | None = None  # takes the backward pass's time
    news: News = field(default_factory=News)
    inherited: Sequence[Saved] = ()  # lower orders' tensors that this one may have saved again

    def check(self, used: Iterable[Saved]) -> None:
        if not all(order.is_untouched() for order in self.orders):
            for depth, index in (*used, *self.inherited):
                self.orders[depth].check(index)

    def tensors(self, used: Sequence[Saved]) -> list[Tensor]:
        if used and not self.orders:
            raise RuntimeError(FREED)
        values = [order.kept.values for order in self.orders]
        return [values[depth][index] for depth, index in used]

    def resident(self, used: Sequence[Saved]) -> list[bool] | None:
        """Which of them stay at one address; None unless CUDA graphs made them all."""
        flags = [order.kept.resident for order in self.orders]
        if None in flags:
            return None
        return [flags[depth][index] for depth, index in used]  # type: ignore[index]
