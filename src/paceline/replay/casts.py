"""Autocast keeps each weight's cast until its outermost block ends, even if the weight changes.

A replay casts afresh, so it would differ from plain Python in a script that changes weights inside
a block and then uses them again there. Such a script is noticed here and runs as written.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.refusal import Refusal

clear = torch.clear_autocast_cache
_block = 0
_stepped_in = -1
_stale = False


def end_block() -> None:
    """Stands in for `torch.clear_autocast_cache`, which autocast calls as a block ends."""
    global _block
    _block += 1
    clear()


def reset() -> None:
    global _stale, _stepped_in
    _stale, _stepped_in = False, -1


def note_step() -> None:
    """An optimizer changes weights inside the current block."""
    global _stepped_in
    _stepped_in = _block


class Watch:
    """One region's weights, as they were at its first call in the current block."""

    def __init__(self) -> None:
        self._block = -1
        self._versions = 0

    def refusal(self, weights: Sequence[Tensor] | None) -> Refusal | None:
        """`weights` is None if they are unknown."""
        global _stale
        versions = sum(compat.version(w) for w in weights or () if not w.is_inference())
        if self._block == _block and weights is None:
            return Refusal("is called again inside one autocast block")
        _stale |= _stepped_in == _block or (self._block == _block and versions != self._versions)
        self._block, self._versions = _block, versions
        if _stale:
            return Refusal(
                "uses casts that autocast cached before the weights changed; "
                "end the autocast block before the optimizer's step"
            )
        return None
