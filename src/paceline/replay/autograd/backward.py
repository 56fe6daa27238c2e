"""A segment's backward pass: through the template the first time, and from a tape after that.

There is a tape for each combination of given and wanted gradients. With `create_graph` that tape
gets a template of its own, which is how gradients of gradients are replayed.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paceline.replay import compat, signature
from paceline.replay.autograd import batching, graph, template
from paceline.replay.autograd.batching import Differentiate, Grads
from paceline.replay.autograd.feed import Feed
from paceline.replay.autograd.saved import Call, Order, Visible
from paceline.replay.autograd.template import Saved, Segment, Template
from paceline.replay.backends import loop
from paceline.replay.backends.runner import Kept, Runner
from paceline.replay.garbage import no_collection
from paceline.replay.recorder import Recorder
from paceline.replay.refusal import Refusal, internal
from paceline.replay.tape import Tape, pruned

if TYPE_CHECKING:
    from paceline.replay.autograd.attach import Joint

Ends = dict[compat.Edge, Tensor]  # a segment's leaves and then some roots, in the script's graph
MakeJoint = Callable[[Template, int, int], "Joint"]
_MOST_TAPES = 16


@dataclass(frozen=True)
class _Pass:
    runner: Runner | None  # None if it could not be recorded
    feed: Feed
    layout: list[int | None]  # the output that is each leaf's gradient
    joint: "Joint | None"
    visible: Visible


def run(
    segment: Segment,
    call: Call,
    grads: Grads,
    wanted: tuple[bool, ...],
    ends: Ends,
    make_joint: MakeJoint,
    batched: Differentiate | None = None,
) -> list[Tensor | None]:
    """The gradient of each of the segment's leaves. Only `create_graph` needs `ends`.

    A pass under `vmap` comes back here with plain `grads`, and `batched` to differentiate them.
    """
    if not batched and torch.is_grad_enabled() and batching.is_needed(grads):
        return batching.on_plain_tensors(
            grads,
            segment.gradients,
            lambda plain, inner: run(segment, call, plain, wanted, ends, make_joint, inner),
        )
    given = [grad for grad in grads if grad is not None]
    roots = tuple(ends)[len(segment.leaves) :]
    key = None
    if not batched and compat.interference() is None and all(map(compat.is_ordinary, given)):
        forms = tuple(None if grad is None else signature.form(grad) for grad in grads)
        key = (forms, wanted, roots, compat.settings())
    known: _Pass | None = segment.tapes.get(key)
    if known is None or known.runner is None:
        record = key is not None and known is None and len(segment.tapes) < _MOST_TAPES
        begun = call.sample.start() if call.sample else time.perf_counter()
        options = (wanted, roots, record, make_joint, batched or segment.gradients)
        known, outputs, kept = _derive(segment, call, grads, *options)
        if record:
            segment.tapes[key] = known
            call.news.setup += time.perf_counter() - begun
        if call.sample is not None:
            call.sample.add_backward(None if record else call.sample.stop(begun), all(wanted))
    else:
        outputs, kept = _replay(known, call, given, all(wanted))
    if known.joint is not None:
        used = known.feed.used
        order = Order.whole(kept, known.visible, [*given, *call.tensors(used), *outputs])
        higher = Call((*call.orders, order), None, call.news, used)
        outputs = known.joint.attach([*given, *ends.values()], outputs, higher)
    return [None if index is None else outputs[index] for index in known.layout]


def _replay(known: _Pass, call: Call, given: list[Tensor], whole: bool) -> tuple[list[Any], Kept]:
    assert known.runner is not None
    items, resident, key = known.feed.of(given, call)
    call.check(known.feed.used)
    begun = call.sample.start() if call.sample else 0.0
    try:
        ran = known.runner.run(items, resident, key)
    except Refusal as refusal:  # the capture or an operation failed, and nothing has changed
        call.news.faults.append(refusal.detached())
        try:
            ran = known.runner.run(items, None)
        except loop.Untouched as failed:  # the script may be ready for PyTorch's own error
            raise failed.__cause__ or failed from None
    call.news.note(known.runner, ran)
    call.news.last_pass = known.runner
    if call.sample is not None:
        call.sample.add_backward(call.sample.stop(begun) if ran.is_steady else None, whole)
    return ran.outputs, ran.kept


@no_collection()
def _derive(
    segment: Segment,
    call: Call,
    grads: Grads,
    wanted: tuple[bool, ...],
    roots: Sequence[compat.Edge],
    record: bool,
    make_joint: MakeJoint,
    differentiate: Differentiate,
) -> tuple[_Pass, list[Any], Kept]:
    create_graph = torch.is_grad_enabled()
    given = [grad for grad in grads if grad is not None]
    # Distinct objects, since the next call's gradients need not be one tensor as these may be.
    seeds = (
        template.stand_ins(given) if create_graph else [g.detach() if record else g for g in given]
    )
    recorder = Recorder(ignores_detach=True)
    if record:
        for seed in seeds:
            _add_input(recorder, seed)
    supplied: dict[Saved, Tensor] = {}
    used: list[Saved] = []
    saved: list[Tensor] = []
    slots: list[int | None] = []
    depth = len(call.orders)

    def supply(which: Saved) -> Tensor:
        if which in supplied:
            return supplied[which]
        (tensor,) = call.tensors([which])
        call.orders[which[0]].check(which[1])
        with recorder.paused():
            usual = call.orders[which[0]].as_recorded(which[1], tensor)
            alias = usual.detach()
            if record:
                _add_input(recorder, alias)
        used.append(which)
        # Copies in another layout would double the activations, so each use gets its own.
        if usual is tensor or create_graph:
            supplied[which] = alias
        return alias

    call.check(())
    remaining = iter(seeds)
    spread = [None if grad is None else next(remaining) for grad in grads]
    pack = _Packer(depth, saved, slots, recorder)
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, template.unpack)
    with contextlib.ExitStack() as stack:
        stack.callback(pack.close)
        for manager, applies in ((hooks, create_graph), (recorder, record)):
            if applies:
                stack.enter_context(manager)
        found = differentiate(spread, wanted, supply, create_graph)

    outputs = list({id(grad): grad for grad in found if grad is not None}.values())
    indices = {id(grad): index for index, grad in enumerate(outputs)}
    layout = [None if grad is None else indices[id(grad)] for grad in found]
    tape = _tape(recorder, outputs, slots, call) if record else None
    early = [index for i in segment.packs if (index := layout[i]) is not None]
    runner = None if tape is None else Runner(tape, len(saved), early=early, tunes=True)
    joint = None
    if create_graph:
        leaves = [*(graph.edge(s) if s.requires_grad else None for s in seeds), *segment.leaves]
        distinct = [*range(len(seeds)), *(len(seeds) + i for i in segment.individual)]
        distinct += range(len(leaves), len(leaves) + len(roots))
        leaves += roots
        higher = Template(outputs, leaves, distinct, [len(seeds) + i for i in segment.packs])
        joint = make_joint(higher, len(leaves), len(outputs))
        outputs = [output.detach() for output in outputs]
    else:
        # AccumulateGrad adopts a tensor that nothing else refers to, so an alias must not get out.
        originals = {id(seed): grad for seed, grad in zip(seeds, given, strict=True)}
        outputs = [originals.get(id(output), output) for output in outputs]
    made = _Pass(runner, Feed(used), layout, joint, Visible(tape, len(outputs)))
    return made, outputs, Kept([tensor.detach() for tensor in saved])


def _add_input(recorder: Recorder, tensor: Tensor) -> None:
    try:
        recorder.add_input(tensor)
    except Refusal as refusal:  # such as a lazy conjugate; the pass goes on, unrecorded
        recorder.refuse(refusal)


class _Packer:
    """The template keeps this hook for good, so it lets go of the call when that is over."""

    def __init__(
        self, depth: int, saved: list[Tensor], slots: list[int | None], recorder: Recorder
    ) -> None:
        self._depth, self._saved, self._slots, self._recorder = depth, saved, slots, recorder

    def __call__(self, tensor: Tensor) -> Saved:
        slot = self._recorder.find(tensor)
        if slot is None or slot not in self._slots:
            self._saved.append(tensor)
            self._slots.append(slot)
            return self._depth, len(self._saved) - 1
        return self._depth, self._slots.index(slot)

    def close(self) -> None:
        vars(self).clear()


def _tape(
    recorder: Recorder, outputs: list[Tensor], saved: list[int | None], call: Call
) -> Tape | None:
    try:
        slots = [*map(recorder.find, outputs), *saved]
        tape = pruned(recorder.tape([slot for slot in slots if slot is not None]))
        if None in slots or recorder.expectations or tape.written:
            return None
    except Refusal:
        return None
    except Exception as error:
        call.news.faults.append(internal(error))
        return None
    return tape
