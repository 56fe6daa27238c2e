"""How much GPU memory a region's call takes as written, so that idle graphs can make way for it."""

import contextlib
from collections.abc import Iterator

import torch

from paceline.replay.backends import eviction, pools
from paceline.replay.signature import Arguments
from paceline.replay.tape import Tape

_TEMPORARIES = 4
_MEASURED_CALLS = 3  # of those that are not on their way to a replay


class Footprint:
    """Calls whose arguments are unknown are taken to be as large as the largest so far."""

    def __init__(self) -> None:
        self._per_element = {False: 0.0, True: 0.0}  # bytes, by grad mode
        self._most = {False: 0, True: 0}
        self._measured = {False: 0, True: 0}
        self._habit = eviction.Habit()

    def note(self, arguments: Arguments | None, taken: int) -> None:
        grad = torch.is_grad_enabled()
        self._most[grad] = max(self._most[grad], taken)
        if arguments is not None:
            self._per_element[grad] = max(self._per_element[grad], taken / _elements(arguments))

    def is_negligible(self) -> bool:
        grad = torch.is_grad_enabled()
        is_known = self._measured[grad] >= _MEASURED_CALLS or not torch.cuda.is_initialized()
        return is_known and self._most[grad] < pools.LARGE

    def _expected(self, arguments: Arguments | None) -> int:
        grad = torch.is_grad_enabled()
        if arguments is None:
            return self._most[grad]
        return int(self._per_element[grad] * _elements(arguments))

    def make_room(self, arguments: Arguments | None, warming: int | None, sets_up: bool) -> None:
        expected = self._expected(arguments)
        is_rare = self._habit.is_rare(expected) or warming is not None
        eviction.make_room(expected, warming, is_rare, sets_up)

    def make_way(self, arguments: Arguments) -> None:
        eviction.make_way(self._expected(arguments))

    def way_seconds(self, arguments: Arguments) -> float:
        """The time to capture again the graphs that would make way for an audit or a rematch."""
        return eviction.way_seconds(self._expected(arguments))

    def room_seconds(self, arguments: Arguments) -> float:
        """The time to capture again the graphs that would make way for a recording."""
        return eviction.room_seconds(self._expected(arguments))

    def has_room_for_backward(self, arguments: Arguments, tape: Tape, gradients: int) -> bool:
        """A replayed call keeps all its activations to the end of its backward pass, beside
        that pass's temporaries and two copies of the gradients."""
        if tape.gpu is None:
            return True
        given = tape.storages(tape.inputs)
        largest = max((v.nbytes for v in tape.values if v and v.storage not in given), default=0)
        needed = self._expected(arguments) + 2 * gradients + _TEMPORARIES * largest
        return pools.has_room(tape.gpu.index, needed, reusing_idle=True)

    @contextlib.contextmanager
    def room_for(
        self, arguments: Arguments | None, warming: int | None = None, sets_up: bool = False
    ) -> Iterator[None]:
        """`warming` identifies a call that may be on its way to being replayed.

        With `sets_up` it is being recorded or timed, or has one of a region's first few shapes.
        """
        self.make_room(arguments, warming, sets_up)
        grad = torch.is_grad_enabled()
        wanted = warming is not None or self._measured[grad] < _MEASURED_CALLS
        measures = wanted and torch.cuda.is_initialized()
        before = torch.cuda.memory_allocated() if measures else 0
        yield
        if measures:
            self._measured[grad] += warming is None
            self.note(arguments, torch.cuda.memory_allocated() - before)


def _elements(arguments: Arguments) -> int:
    return max(1, sum(tensor.numel() for tensor in arguments.tensors))
