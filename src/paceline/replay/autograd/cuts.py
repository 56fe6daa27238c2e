"""Where a template is cut into segments. Each way gives their nodes, lowest segment first."""

import collections
import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from paceline.replay import collectives, compat
from paceline.replay.compat import Edge, Node

_MOST_EXTRA_SEGMENTS = 8
_MOST_STAGES = 12
_STAGE_TENSORS = 400  # whose hooks the host runs while the GPU works on the next stage
_LEEWAY = 0.25  # of a stage, by which its end may move to a narrower place


@dataclass(frozen=True)
class Graph:
    below: dict[Node, list[Edge]]  # each node's successors; it comes before them all
    outputs: Collection[Edge]
    leaves: Collection[Edge]
    packs: Collection[Edge]


def by_paths(graph: Graph, distinct: Iterable[Edge]) -> list[list[Node]]:
    """So that the script's graph has the same paths between visible tensors.

    A pass then runs the hooks, and frees the nodes, that plain Python's would. Each segment costs
    a launch, so where telling parameters apart would take many more (one for each layer with
    spectral norm, say) only the `distinct` leaves are told apart.
    """
    above = _kinds_above(graph, _reaches(graph, graph.leaves))
    if (count := len(set(above.values()))) > _MOST_EXTRA_SEGMENTS:
        coarse = _kinds_above(graph, _reaches(graph, distinct))
        if count - len(set(coarse.values())) > _MOST_EXTRA_SEGMENTS:
            above = coarse
    return _grouped(above, dict.fromkeys(above, 0))


def for_buckets(
    graph: Graph, distinct: Collection[Edge], returned: Collection[Edge], bucket_bytes: int
) -> list[list[Node]]:
    """Beneath DDP: in stages, so that a bucket can leave while the rest is computed.

    DDP takes a parameter that a pass reaches to be finished, so here a result must lead to its own
    parameters alone. Only what the call stores on the way to those results may be lumped together.
    """
    exact, coarse = _reaches(graph, graph.leaves), _reaches(graph, distinct)
    inner = {node for edges in graph.below.values() for node, _ in edges}
    ends = {at[0] for at in graph.outputs if at in returned or at[0] not in inner}
    led_to = _kinds_above(graph, {node: exact[node] for node in ends})
    kinds = {n: exact[n] if n in ends else (coarse[n], led_to[n]) for n in exact}
    return _grouped(_kinds_above(graph, kinds), _stages(graph, distinct, bucket_bytes))


def in_order(graph: Graph) -> list[list[Node]]:
    """With collectives: into runs of plain Python's backward pass that are entered at one node.

    A collective begins its run, so it is made in the passes that would make it as written, and
    after the same hooks. That keeps its place among DDP's buckets. A run adds only one term to a
    gradient that an earlier run began, which keeps the order of that sum.
    """
    parents: dict[Node, set[Node]] = {node: set() for node in graph.below}
    for node in graph.below:
        for child in _children(graph, node):
            parents[child].add(node)
    visible = {node for node, _ in graph.outputs}
    runs: list[dict[Node, None]] = []
    begun: set[Edge] = set()  # by earlier runs
    added_to: set[Edge] = set()  # by this one
    for node in _running_order(graph):
        is_inside = node not in visible and parents[node] <= runs[-1].keys()
        regroups = any(at in begun and at in added_to for at in graph.below[node])
        if not is_inside or regroups or collectives.is_exchange(node):
            runs.append({})
            begun |= added_to
            added_to = set()
        runs[-1][node] = None
        added_to.update(graph.below[node])
    return [list(run) for run in reversed(runs)]


def _children(graph: Graph, node: Node) -> list[Node]:
    return [at[0] for at in graph.below[node] if at not in graph.leaves]


def _grouped(above: dict[Node, int], stages: dict[Node, int]) -> list[list[Node]]:
    groups: dict[tuple[int, int], list[Node]] = {}
    for node, kinds in above.items():
        groups.setdefault((kinds, stages[node]), []).append(node)
    # Both only grow on the way down.
    keys = sorted(groups, key=lambda key: (key[0].bit_count(), key[1]), reverse=True)
    return [groups[key] for key in keys]


def _reaches(graph: Graph, inputs: Iterable[Edge]) -> dict[Node, int]:
    """For each output's node, the `inputs` and other outputs that it leads to, as a set of bits."""
    told_apart = enumerate((*inputs, *graph.outputs), 1)
    bits = {at: 1 if at in graph.packs else 1 << bit for bit, at in told_apart}
    reaches = dict.fromkeys(graph.below, 0)
    for node in reversed(graph.below):
        for at in graph.below[node]:
            reaches[node] |= bits.get(at, 0) | (0 if at in graph.leaves else reaches[at[0]])
    return {node: reaches[node] for node, _ in graph.outputs}


def _kinds_above(graph: Graph, kinds: Mapping[Node, object]) -> dict[Node, int]:
    """The kinds of output that lead to each node, as a set of bits."""
    bits: dict[object, int] = {}
    above = dict.fromkeys(graph.below, 0)
    for node, kind in kinds.items():
        above[node] = bits.setdefault(kind, 1 << len(bits))
    for node in graph.below:
        for child in _children(graph, node):
            above[child] |= above[node]
    return above


def _running_order(graph: Graph) -> list[Node]:
    """Autograd's: of the nodes that are ready, the last made."""
    nodes = sorted(graph.below, key=compat.sequence_nr, reverse=True)
    ranks = {node: rank for rank, node in enumerate(nodes)}
    waits = collections.Counter(child for node in nodes for child in _children(graph, node))
    ready = [rank for rank, node in enumerate(nodes) if not waits[node]]
    order = []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for child in _children(graph, order[-1]):
            waits[child] -= 1
            if not waits[child]:
                heapq.heappush(ready, ranks[child])
    return order


def _stages(graph: Graph, distinct: Collection[Edge], bucket_bytes: int) -> dict[Node, int]:
    """Stages of about half a bucket, which end where the fewest gradients pass between them."""
    order = _running_order(graph)
    finishers = {at: i for i, node in enumerate(order) for at in graph.below[node]}
    shares = [0.0] * len(order)
    for at, index in finishers.items():
        if at in graph.leaves and at not in distinct:
            shape, dtype, _ = compat.gradient_like(at)
            size = math.prod(shape) * dtype.itemsize
            shares[index] += max(2 * size / max(bucket_bytes, 1), 1 / _STAGE_TENSORS)
    done = list(itertools.accumulate(shares))
    count = min(math.ceil(done[-1]), _MOST_STAGES) if done else 0
    passing: set[Node] = set()
    widths = []
    for node in order:
        passing.discard(node)
        passing.update(_children(graph, node))
        widths.append(len(passing))
    cuts = set()
    for stage in range(1, count):
        misses = {i: abs(so_far * count / done[-1] - stage) for i, so_far in enumerate(done)}
        allowed = max(_LEEWAY, min(misses.values()))
        near = [i for i, miss in misses.items() if miss <= allowed and 0 < done[i] < done[-1]]
        if near:
            cuts.add(min(near, key=lambda i: (widths[i], misses[i])))
    stages = itertools.accumulate(index - 1 in cuts for index in range(len(order)))
    return dict(zip(order, stages, strict=True))
