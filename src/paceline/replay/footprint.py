"""How much GPU memory a region's call takes as written, so that idle graphs can make way for it."""

import contextlib
from collections.abc import Iterator

import torch

from paceline.replay.backends import pools
from paceline.replay.signature import Arguments


class Footprint:
    def __init__(self) -> None:
        self._per_element = {False: 0.0, True: 0.0}  # bytes, by grad mode

    def note(self, arguments: Arguments, taken: int) -> None:
        grad = torch.is_grad_enabled()
        self._per_element[grad] = max(self._per_element[grad], taken / _elements(arguments))

    def make_room(self, arguments: Arguments, warming: object | None) -> None:
        expected = self._per_element[torch.is_grad_enabled()] * _elements(arguments)
        pools.make_room(int(expected), warming)

    @contextlib.contextmanager
    def room_for(self, arguments: Arguments, warming: object | None) -> Iterator[None]:
        """`warming` is the owner of a call that is on its way to being replayed."""
        self.make_room(arguments, warming)
        measures = warming is not None and torch.cuda.is_initialized()
        before = torch.cuda.memory_allocated() if measures else 0
        yield
        if measures:
            self.note(arguments, torch.cuda.memory_allocated() - before)


def _elements(arguments: Arguments) -> int:
    return max(1, sum(tensor.numel() for tensor in arguments.tensors))
