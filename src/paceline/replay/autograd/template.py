"""A template: a private autograd graph of a tape, which holds no tensors and serves every call.

Its saved tensors are only numbers. A backward pass through it is handed those of one call, so any
gradient that PyTorch could compute for the real call can be computed for a replayed one.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import collectives, compat
from paceline.replay.autograd import cuts, graph
from paceline.replay.compat import Edge, Node

Saved = tuple[int, int]  # the order of differentiation that saved it, and its index there
_local = threading.local()


def unpack(saved: Saved) -> Tensor:
    return _local.supply(saved)  # type: ignore[no-any-return]


def saved_among(packed: list[Any]) -> list[Saved]:
    """Linking packs a `Saved` in a list. Hooks never see a Python number that became a tensor."""
    return [p[0] if type(p) is list else p for p in packed if not isinstance(p, Tensor)]


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0].data


def stand_ins(items: Sequence[Any]) -> list[Any]:
    """The same memory and `requires_grad`, with no history, hooks or version in common.

    Each gets a node of its own, since the engine leaves out unwanted gradients by node.
    """
    anchor = torch.empty(0, device="cpu", requires_grad=True)

    def stand_in(tensor: Tensor) -> Tensor:
        return _Entry.apply(anchor, [tensor]) if tensor.requires_grad else tensor.data

    with torch.enable_grad():
        return [stand_in(item) if isinstance(item, Tensor) else item for item in items]


@dataclass(eq=False)
class Segment:
    """The part of a template that one node stands for in the script's own graph."""

    roots: list[Edge] = field(default_factory=list)
    outputs: set[Edge] = field(default_factory=set)  # the roots that the script can see
    leaves: list[Edge] = field(default_factory=list)
    below: dict[Node, set[int]] = field(default_factory=dict)  # the edges where a pass must stop
    individual: list[int] = field(default_factory=list)  # the leaves that are not parameters
    parameters: list[int] = field(default_factory=list)  # the other leaves, in order of first use
    packs: list[int] = field(default_factory=list)  # the leaves that hold many parameters each
    exchanges: bool = False  # its root makes a collective, even in a pass that gives it nothing
    tapes: dict[Any, Any] = field(default_factory=dict)

    def gradients(
        self,
        grads: Sequence[Tensor | None],
        wanted: Sequence[bool],
        supply: Callable[[Saved], Tensor],
        create_graph: bool,
    ) -> list[Tensor | None]:
        given = [
            (root, grad) for root, grad in zip(self.roots, grads, strict=True) if grad is not None
        ]
        leaves = [leaf for leaf, want in zip(self.leaves, wanted, strict=True) if want]
        with _stopped_at(self.below):
            previous, _local.supply = getattr(_local, "supply", None), supply
            try:
                roots, seeds = zip(*given, strict=True)
                found = iter(compat.gradients(roots, seeds, leaves, create_graph))
            finally:
                _local.supply = previous
        return [next(found) if want else None for want in wanted]


@contextlib.contextmanager
def _stopped_at(edges: dict[Node, set[int]]) -> Iterator[None]:
    """The engine collects a leaf's gradient first, and would then carry on below it."""

    def without(numbers: set[int], grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(None if number in numbers else grad for number, grad in enumerate(grads))

    handles = [node.register_prehook(functools.partial(without, edges[node])) for node in edges]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


class Buckets(NamedTuple):
    """For a call beneath DDP."""

    nbytes: int
    returned: int  # how many of the first outputs are not merely stored


class Template:
    """`leaves` has an edge for each input that needs a gradient; `distinct` says which of them a
    backward pass must reach only from the outputs that depend on them, whatever that costs.
    `packs` all come from one node, and so are never told apart."""

    def __init__(
        self,
        outputs: Sequence[Any],
        leaves: Sequence[Edge | None],
        distinct: Sequence[int],
        packs: Sequence[int] = (),
        buckets: Buckets | None = None,
    ) -> None:
        self.leaves = {edge: position for position, edge in enumerate(leaves) if edge is not None}
        self.outputs: dict[Edge, int] = {}
        self._owners: list[Any] = []  # up to torch 2.11, a Python node does not keep itself alive
        for index, output in enumerate(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                at = graph.edge(output)
                if at in self.leaves or at in self.outputs:  # give it a node of its own
                    with torch.enable_grad():
                        is_dense = output.layout is torch.strided
                        at = graph.edge(output.view_as(output) if is_dense else output.clone())
                elif collectives.is_exchange(at[0]):
                    with torch.enable_grad():
                        self._owners.append(output.view_as(output).grad_fn)
                self.outputs[at] = index
        self.distinct = frozenset(edge for p in distinct if (edge := leaves[p]) is not None)
        self.packs = frozenset(edge for p in packs if (edge := leaves[p]) is not None)
        below = {node: graph.successors(node) for node in graph.nodes(self.outputs, self.leaves)}
        if any(map(collectives.is_foreign, below)):
            raise RuntimeError("a higher-order gradient leaves the replayed region")
        self.communicates = any(map(collectives.is_exchange, below))
        whole = cuts.Graph(below, self.outputs, self.leaves, self.packs)
        groups = self._cut(whole, buckets)
        self.segments = [Segment() for _ in groups]
        pairs = zip(groups, self.segments, strict=True)
        _connect(self, below, {node: segment for group, segment in pairs for node in group})
        taken = ({self.leaves[at] for at in edges if at in self.leaves} for edges in below.values())
        self.crowds = [inputs for inputs in taken if len(inputs) > 2]  # that one operation takes
        self.crowded = set().union(*self.crowds)

    def _cut(self, whole: cuts.Graph, buckets: Buckets | None) -> list[list[Node]]:
        if self.communicates:
            return cuts.in_order(whole)
        if buckets is None:
            return cuts.by_paths(whole, self.distinct)
        returned = {at for at, index in self.outputs.items() if index < buckets.returned}
        return cuts.for_buckets(whole, self.distinct, returned, buckets.nbytes)


def _connect(template: Template, below: dict[Node, list[Edge]], owner: dict[Node, Segment]) -> None:
    roots = dict.fromkeys(template.outputs)
    leaves: dict[Segment, dict[Edge, int]] = {segment: {} for segment in owner.values()}
    for node in below:
        edges, made = leaves[owner[node]], compat.sequence_nr(node)
        for at in below[node]:
            if at in template.leaves or owner[at[0]] is not owner[node]:
                edges[at] = min(made, edges.get(at, made))
                if at not in template.leaves:
                    roots[at] = None
    for root in roots:
        owner[root[0]].roots.append(root)
    for segment, edges in leaves.items():
        segment.outputs = template.outputs.keys() & segment.roots
        segment.leaves = list(edges)
        segment.exchanges = collectives.is_exchange(segment.roots[0][0])
        segment.individual = [
            i for i, at in enumerate(edges) if at in template.distinct or at not in template.leaves
        ]
        segment.packs = [i for i, at in enumerate(edges) if at in template.packs]
        first_used = list(edges.values())
        others = set(range(len(edges))).difference(segment.individual)
        segment.parameters = sorted(others, key=first_used.__getitem__)
        for node, number in edges:
            if not collectives.is_foreign(node):
                segment.below.setdefault(node, set()).add(number)
