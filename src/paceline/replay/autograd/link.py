"""Link a tape: run it once under autograd, to get its template and learn what autograd saves."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.replay import collectives, compat, reducer, scalars
from paceline.replay.autograd import graph, hook_limits, template
from paceline.replay.autograd.template import Buckets, Saved, Template
from paceline.replay.garbage import no_collection
from paceline.replay.recording import Recording
from paceline.replay.refusal import Refusal
from paceline.replay.tape import Op, Ref, Tape, Value
from paceline.replay.undo import Undo


@dataclass(frozen=True)
class Linked:
    tape: Tape  # its outputs are the recorded ones, then the saved tensors
    template: Template
    outputs: list[Any]  # of the run that linked it
    saved: list[Tensor]
    read: dict[int, int]  # the outputs that are saved as another operation's operand, to indices


def link(recording: Recording, inputs: Sequence[Any], given: Sequence[Any]) -> Linked:
    """This run is the call's real work. If it raises, it has changed nothing.

    Collectives cannot be taken back, so a tape that has any is only rehearsed, and always undone.
    """
    tape = recording.tape
    with no_collection(), _undoable(tape, inputs), compat.as_recorded():
        private = template.stand_ins(inputs)
        leaves = [graph.edge(x) if getattr(x, "requires_grad", False) else None for x in private]
        run = compat.with_python_warnings(lambda: _Run(tape, private, recording.unpacked))
        outputs = [run.env[slot] for slot in tape.outputs]
        distinct = sorted({*recording.guards.loose, *recording.hooked})
        size = reducer.bucket_bytes()
        buckets = None if size is None else Buckets(size, recording.results.returned_slots)
        linked = Template(outputs, leaves, distinct, recording.packs, buckets)
        hook_limits.require_known_order(linked, inputs)
        built = recording.results.build(private, outputs, given)
        tensors = [built[index] for index in recording.results.tensors]
        if graph.outline(tensors, (linked.leaves | run.unpacked).get) != recording.outline:
            raise Refusal("builds an autograd graph that its operations alone do not give")
        if any(compat.version(tensor) != version for tensor, version in run.versions):
            raise Refusal("changes a tensor in place after autograd has saved it")
    kept = [slot for slot, _ in run.indices]
    plain = [item.data if isinstance(item, Tensor) else item for item in outputs]
    # Autograd saves an input itself, so a backward pass sees its `.data` rebound.
    real = dict(zip(tape.inputs, inputs, strict=True))
    saved = [real.get(slot, t.data) for slot, t in zip(kept, run.saved, strict=True)]
    read = {tape.outputs.index(slot): i for (slot, is_read), i in run.indices.items() if is_read}
    whole = Tape(tape.inputs, tuple(run.ops), (*tape.outputs, *kept), tuple(run.values))
    return Linked(whole, linked, plain, saved, read)


class _Run:
    def __init__(self, tape: Tape, inputs: list[Any], unpacked: dict[int, int]) -> None:
        self.env = tape.environment(inputs)
        self.unpacked: dict[compat.Edge, int] = {}  # to the positions that they were recorded at
        self.values = list(tape.values)
        self.ops: list[Op] = []
        self.indices: dict[tuple[int, bool], int] = {}  # by slot, and if it is an output read again
        self._outputs = set(tape.outputs)
        self.saved: list[Tensor] = []
        self.versions: list[tuple[Tensor, int]] = []
        self._packed: list[tuple[Tensor, list[Saved]]] = []
        # The hook outlives this run inside the template, so it must not refer to `self`.
        packed = self._packed

        def pack(tensor: Tensor) -> list[Saved]:
            packed.append((tensor, []))
            return packed[-1][1]

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            for recorded, dead in zip(tape.ops, tape.dead_after, strict=True):
                for op in self._lowered(recorded):
                    self._run(op)
                for slot in unpacked.keys() & recorded.outs if unpacked else ():
                    self.unpacked[graph.edge(self.env[slot])] = unpacked[slot]
                for slot in dead:
                    self.env[slot] = None

    def _new_slot(self) -> int:
        self.env.append(None)
        self.values.append(None)
        return len(self.env) - 1

    def _describe(self, slot: int) -> None:
        t = self.env[slot]
        self.values[slot] = Value(tuple(t.shape), t.stride(), t.dtype, t.device, -slot, slot)

    def _lowered(self, op: Op) -> list[Op]:
        items = [self.env[slot] for slot in op.reads]
        tensors = [item for item in items if isinstance(item, Tensor)]
        if len(tensors) == len(items) or not (op.grad and any(t.requires_grad for t in tensors)):
            return [op]

        def is_number(slot: int) -> bool:
            return self.values[slot] is None

        numbers = scalars.in_gradient(op, is_number)
        if len(numbers) == 1 and scalars.has_tensor_form(op, tensors[0], is_number):
            return scalars.with_tensors(op, numbers[0], tensors[0], self._new_slot)
        return [op]  # any float in its gradient was pinned

    def _run(self, op: Op) -> None:
        compat.set_grad_enabled(op.grad)
        op.run(self.env)
        for slot in op.outs:
            if (
                slot is not None
                and self.values[slot] is None
                and isinstance(self.env[slot], Tensor)
            ):
                self._describe(slot)
        for tensor, box in self._packed:
            slot = self._slot_of(tensor, op)
            key = slot, slot in self._outputs and slot in op.reads and slot not in op.writes
            if key not in self.indices:
                self.indices[key] = len(self.saved)
                self.saved.append(tensor)
            self.versions.append((tensor, compat.version(tensor)))
            box.append((0, self.indices[key]))
        self._packed.clear()
        self.ops.append(op)

    def _slot_of(self, tensor: Tensor, op: Op) -> int:
        slots = [slot for slot in (*op.outs, *op.reads) if slot is not None]
        for slot in slots:
            if self.env[slot] is tensor:
                return slot
        for slot in slots:
            other = self.env[slot]
            alike = isinstance(other, Tensor) and other.dtype == tensor.dtype
            if alike and other.device == tensor.device and other.is_set_to(tensor):
                return slot
        if len(op.writes) != 1 or self.env[op.writes[0]].shape != tensor.shape:
            raise Refusal(f"uses {op.func}, which saves a tensor of its own making")
        # Autograd's copy of what an in-place operation overwrites.
        slot = self._new_slot()
        self.env[slot] = tensor
        self._describe(slot)
        self.ops.append(Op(torch.ops.aten.clone.default, (Ref(op.writes[0]),), outs=(slot,)))
        return slot


def _unpack(box: list[Saved]) -> Tensor:
    return template.unpack(box[0])


@contextlib.contextmanager
def _undoable(tape: Tape, inputs: Sequence[Any]) -> Iterator[None]:
    undo = Undo(tape, inputs)
    try:
        with collectives.rehearsal():
            yield
    except Exception:
        undo.apply()
        raise
    if tape.communicates:
        undo.apply()
