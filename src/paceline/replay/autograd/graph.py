"""Walks over autograd graphs."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.compat import Edge, Node


def edge(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    return torch.autograd.graph.get_gradient_edge(tensor).node, 0


def successors(node: Node) -> list[Edge]:
    return [following for following in node.next_functions if following[0] is not None]


def nodes(roots: Iterable[Edge], stop: Container[Edge] = ()) -> list[Node]:
    """The nodes at and below `roots`, each before all that it leads to, as far as `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    todo = [(root, False) for root in roots]
    while todo:
        at, finished = todo.pop()
        if finished:
            order.append(at[0])
        elif at[0] not in seen and at not in stop:
            seen.add(at[0])
            todo.append((at, True))
            todo += [(following, False) for following in successors(at[0])]
    return order[::-1]


def is_spent(
    root: Edge, passed: Container[Node], stop: Container[Edge], results: Container[Edge]
) -> bool | None:
    """True if a pass from `root` to any leaf or result meets a freed node, and False if none does.

    Only the `passed` nodes can be freed, and a pass for some leaves spares the ways to the others.
    """
    ends: set[Edge] = set()
    barred: set[Edge] = set()
    below: set[Node] = set()  # where those lead
    is_doubtful = False
    for node in nodes([root], stop):
        is_freed = node in below or (node in passed and compat.is_freed(node))
        is_doubtful |= is_freed is None
        for at in successors(node):
            if at in stop or at in results or type(at[0]) is compat.AccumulateGrad:
                ends.add(at)
            if is_freed:
                barred.add(at)
                below.add(at[0])
    if barred and ends <= barred:
        return True
    return None if barred or is_doubtful else False


def outline(tensors: Sequence[Tensor], position_of: Callable[[Edge], int | None]) -> list[Any]:
    """A value that is equal for two graphs with the same nodes, joined in the same way.

    `position_of` names the edges that lead to inputs. The two forms that an operation with a
    changing float can take count as the same.
    """
    numbers: dict[Node, int] = {}
    todo: list[Node] = []

    def name(at: Edge) -> Any:
        while (position := position_of(at)) is None:
            below = successors(at[0])
            if len(below) != 1 or not at[0].name().startswith("MulBackward"):
                if at[0] not in numbers:
                    numbers[at[0]] = len(numbers)
                    todo.append(at[0])
                return numbers[at[0]], at[1]
            at = below[0]
        return position

    found: list[Any] = [[name(edge(t)) if t.requires_grad else None for t in tensors]]
    while todo:
        node = todo.pop()
        found.append((node.name().rstrip("0123456789"), [name(at) for at in successors(node)]))
    return found
