"""Copy a module's tensors into flat pieces. For thousands, that is worth a CUDA graph."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.backends.runner import Runner
from paceline.replay.refusal import Refusal
from paceline.replay.tape import Op, Ref, Tape, Value

_FEWEST_FOR_A_GRAPH = 200
_MOST_CAPTURES = 8  # in a row; a script may move its weights at every step


class Packer:
    def __init__(self, groups: Sequence[list[Tensor]]) -> None:
        """Each group holds targets of one type."""
        targets = list(itertools.chain.from_iterable(groups))
        slots = iter(range(len(targets)))
        ops = [
            Op(compat.foreach_copy, (group, [Ref(next(slots)) for _ in group])) for group in groups
        ]
        values = [
            Value(tuple(t.shape), t.stride(), t.dtype, t.device, slot, slot)
            for slot, t in enumerate(targets)
        ]
        self._tape = Tape(tuple(range(len(targets))), tuple(ops), (), tuple(values))
        is_worth_it = len(targets) >= _FEWEST_FOR_A_GRAPH and self._tape.gpu is not None
        self._runner = Runner(self._tape) if is_worth_it else None
        self._resident = [True] * len(targets)
        self._captures = 0

    def run(self, sources: list[Tensor]) -> None:
        if self._runner is not None and self._captures < _MOST_CAPTURES:
            try:
                is_steady = self._runner.run(sources, self._resident).is_steady
            except Refusal:
                self._runner = None
            else:
                self._captures = 0 if is_steady else self._captures + 1
                return
        with torch.no_grad():
            for op in self._tape.ops:
                op.call(sources)
