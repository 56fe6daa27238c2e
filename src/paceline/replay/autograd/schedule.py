"""Have a backward pass reach a call's results and parameters in plain Python's order.

Their hooks may share state or a random stream, so the order is part of the result. Of the nodes
that are ready, autograd runs the one with the highest sequence number: the last made, but first of
all a parameter's. A segment makes all its parameters ready at once, so they need numbers too.
"""

import operator
from collections.abc import Sequence

from torch import Tensor

from paceline.replay import compat
from paceline.replay.autograd import graph
from paceline.replay.autograd.template import Segment, Template
from paceline.replay.compat import Edge, Node

Step = Segment | Edge  # a segment's node, or that of one of its several roots
_MOST_REMEMBERED = 16
_ABOVE_ALL = 1 << 62  # no thread makes this many nodes
_ROOM = 1 << 20  # on either side of a template's node: for steps above it, and its operands below
_HOOKS = [operator.attrgetter(name) for name in (compat.TENSOR_HOOKS, compat.ACCUMULATION_HOOKS)]


def has_hooks(tensors: Sequence[Tensor]) -> bool:
    with compat.no_function_modes():
        return any(any(map(hooks, tensors)) for hooks in _HOOKS)


def _number(time: int, offset: int) -> int:
    return _ABOVE_ALL + 2 * _ROOM * time + offset


class Schedule:
    """`steps` is the order to make a call's nodes in. Each comes just before its first use."""

    def __init__(self, template: Template) -> None:
        times: dict[Step, int] = {at: compat.sequence_nr(at[0]) for at in template.outputs}
        steps: list[Step] = []
        time = _ABOVE_ALL
        for segment in reversed(template.segments):
            if template.communicates:  # the segments are in plain Python's order, and keep it
                time = min(time, compat.sequence_nr(segment.roots[0][0]))
                times.update(dict.fromkeys(segment.roots, time))
            time = times[segment] = min(times[root] for root in segment.roots)
            for leaf in segment.leaves:
                if leaf not in template.leaves:
                    times[leaf] = min(time, times.get(leaf, time))
            steps += [*segment.roots, segment] if len(segment.roots) > 1 else [segment]
        self.steps = sorted(reversed(steps), key=times.__getitem__)
        self.numbers = {step: _number(times[step], i) for i, step in enumerate(self.steps)}
        for segment in () if template.communicates else template.segments:
            if len(segment.roots) > 1 or not segment.outputs:  # no hook sees it: it need not wait
                self.numbers[segment] = 2 * _ABOVE_ALL
        self._leaves: dict[tuple[Segment, tuple[int, ...]], dict[int, int]] = {}

    def of_leaves(self, segment: Segment, seeded: tuple[int, ...]) -> dict[int, int]:
        """By position, the number that has each leaf follow the last node that uses it."""
        numbers = self._leaves.get((segment, seeded))
        if numbers is None:
            numbers = {}
            positions = {leaf: position for position, leaf in enumerate(segment.leaves)}
            for node in graph.nodes((segment.roots[i] for i in seeded), positions):
                for operand, at in enumerate(graph.successors(node), 1):
                    if (position := positions.get(at)) is not None:
                        number = _number(compat.sequence_nr(node), -operand)
                        numbers[position] = min(number, numbers.get(position, number))
            if len(self._leaves) < _MOST_REMEMBERED * len(self.steps):
                self._leaves[segment, seeded] = numbers
        return numbers


class Renumbering:
    """One call's numbers in one pass. Later nodes have run by now, so these can be above all."""

    def __init__(self, schedule: Schedule, nodes: dict[Step, Node]) -> None:
        """Make room between the call's nodes. The results' are in a heap, so keep their order."""
        self._schedule = schedule
        self._steps: list[tuple[Node, int]] = []  # with the numbers they had
        self._leaves: dict[Node, int] = {}
        compat.after_backward_pass(self._undo)
        for step in reversed(schedule.steps):
            if (node := nodes.get(step)) is not None:
                self._steps.append((node, compat.sequence_nr(node)))
                compat.set_sequence_nr(node, schedule.numbers[step])

    def place(self, segment: Segment, seeded: tuple[int, ...], edges: Sequence[Edge]) -> None:
        """Number the parameters among the `edges` of a segment that is about to finish."""
        for position, number in self._schedule.of_leaves(segment, seeded).items():
            if type(node := edges[position][0]) is compat.AccumulateGrad:
                self._leaves[node] = min(number, self._leaves.get(node, number))
                compat.set_sequence_nr(node, self._leaves[node])

    def _undo(self) -> None:
        for node, number in self._steps:
            compat.set_sequence_nr(node, number)
        for node in self._leaves:
            compat.set_sequence_nr(node, compat.LEAF_SEQUENCE_NR)
