"""Rewrite a tape so that its images are channels-last, while the script's stay as they were.

The tape is run as it is rewritten, since only a kernel knows the layout of its result. An operation
that is not known to accept any layout gets the recorded one, and so do the tape's results. What is
kept for a backward pass stays as it lies.
"""

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.backends import copies, loop
from paceline.replay.memory import Memory
from paceline.replay.tape import Op, Ref, Tape, Value
from paceline.replay.tuning import accuracy, pieces

aten = torch.ops.aten
Stride = tuple[int, ...]

_NOISE = 0.05  # a result that far from float64 is a sum that cancels, and says nothing
_IMAGES = {"convolution": 1, "convolution_backward": 2}  # how many first arguments are
# cuDNN's want all their images dense, and in one layout.
_NORMS = frozenset(
    f"{kind}_batch_norm{end}" for kind in ("cudnn", "native") for end in ("", "_backward")
)
_ANY_LAYOUT = frozenset(
    """slice select expand permute transpose t detach alias unsqueeze squeeze split unbind
    split_with_sizes data_of clone _to_copy copy_ cat sum mean amax constant_pad_nd zeros_like
    ones_like fill_ zero_ threshold_backward leaky_relu_backward hardtanh_backward gelu_backward
    avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward upsample_nearest2d
    upsample_nearest2d_backward upsample_bilinear2d upsample_bilinear2d_backward""".split()
)


class Relaid(NamedTuple):
    tape: Tape
    results: list[Any]  # of the run that made it
    errors: list[accuracy.Error]  # for each use of a kernel that sums in another order now


def is_worth_trying(tape: Tape) -> bool:
    """Whether it has convolutions of images, and none that oneDNN may run.

    Its channels-last kernels write out of bounds for some shapes, such as the backward of a strided
    1x1 convolution of four channels. It takes all that a CPU computes, except in float64.
    """
    if tape.reshaped:  # a conversion would go by the shape that it no longer has
        return False
    inputs = [tape.tensor(op.reads[0]) for op in tape.ops if op.name in _IMAGES]
    images = [value for value in inputs if len(value.shape) == 4]
    return bool(images) and all(v.device.type == "cuda" or v.dtype is torch.float64 for v in images)


def channels_last(tape: Tape, results: int, inputs: Sequence[Any], checks: bool) -> Relaid:
    """Runs it on `inputs`, which may be channels-last where the recorded ones were not."""
    return _Writer(tape, results, inputs, prefers=True, checks=checks).relaid()


def as_recorded(tape: Tape, results: int, inputs: Sequence[Any]) -> Relaid:
    """Likewise, but each such input is only put back in its recorded layout before its use."""
    return _Writer(tape, results, inputs, prefers=False, checks=False).relaid()


