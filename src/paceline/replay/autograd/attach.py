"""Join a replayed call to the script's autograd graph, with one node for each segment."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, signals
from paceline.replay.autograd import backward, hook_limits
from paceline.replay.autograd.claims import Claim, Stake
from paceline.replay.autograd.handles import Handle, Tap, placeholder, saving_no_data
from paceline.replay.autograd.progress import Progress
from paceline.replay.autograd.saved import FREED, Call
from paceline.replay.autograd.schedule import Renumbering, Schedule, Step, has_hooks
from paceline.replay.autograd.template import Segment, Template
from paceline.replay.compat import Edge, Node
from paceline.replay.finding import survey

_MANY_PARAMETERS = 5


@dataclass
class _Use:
    """One call's use of one segment."""

    segment: Segment
    inputs: list[Tensor]  # for higher orders: leaves as they are, and a tap for each other input
    stake: Stake
    claim: Claim | None  # if there is only one root
    schedule: Schedule
    seen_in: int = -1  # the last pass that looked for hooks
    renumbering: weakref.ref[Renumbering] | None = None  # the running pass keeps it alive


@dataclass(frozen=True)
class _Wiring:
    """Where a segment's inputs and outputs are in a call's list of tensors."""

    segment: Segment
    sources: list[int]
    results: list[int]
    tapped: list[list[int]]
    read: dict[int, int]  # the call's results that it may have saved, to their indices
    start: Progress
    finished: list[int]  # the results of this and earlier segments that get their nodes next


class Joint:
    """Attaches the calls of one template."""

    def __init__(
        self, template: Template, inputs: int, outputs: int, read: dict[int, int] | None = None
    ) -> None:
        self.template = template
        self._inputs, self._outputs = inputs, outputs
        index: dict[Edge, int] = dict(template.leaves)
        index.update({edge: inputs + i for edge, i in template.outputs.items()})
        self._hidden: list[Any] = []  # tensors that only pass gradients between segments
        self._wirings: list[_Wiring] = []
        self._schedule = Schedule(template)
        edges = {i: edge for edge, i in template.outputs.items()}
        for segment in self._schedule.steps:
            if not isinstance(segment, Segment):
                self._wirings[-1].finished.append(index[segment])
                continue
            below = {None, *segment.leaves}
            for root in segment.roots:
                if root not in index:
                    index[root] = inputs + outputs + len(self._hidden)
                    self._hidden.append(compat.gradient_like(root))
            leaves = list(enumerate(segment.leaves))
            loose = [i for i, leaf in leaves if leaf in template.distinct]
            inner = [i for i, leaf in leaves if leaf not in template.leaves]
            self._wirings.append(
                _Wiring(
                    segment,
                    [index[leaf] for leaf in segment.leaves],
                    [index[root] for root in segment.roots],
                    [[i] for i in loose] + ([inner] if inner else []),
                    {i: at for i, at in (read or {}).items() if edges.get(i) in below},
                    Progress(segment),
                    [],
                )
            )

    def attach(self, inputs: Sequence[Any], outputs: Sequence[Any], call: Call) -> list[Any]:
        """`outputs`, with gradients that lead to `inputs`."""
        tensors = [*inputs, *outputs, *itertools.starmap(placeholder, self._hidden)]
        nodes: list[weakref.ref[Any]] = []
        claimed: dict[int, Claim] = {}
        with torch.enable_grad(), saving_no_data:
            for wiring in self._wirings:
                given = [tensors[source] for source in wiring.sources]
                read = {
                    index: (tensors[self._inputs + i], outputs[i].data)
                    for i, index in wiring.read.items()
                }
                claims = [Claim(call, read) for _ in wiring.results]
                refs = list(map(weakref.ref, claims))
                stake = Stake(wiring.start, refs, nodes, call.news, len(call.orders))
                only = claims[0] if len(claims) == 1 else None
                held = _tapped(given, wiring.tapped)
                use = _Use(wiring.segment, held, stake, only, self._schedule)
                made = _replay(use, [tensors[result] for result in wiring.results], *given)
                for result, tensor, claim in zip(wiring.results, made, claims, strict=True):
                    tensors[result], claimed[result] = tensor, claim
                for result in wiring.finished:
                    tensors[result] = _result(claimed[result], tensors[result])
        return tensors[self._inputs : self._inputs + self._outputs]


