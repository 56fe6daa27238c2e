"""Take back what a tape did before it failed, so that the call can run as written instead."""

from collections.abc import Sequence
from typing import Any

from paceline.replay.tape import Tape


class Undo:
    """The tensors and random streams that a tape changes, as they are before it runs."""

    def __init__(self, tape: Tape, inputs: Sequence[Any]) -> None:
        written = (inputs[position].data for position in tape.written)
        self._tensors = [(tensor, tensor.clone()) for tensor in written]
        self._generators = [(generator, generator.get_state()) for generator in tape.generators]

    def apply(self) -> None:
        for tensor, copy in self._tensors:
            tensor.copy_(copy)
        for generator, state in self._generators:
            generator.set_state(state)
