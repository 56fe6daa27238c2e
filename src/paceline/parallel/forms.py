"""Name the shapes, types and flags of a module's tensors with one quick check a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat

_MOST_REMEMBERED = 8


class Look(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclass(frozen=True, eq=False)
class Form:
    """The same object stands for tensors that are alike."""

    description: tuple[Look, ...]
    devices: frozenset[torch.device]
    is_ordinary: bool
    last_trained: int  # the index of the last tensor that needs a gradient, or -1


class Forms:
    def __init__(self) -> None:
        self._known: list[tuple[Callable[..., bool], Form]] = []  # the latest comes first

    def of(self, tensors: Sequence[Tensor]) -> Form:
        for position, (holds, form) in enumerate(self._known):
            if holds(*tensors):
                self._known.insert(0, self._known.pop(position))
                return form
        devices = frozenset(tensor.device for tensor in tensors)
        last = max((i for i, tensor in enumerate(tensors) if tensor.requires_grad), default=-1)
        if not all(map(compat.is_ordinary, tensors)):
            return Form((), devices, False, last)
        described = tuple(
            Look(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors
        )
        # The check also depends on this thread's modes, so several may lead to one form.
        alike = (form for _, form in self._known if form.description == described)
        form = next(alike, None) or Form(described, devices, True, last)
        self._known = [(compat.metadata_check(tensors), form), *self._known][:_MOST_REMEMBERED]
        return form