def _tapped(given: list[Tensor], groups: list[list[int]]) -> list[Tensor]:
    held = given.copy()
    for group in groups:
        if not given[group[0]].is_leaf:
            for position, tap in zip(group, _tap(*[given[i] for i in group]), strict=True):
                held[position] = tap
    return held


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use: _Use, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(use.segment.exchanges)
        ctx.use, ctx.stake = use, use.stake
        use.stake.siblings.append(weakref.ref(ctx))
        results = tuple(output.detach() for output in outputs)
        if use.claim is not None:
            use.claim.handle = Handle(ctx, results[0])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        use: _Use = ctx.use
        hook_limits.note_pass()
        seeded = tuple(i for i, grad in enumerate(grads) if grad is not None)
        if compat.backward_wants_all():
            wanted = (True,) * len(use.inputs)
        else:
            wanted = _wanted(ctx.next_functions, use.segment)
        found: list[Tensor | None] = [None] * len(wanted)
        if seeded and any(wanted):
            ends = _ends(use) if torch.is_grad_enabled() else {}
            options = (use.segment, use.stake.call(), grads, wanted, ends, Joint)
            found = survey.unobserved(signals.held, backward.run, *options)
        if (renumbering := _renumbering(use)) is not None:  # by now the GPU has work to do
            renumbering.place(use.segment, seeded, ctx.next_functions)
        if not compat.graph_is_kept():
            use.stake.free(seeded, wanted)
        return (None, None, *found)


class Result(torch.autograd.Function):
    """Holds the claim of one of a segment's several roots, and so ends it when that root goes."""

    @staticmethod
    def forward(ctx: Any, claim: Claim, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        result = tensor.detach()
        ctx.claim, claim.handle = claim, Handle(ctx, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        _renumbering(ctx.next_functions[0][0].use)
        if torch.is_grad_enabled() and not compat.graph_is_kept():
            ctx.claim.handle.keep_for_this_pass()
        return None, grad


_replay, _result, _tap = map(compat.bare_apply, (Replay, Result, Tap))


def _renumbering(use: _Use) -> Renumbering | None:
    """The call's first node to run in a pass makes one for them all, if any input has hooks."""
    if use.seen_in != (pass_id := compat.backward_pass_id()):
        nodes = list(use.stake.nodes())
        found = None
        if any(has_hooks(node.use.inputs) for node in nodes):
            found = weakref.ref(Renumbering(use.schedule, _by_step(nodes)))
        for node in nodes:
            node.use.seen_in, node.use.renumbering = pass_id, found
    return use.renumbering() if use.renumbering else None


def _by_step(replays: list[Any]) -> dict[Step, Node]:
    nodes: dict[Step, Node] = {}
    for node in replays:
        nodes[node.use.segment] = node
        for root, claim in node.stake.live():
            nodes[node.use.segment.roots[root]] = claim.handle.node()
    return nodes


def _ends(use: _Use) -> backward.Ends:
    """Where a gradient's own graph joins the script's: at the inputs, and at visible results."""
    ends = dict(zip(use.segment.leaves, use.inputs, strict=True))
    for root, claim in use.stake.live():
        at = use.segment.roots[root]
        tensor = claim.handle.tensor() if claim.handle and at in use.segment.outputs else None
        if tensor is not None:
            ends[at] = tensor
    return ends


def _wanted(edges: Sequence[Edge], segment: Segment) -> tuple[bool, ...]:
    """Which inputs the running pass needs.

    A yes is slow for a leaf, so after a few parameters the rest are taken to be wanted. The first
    used are asked first, which tells a pass that stops at a head from one through the trunk.
    """
    wanted, left = [True] * len(edges), _MANY_PARAMETERS
    for position in segment.individual:
        wanted[position] = _is_wanted(edges[position])
    for position in segment.parameters:
        wanted[position] = _is_wanted(edges[position])
        left -= wanted[position]
        if not left:
            break
    return tuple(wanted)


def _is_wanted(edge: Edge) -> bool:
    return edge[0] is not None and compat.will_execute(edge[0])


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *below: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(FREED)


def spend(outputs: list[Any], spent: dict[int, list[int]]) -> None:
    """Make those outputs like a loss after its backward pass: in need of a gradient, in vain."""
    with torch.enable_grad():
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        for index, below in spent.items():
            outputs[index] = _Spent.apply(outputs[index], anchor, *(outputs[i] for i in below))
