"""Write the ATen operations of a real call on a tape."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, ops, scalars
from paceline.replay.borrowed import Borrowed
from paceline.replay.refusal import Refusal, Where, blame, internal
from paceline.replay.tape import Op, Ref, Tape, Value, flatten

aten = torch.ops.aten
_CONSTANTS = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout)
_MOST_READS = 512
_DETACH = aten.detach.default
_TENSORS = (Tensor, torch.nn.Parameter)
_LITERALS = (*_CONSTANTS, torch.memory_format, torch.Generator)


@dataclass(frozen=True)
class Expectation:
    """The tape is right only for calls in which this number slot holds this value."""

    slot: int
    value: Any
    where: Where | None


def data_of(tensor: Tensor) -> Tensor:
    return tensor.data


class Recorder(compat.DispatchMode):
    """Never alters the call: after a refusal it only stops taking notes."""

    def __init__(self, ignores_detach: bool = False) -> None:
        """`ignores_detach` suits a tape that will never run under autograd."""
        super().__init__()
        self._ignores_detach = ignores_detach
        self.refusal: Refusal | None = None
        self.busy = False  # true while the recorder's own Python runs
        self.offer: scalars.Offer | None = None
        self.inputs: list[int] = []
        self.ops: list[Op] = []
        self.values: list[Value | None] = []
        self.numbers: dict[int, Any] = {}
        self.expectations: list[Expectation] = []
        self.read_at: dict[int, Where | None] = {}  # slots read from tensors
        self.pinned_reads = 0
        self.used_numbers: list[int] = []
        self.reshaped: set[int] = set()
        self.borrowed = Borrowed()
        self._slots: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._storages: dict[int, object] = {}
        self._input_storages: set[int] = set()
        self._node_floats: dict[int, tuple[Op, int]] = {}

    def __enter__(self) -> "Recorder":
        compat.push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        compat.remove_mode(self)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = compat.remove_mode(self)
        try:
            yield
        finally:
            if was_on:
                compat.push_mode(self)

    def refuse(self, refusal: Refusal) -> None:
        if self.refusal is None:
            self.refusal = Refusal(refusal.reason, refusal.where or blame(sys._getframe()))

    def tape(self, outputs: Sequence[int]) -> Tape:
        if self.refusal is not None:
            raise self.refusal.detached()
        if len({v.device for v in self.values if v and v.device.type == "cuda"}) > 1:
            raise Refusal("uses several GPUs")
        return Tape(tuple(self.inputs), tuple(self.ops), tuple(outputs), tuple(self.values))

    def find(self, tensor: Tensor) -> int | None:
        known = self._slots.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def slot_of(self, tensor: Tensor) -> int:
        slot = self.find(tensor)
        if slot is None:
            raise Refusal("uses a tensor that comes from native code, where it cannot be guarded")
        return slot

    def add_input(self, item: Tensor | float) -> int:
        if isinstance(item, Tensor):
            slot = self._add_tensor(item)
            self._input_storages.add(compat.storage_id(item))
        else:
            slot = self._add_number(item)
        self.inputs.append(slot)
        return slot

    def compute(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> int:
        """Note a step of arithmetic on numbers, and return the slot of its result."""
        slot = self._add_number(result)
        self.ops.append(Op(function, tuple(args), outs=(slot,), grad=torch.is_grad_enabled()))
        return slot

    def pin(self, slot: int) -> None:
        self.expectations.append(Expectation(slot, self.numbers[slot], blame(sys._getframe())))

    def is_number(self, slot: int) -> bool:
        return self.values[slot] is None

    def mark_data(self, tensor: Tensor) -> None:
        """`tensor` came from `.data`, which looks like `detach` but has its own version."""
        slot = self.slot_of(tensor)
        value = self.values[slot]
        if value is not None and self.ops and self.ops[-1].outs == (slot,):
            self.ops[-1] = replace(self.ops[-1], func=data_of)
            self.values[slot] = value._replace(counter=slot)

    def make_variable(self, tensor: Tensor, number: int) -> None:
        """`tensor`, just made by `torch.tensor`, holds the float in slot `number`."""
        slot = self.slot_of(tensor)
        index = next(i for i in reversed(range(len(self.ops))) if self.ops[i].outs == (slot,))
        options = {"dtype": tensor.dtype, "device": tensor.device}
        self.ops[index] = Op(aten.scalar_tensor.default, (Ref(number),), options, (slot,))

    def _add_number(self, number: Any) -> int:
        self.values.append(None)
        self.numbers[len(self.values) - 1] = number
        return len(self.values) - 1

    def _add_tensor(self, tensor: Tensor, counter: int | None = None) -> int:
        if not compat.is_ordinary(tensor):
            raise Refusal("uses a tensor that is not a plain dense one on the CPU or a CUDA device")
        slot, storage = len(self.values), compat.storage_id(tensor)
        if storage not in self._storages:
            self._storages[storage] = compat.reserve_storage_id(tensor)
        counter = slot if counter is None else counter
        shape, stride = tuple(tensor.shape), tensor.stride()
        self.values.append(Value(shape, stride, tensor.dtype, tensor.device, storage, counter))
        self._slots[id(tensor)] = (weakref.ref(tensor), slot)
        return slot

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        was_busy, self.busy = self.busy, True
        try:
            with compat.no_function_modes():
                return self._dispatch(func, args, kwargs or {})
        finally:
            self.busy = was_busy

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        run = compat.direct(func)
        if func.namespace == "profiler":
            return run(*args, **kwargs)
        if self._ignores_detach and func is _DETACH and (slot := self.find(args[0])) is not None:
            alias = run(*args)
            self._slots[id(alias)] = (weakref.ref(alias), slot)
            return alias
        tensors = [item for item in flatten((*args, *kwargs.values())) if type(item) in _TENSORS]
        op = None
        if self.refusal is None:
            if compat.is_composite(func, bool(tensors) and tensors[0].is_cuda):
                with self:
                    return compat.decompose(func, args, kwargs)
            try:
                op = self._before(func, args, kwargs, tensors)
            except Exception as error:
                self.refuse(internal(error))
        try:
            has_signs = any(tensor.is_complex() or tensor.is_neg() for tensor in tensors)
            if has_signs or compat.leaves_versions_to_its_kernel(func):
                with compat.as_outside_modes(func):
                    result = run(*args, **kwargs)
            else:
                result = run(*args, **kwargs)
        except BaseException:
            self.refuse(Refusal(f"had an operation fail ({func.name()})"))
            raise
        if op is not None:
            try:
                self._after(op, result, tensors)
            except Exception as error:
                self.refuse(internal(error))
        return result

    def _before(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Op:
        grad = torch.is_grad_enabled()
        if func is aten.lift_fresh.default:  # how `torch.tensor` shows its result
            self.borrowed.note_made(args[0])
            return Op(aten.clone.default, (args[0].clone(),), grad=grad)
        facts = ops.facts(func)
        if (reason := ops.refusal(facts, args, kwargs)) is not None:
            raise Refusal(reason)
        written = ops.written(facts, args, kwargs)
        self._check_inputs_keep_their_shape(facts, args, written)
        offer = self._backward_offer() or self.offer
        used = len(offer.taken) if offer else 0
        op = Op(
            func,
            tuple([self._convert(item, offer) for item in args]),
            {name: self._convert(item, offer) for name, item in kwargs.items()},
            writes=tuple(map(self.slot_of, written)),
            grad=grad,
            is_view=facts.is_view,
            is_random=facts.is_random,
        )
        if grad:
            self.borrowed.note_operands(tensors)
        if facts.reshapes:
            self.reshaped.update(op.writes)
        if offer and len(offer.taken) > used:
            self.used_numbers += offer.taken[used:]
            if grad and any(tensor.requires_grad for tensor in tensors):
                self._note_floats_in_gradient(op, tensors[0])
        return op

    def _check_inputs_keep_their_shape(
        self, facts: ops.Facts, args: Sequence[Any], written: list[Tensor]
    ) -> None:
        if facts.reshapes and self.find(written[0]) in self.inputs:
            raise Refusal(f"reshapes a tensor from outside in place ({facts.name})")
        # An explicit offset counts from the start of a storage that the next call may not share.
        absolute = facts.name.startswith("as_strided") and len(args) > 3 and args[3] is not None
        if absolute and compat.storage_id(args[0]) in self._input_storages:
            raise Refusal("uses as_strided with an offset on a tensor from outside")

    def _convert(self, item: Any, offer: scalars.Offer | None) -> Any:
        if type(item) in _TENSORS:
            return Ref(self.slot_of(item))
        if offer is not None:
            item = offer.match(item)
        if isinstance(item, (list, tuple)):
            return [part if type(part) is int else self._convert(part, None) for part in item]
        if type(item) is not Ref and not isinstance(item, _LITERALS):
            raise Refusal(f"passes an operation a {type(item).__name__}")
        return item

    def _note_floats_in_gradient(self, op: Op, first: Tensor) -> None:
        slots = scalars.in_gradient(op, self.is_number)
        if len(slots) == 1 and scalars.has_tensor_form(op, first, self.is_number):
            # Autograd has just made this operation's node.
            self._node_floats[compat.next_sequence_nr() - 1] = (op, slots[0])
        else:
            for slot in slots:
                self.pin(slot)

    def _backward_offer(self) -> scalars.Offer | None:
        """The changing floats of the autograd node that is running inside the region."""
        node = compat.current_node() if self._node_floats else None
        if node is None or compat.sequence_nr(node) not in self._node_floats:
            return None
        op, slot = self._node_floats[compat.sequence_nr(node)]
        value = self.numbers[slot]
        functions = scalars.backward_floats(op, value)
        if functions is None:
            self.pin(slot)
            return None
        return scalars.Offer({f(value): self.compute(f, [Ref(slot)], f(value)) for f in functions})

    def _after(self, op: Op, result: Any, tensors: list[Tensor]) -> None:
        if ops.facts(op.func).is_read:
            self.pinned_reads += 1
            if self.pinned_reads > _MOST_READS:
                raise Refusal(ops.READS_VALUE)
            slot = self._add_number(result)
            self.pin(slot)
            self.read_at[slot] = self.expectations[-1].where
            op.outs = (slot,)
        else:
            base = self.values[op.reads[0]] if op.is_view else None
            outs = tuple(
                self._add_tensor(item, base.counter if base else None)
                if isinstance(item, Tensor) and self.find(item) not in op.reads
                else None
                for item in flatten((result,))
            )
            op.outs = outs if any(slot is not None for slot in outs) else ()
        self.ops.append(op)
