"""Stand for a tensor in the script's autograd graph without holding its memory."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat


@functools.cache
def _element(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((), dtype=dtype, device=device)


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """All share one element, since a loss that is kept for logging keeps its placeholders."""
    return _element(dtype, device).expand(shape).data


class Tap(torch.autograd.Function):
    """Leads to its inputs' gradients, and outlasts changes in place."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(placeholder(t.shape, t.dtype, t.device) for t in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


saving_no_data = torch.autograd.graph.saved_tensors_hooks(
    lambda tensor: (tensor.shape, tensor.dtype, tensor.device), lambda form: placeholder(*form)
)


class Handle:
    """Leads to a node's own result, which a gradient can depend on, as that of `tanh` does.

    A tap kept by the node would be a cycle. Saving the result is autograd's way round that.
    """

    def __init__(self, ctx: Any, result: Tensor) -> None:
        """Call it in the node's forward, under `saving_no_data`."""
        ctx.save_for_backward(result)
        self.node = weakref.ref(ctx)
        self._last: Callable[[], Tensor | None] = lambda: None

    def tensor(self) -> Tensor | None:
        """None once the node has been freed."""
        node = self.node()
        try:
            return None if node is None else node.saved_tensors[0]
        except RuntimeError:
            return self._last()

    def keep_for_this_pass(self) -> None:
        if (tensor := self.tensor()) is not None:
            self._last = weakref.ref(tensor)
            compat.after_backward_pass(lambda: tensor)
