"""Which of a segment's nodes a call's backward passes have freed, and what is still needed."""

from collections.abc import Sequence

from paceline.replay import compat
from paceline.replay.autograd import graph, template
from paceline.replay.autograd.template import Saved, Segment
from paceline.replay.compat import Node

_MOST_REMEMBERED = 16


class Progress:
    """Calls share these, so each walk of the template is made once. None stands for all nodes."""

    def __init__(self, segment: Segment, freed: frozenset[Node] | None = frozenset()) -> None:
        self._segment, self._freed = segment, freed
        self._next: dict[tuple[tuple[int, ...], tuple[bool, ...]], Progress] = {}
        self._needs: dict[int, frozenset[Saved] | None] = {}

    def after(self, seeded: tuple[int, ...], wanted: tuple[bool, ...]) -> "Progress":
        """A pass from these roots to these leaves frees the nodes between them."""
        if self._freed is None:
            return self
        found = self._next.get((seeded, wanted))
        if found is None:
            is_whole = len(seeded) == len(self._segment.roots) and all(wanted)
            freed = None if is_whole else self._freed | self._between(seeded, wanted)
            found = self if freed == self._freed else Progress(self._segment, freed)
            if found is not self and len(self._next) < _MOST_REMEMBERED:
                self._next[seeded, wanted] = found
        return found

    def _between(self, seeded: Sequence[int], wanted: Sequence[bool]) -> set[Node]:
        leaves = dict(zip(self._segment.leaves, wanted, strict=True))
        ran: set[Node] = set()
        for node in reversed(graph.nodes((self._segment.roots[i] for i in seeded), leaves)):
            if any(leaves.get(at, at[0] in ran) for at in graph.successors(node)):
                ran.add(node)
        return ran

    def needs(self, root: int) -> frozenset[Saved] | None:
        """The saved tensors that a later pass from this root could use. None if that is hidden."""
        if self._freed is None:
            return frozenset()
        if root not in self._needs:
            self._needs[root] = self._reachable(root, self._freed)
        return self._needs[root]

    def _reachable(self, root: int, freed: frozenset[Node]) -> frozenset[Saved] | None:
        leaves, seen, todo = set(self._segment.leaves), set(), [self._segment.roots[root]]
        needed: set[Saved] = set()
        while todo:
            at = todo.pop()
            if at in leaves or at[0] in seen:
                continue
            seen.add(at[0])
            packed = compat.packed_by(at[0])
            if at[0] not in freed:
                if packed is None:
                    return None
                needed.update(template.saved_among(packed))
            elif packed:
                continue  # no pass gets through a node whose tensors are gone
            todo += graph.successors(at[0])
        return frozenset(needed)
