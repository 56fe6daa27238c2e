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


def is_spent(root: Edge, passed: Container[Node], stop: Container[Edge]) -> bool | None:
    """True if every backward pass from `root` would meet a freed node, and False if none would.

    Only the `passed` nodes can be freed, and a pass for some leaves spares the ways to the others.
    """
    barred: set[Node] = set()  # freed, or below one that is
    is_doubtful = has_open_end = False
    for node in nodes([root], stop):
        following = successors(node)
        is_freed = node in barred or (node in passed and compat.is_freed(node))
        if is_freed:
            barred.update([node, *(at[0] for at in following)])
        else:
            is_doubtful |= is_freed is None
            has_open_end |= not following or any(at in stop for at in following)
    if barred and not has_open_end:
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