def with_stride(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    if tensor.stride() == tuple(stride):
        return tensor
    copy = copies.allocate(tensor.shape, stride, tensor.dtype, tensor.device, 0)
    copies.copy(copy, tensor.detach())
    return copy


def misfits(tape: Tape, inputs: Sequence[Any]) -> dict[int, Stride]:
    """The stride that the tape needs, by the position of each input that has another."""
    values = (tape.values[slot] for slot in tape.inputs)
    return {
        position: value.stride
        for position, (value, item) in enumerate(zip(values, inputs, strict=True))
        if value and isinstance(item, Tensor) and item.stride() != value.stride
        if item.shape == value.shape and position not in tape.written
    }


def converting(tape: Tape, inputs: Sequence[Any]) -> Tape:
    """For the loop. Each misfit is converted at its first use: all at once would double them."""
    due = {tape.inputs[position]: stride for position, stride in misfits(tape, inputs).items()}
    if not due:
        return tape

    def conversions(slots: Sequence[int]) -> list[Op]:
        return [Op(with_stride, (Ref(s), list(due.pop(s))), outs=(s,)) for s in slots if s in due]

    ops = [each for op in tape.ops for each in (*conversions(op.reads), op)]
    return replace(tape, ops=(*ops, *conversions(tape.outputs)))


@functools.lru_cache(maxsize=1024)
def _dense(shape: tuple[int, ...], layout: torch.memory_format) -> Stride:
    return torch.empty(shape, device="meta", memory_format=layout).stride()


def _takes_any_layout(op: Op) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(op.func, "tags", ()) and not op.is_random
    return is_pointwise or op.name in _ANY_LAYOUT or op.name in _IMAGES or op.name in _NORMS


def _pinned(tape: Tape, memory: Memory) -> set[int]:
    """The blocks that must lie as recorded, since a copy would not see a write to them."""
    strict = [op for op in tape.ops if not _takes_any_layout(op)]
    viewed = memory.blocks(op.reads[0] for op in strict if op.is_view)
    pinned = viewed & memory.blocks(slot for op in tape.ops for slot in op.writes)
    pinned |= memory.blocks(slot for op in strict for slot in op.writes)
    return pinned | memory.blocks(op.reads[0] for op in strict if op.name.startswith("as_strided"))


class _Writer:
    def __init__(
        self, tape: Tape, results: int, inputs: Sequence[Any], prefers: bool, checks: bool
    ) -> None:
        self._old, self._results, self._prefers, self._checks = tape, results, prefers, checks
        self._memory = Memory(tape)
        self._pinned = _pinned(tape, self._memory)
        self._values, self._env = list(tape.values), tape.environment(inputs)
        self._ops: list[Op] = []
        self._copies: dict[int, dict[Stride, int]] = collections.defaultdict(dict)  # by slot
        self._measured: dict[str, list[accuracy.Error]] = {}
        self._errors: list[accuracy.Error] = []
        for position in misfits(tape, inputs):
            slot = tape.inputs[position]
            self._values[slot] = tape.tensor(slot)._replace(stride=inputs[position].stride())
            if self._memory.block[slot] in self._pinned:
                raise ValueError("a saved tensor's memory is read directly")

    def relaid(self) -> Relaid:
        old = self._old
        outputs = list(old.outputs)
        final = self._final_touches()
        lean = replace(old, outputs=old.outputs[: self._results])
        for index, (op, dead) in enumerate(zip(old.ops, lean.dead_after, strict=True)):
            self._add(op)
            for position in final.pop(index, ()):
                outputs[position] = self._as(
                    outputs[position], old.tensor(outputs[position]).stride
                )
                self._copies.pop(old.outputs[position], None)
            for slot in dead:
                for gone in (slot, *self._copies.pop(slot, {}).values()):
                    self._env[gone] = None
        for position in final.pop(-1, ()):
            outputs[position] = self._as(outputs[position], old.tensor(outputs[position]).stride)
        tape = Tape(old.inputs, tuple(self._ops), tuple(outputs), tuple(self._values))
        return Relaid(tape, [self._env[slot] for slot in outputs[: self._results]], self._errors)

    def _final_touches(self) -> dict[int, list[int]]:
        """The results, by the index of the operation after which each can be put in its layout."""
        old, last = self._old, {}
        for index, op in enumerate(old.ops):
            last.update(dict.fromkeys(self._memory.blocks((*op.outs, *op.writes)), index))
        found = collections.defaultdict(list)
        for position, slot in enumerate(old.outputs[: self._results]):
            if old.values[slot] is not None:
                found[last.get(self._memory.block[slot], -1)].append(position)
        return found

    def _value(self, slot: int) -> Value:
        value = self._values[slot]
        assert value is not None
        return value

    def _is_moved(self, slot: int) -> bool:
        old = self._old.values[slot]
        return old is not None and old.stride != self._value(slot).stride

    def _add(self, op: Op) -> None:
        if not (op.name in _IMAGES and self._prefers) and not any(map(self._is_moved, op.reads)):
            self._emit(op)
        else:
            self._add_moved(op)
        if op.writes:
            written = self._memory.blocks(op.writes)
            for slot in [s for s in self._copies if self._memory.block[s] in written]:
                del self._copies[slot]

    def _add_moved(self, op: Op) -> None:
        tensors = [slot for slot in op.reads if self._old.values[slot] is not None]
        wanted: dict[int, Stride] = {}
        if not (self._prefers and _takes_any_layout(op)):
            wanted = {slot: self._old.tensor(slot).stride for slot in tensors}
        elif op.name in _IMAGES or op.name in _NORMS:
            shapes = {slot: self._value(slot).shape for slot in tensors[: _IMAGES.get(op.name)]}
            wanted = {s: _dense(n, torch.channels_last) for s, n in shapes.items() if len(n) == 4}
        operands = {slot: self._as(slot, stride) for slot, stride in wanted.items()}
        new = op.substituted(lambda ref: Ref(operands.get(ref.slot, ref.slot)))
        is_dense_copy = op.kwargs.get("memory_format") is torch.contiguous_format
        if self._prefers and op.name == "clone" and is_dense_copy:
            is_image = len(self._value(op.reads[0]).shape) == 4
            new = replace(new, kwargs={"memory_format": torch.channels_last}) if is_image else new
        if self._checks and (op.name in _IMAGES or op.name in _NORMS):
            self._measure(op, new)
        temporary = {s: self._new_slot(self._value(s)) for s in self._pinned.intersection(op.outs)}
        self._emit(replace(new, outs=tuple(temporary.get(slot, slot) for slot in op.outs)))  # type: ignore[arg-type]
        for slot, made in temporary.items():
            self._emit(self._conversion(made, self._value(slot).stride, slot))
            self._env[made] = None

    def _as(self, slot: int, stride: Stride) -> int:
        """A slot with the same contents in that layout."""
        if self._value(slot).stride == stride:
            return slot
        if stride not in self._copies[slot]:
            copy = self._copies[slot][stride] = self._new_slot(self._value(slot))
            self._emit(self._conversion(slot, stride, copy))
        return self._copies[slot][stride]

    def _conversion(self, source: int, stride: Stride, target: int) -> Op:
        value = self._value(source)
        if copies.lie_alike(value.shape, value.stride, stride):
            args = (Ref(source), list(value.shape), list(stride))
            return Op(aten.as_strided.default, args, outs=(target,), is_view=True)
        for layout in (torch.contiguous_format, torch.channels_last):
            if len(value.shape) == 4 and stride == _dense(value.shape, layout):
                return Op(aten.clone.default, (Ref(source),), {"memory_format": layout}, (target,))
        return Op(with_stride, (Ref(source), list(stride)), outs=(target,))

    def _new_slot(self, like: Value) -> int:
        slot = len(self._values)
        self._values.append(like._replace(storage=-slot))
        self._env.append(None)
        return slot

    def _emit(self, op: Op) -> None:
        compat.set_grad_enabled(op.grad)
        op.run(self._env)
        self._ops.append(op)
        is_new_base = op.is_view and self._value(op.reads[0]).storage <= -len(self._old.values)
        for slot in op.outs:
            if slot is None or (value := self._values[slot]) is None:
                continue
            if (tensor := self._env[slot]) is None:
                continue
            if tensor.shape != value.shape or tensor.dtype != value.dtype:
                raise ValueError(f"{op.name} gives other results in this layout")
            is_alias = op.is_view and (is_new_base or slot >= len(self._old.values))
            storage = self._value(op.reads[0]).storage if is_alias else value.storage
            self._values[slot] = value._replace(stride=tensor.stride(), storage=storage)

    def _measure(self, op: Op, new: Op) -> None:
        piece = pieces.cut(self._old.values, [op], _telling(op))
        name = pieces.name_of(piece.tape)
        if name not in self._measured:
            now = dict(zip(op.reads, new.reads, strict=True))
            strides = [self._value(now[slot]).stride for slot in piece.inputs]
            usual = [with_stride(self._env[s], self._old.tensor(s).stride) for s in piece.inputs]

            def moved(items: Sequence[Tensor]) -> list[Tensor]:
                return loop.run(piece.tape, list(map(with_stride, items, strides)))

            found = accuracy.errors(piece.tape, usual, moved)
            self._measured[name] = [error for error in found if error.original < _NOISE]
        self._errors += self._measured[name]


def _telling(op: Op) -> list[int]:
    """Its results that are asked for, but for a bias's gradient: before a norm, that is zero."""
    has_mask = op.name in ("convolution_backward", "native_batch_norm_backward")
    mask = op.args[-1] if has_mask else [True] * len(op.outs)
    outs = op.outs[:2] if op.name == "convolution_backward" else op.outs
    return [
        slot for slot, is_asked in zip(outs, mask, strict=False) if is_asked and slot is not None
    ]
