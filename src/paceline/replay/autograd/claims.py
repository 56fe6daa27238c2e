"""Hold a call's saved tensors for as long as plain Python would, and no longer.

A replayed call saves its tensors together, in one pool. Each result has a *claim* on them, which
lives as long as its node. After a backward pass the claims shrink to what is still of use,
so that an unused head, or a loss kept for logging, does not hold the pool.
"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.autograd.handles import Handle
from paceline.replay.autograd.progress import Progress
from paceline.replay.autograd.saved import Call, News, Order, Piece


@dataclass(eq=False)
class Claim:
    call: Call | None  # or else only some pieces of it, by index
    results: dict[int, tuple[Tensor, Tensor]]  # saved ones, as the script has them and as they were
    pieces: dict[int, Piece] = field(default_factory=dict)
    handle: Handle | None = None

    def reduce_to(self, pieces: dict[int, Piece]) -> None:
        self.call, self.pieces = None, pieces
        self.results = {index: pair for index, pair in self.results.items() if index in pieces}


@dataclass(eq=False)
class Stake:
    """What one segment has in one call."""

    progress: Progress
    claims: list[weakref.ref[Claim]]  # by root
    siblings: list[weakref.ref[Any]]  # the call's nodes, lowest first; each has a `stake`
    news: News
    orders: int
    last_pass: int = -1

    def live(self) -> Iterable[tuple[int, Claim]]:
        return ((root, claim) for root, ref in enumerate(self.claims) if (claim := ref()))

    def nodes(self) -> Iterable[Any]:
        return (node for ref in self.siblings if (node := ref()) is not None)

    def call(self) -> Call:
        """Autograd saves an operand itself, so a backward pass sees a result's `.data` rebound."""
        rebound = {
            index: now
            for _, claim in self.live()
            for index, (now, then) in claim.results.items()
            if not now.is_set_to(then) and now.shape == then.shape
        }
        return self._left().replacing(rebound) if rebound else self._left()

    def _left(self) -> Call:
        """All that is left of it: a pass also visits lower segments' nodes, with no gradients."""
        pieces: dict[int, Piece] = {}
        for stake in itertools.chain([self], (node.stake for node in self.nodes())):
            for _, claim in stake.live():
                if claim.call is not None:
                    return claim.call
                pieces |= claim.pieces
        # Only a first-order call has pieces, so the orders of any other are all empty.
        return Call((Order.of(pieces),) * self.orders, None, self.news)

    def free(self, seeded: tuple[int, ...], wanted: tuple[bool, ...]) -> None:
        """The running pass, which does not retain the graph, is done with this segment."""
        if seeded and any(wanted):
            self.progress = self.progress.after(seeded, wanted)
        self.last_pass = compat.backward_pass_id()
        for root, claim in self.live():
            if self.progress.needs(root) == frozenset():
                claim.reduce_to({})
        others = (node for node in self.nodes() if node.stake.last_pass != self.last_pass)
        if not any(map(compat.will_execute, others)):
            _shrink([node.stake for node in self.nodes()])


def _shrink(stakes: list[Stake]) -> None:
    wants: dict[Claim, list[int]] = {}
    for stake in stakes:
        for root, claim in stake.live():
            if claim.call is not None or claim.pieces:
                needs = stake.progress.needs(root)
                if needs is None or (claim.call is not None and len(claim.call.orders) > 1):
                    return
                wants[claim] = [index for _, index in needs]
    call = next((claim.call for claim in wants if claim.call is not None), None)
    pieces = None
    if call is not None:
        try:
            pieces = call.orders[0].pieces({i for indices in wants.values() for i in indices})
        except torch.OutOfMemoryError:
            return
        if pieces is None:
            return
    for claim, indices in wants.items():
        source = claim.pieces if pieces is None else pieces
        claim.reduce_to({index: source[index] for index in indices})
