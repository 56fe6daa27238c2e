"""Take back what a tape did, so that the call can run as written, or for real, instead."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.tape import Tape

_IN_BULK = (torch.float32, torch.float64, torch.int64)


class Undo:
    """The tensors and random streams that a tape changes, as they are before it runs."""

    def __init__(self, tape: Tape, inputs: Sequence[Any]) -> None:
        groups: dict[Any, list[Tensor]] = collections.defaultdict(list)
        for position in tape.written:
            tensor = inputs[position].data
            groups[tensor.dtype, tensor.device].append(tensor)
        self._tensors = [(group, _clones(group)) for group in groups.values()]
        self._generators = [(generator, generator.get_state()) for generator in tape.generators]

    def apply(self) -> None:
        for tensors, copies in self._tensors:
            compat.foreach_copy(tensors, copies)
        for generator, state in self._generators:
            generator.set_state(state)


def _clones(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].is_cuda and tensors[0].dtype in _IN_BULK:
        return list(compat.foreach_mul(tensors, 1))  # which is exact, and one launch for many
    return [tensor.clone() for tensor in tensors]
