"""Refuse a call whose parameters' hooks no schedule could run in plain Python's order."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.autograd.schedule import has_hooks
from paceline.replay.autograd.template import Template
from paceline.replay.refusal import Refusal

_has_higher_orders = False  # of the whole script, since one pass mixes the nodes of many calls


def reset() -> None:
    global _has_higher_orders
    _has_higher_orders = False


def note_pass(grads: Any = None) -> None:
    """Call it from a backward pass. One that builds a graph is taken to be differentiated."""
    global _has_higher_orders
    _has_higher_orders |= torch.is_grad_enabled()


def watch(results: Sequence[Tensor]) -> None:
    """Note the passes through a call that ran as written, so that its first replay is warned."""
    with compat.no_function_modes():
        for tensor in results:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(note_pass)


def require_known_order(template: Template, inputs: Sequence[Any]) -> None:
    suspects = template.leaves.values() if _has_higher_orders else template.crowded
    if not suspects or not has_hooks(list(map(inputs.__getitem__, suspects))):
        return
    # Parameters that get ready together run as the heap has them, which only for two is known.
    for positions in template.crowds:
        leaves = _leaves(inputs, positions)
        if len(leaves) > 2 and has_hooks(leaves):
            raise Refusal("gives three or more parameters to one operation, and they have hooks")
    # A gradient's nodes interleave with the call's own. A GPU's thread numbers them by itself.
    if _has_higher_orders and has_hooks(_leaves(inputs, template.leaves.values())):
        raise Refusal("has hooks on parameters or inputs, and the script uses create_graph=True")


def _leaves(inputs: Sequence[Any], positions: Iterable[int]) -> list[Tensor]:
    with compat.no_function_modes():
        return [inputs[position] for position in positions if inputs[position].is_leaf]
