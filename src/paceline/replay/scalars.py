"""Python floats that change between calls, as arguments of operations.

Torch hands a dispatch mode a copy of each float, so the tracer announces which floats the running
call was given (an `Offer`) and they are recognised by value. Whenever that is ambiguous, the float
is *pinned*: the tape then holds only for calls that bring the same value.
"""

import ctypes
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.replay.tape import Op, Ref

aten: Any = torch.ops.aten

# Torch functions that hand a float to their operation untouched, whatever its value.
_PASS_THROUGH = frozenset(
    """add sub rsub mul div multiply divide true_divide truediv subtract pow lerp addcmul addcdiv
    radd rmul iadd isub imul itruediv idiv clamp clamp_min clamp_max clip fill full full_like
    new_full scalar_tensor masked_fill where lt le gt ge eq ne normal uniform maximum minimum
    fused_adam fused_adamw fused_sgd fused_adagrad""".split()
)


def passes_through(function_name: str) -> bool:
    return function_name.strip("_").removeprefix("foreach_") in _PASS_THROUGH


@dataclass
class Offer:
    """The changing floats among one call's arguments."""

    single: dict[float, int] = field(default_factory=dict)  # slot by value
    lists: list[tuple[list[Any], list[int | None]]] = field(default_factory=list)
    taken: list[int] = field(default_factory=list)

    def slots(self) -> list[int]:
        listed = [slot for _, slots in self.lists for slot in slots if slot is not None]
        return [*self.single.values(), *listed]

    def match(self, argument: Any) -> Any:
        """An operation's argument, with a `Ref` for each offered float."""
        if type(argument) is float and argument in self.single:
            self.taken.append(self.single[argument])
            return Ref(self.single[argument])
        if type(argument) is list and argument and type(argument[0]) in (float, int):
            for values, slots in self.lists:
                if values == argument:
                    self.taken += [slot for slot in slots if slot is not None]
                    pairs = zip(argument, slots, strict=True)
                    return [item if slot is None else Ref(slot) for item, slot in pairs]
        return argument


# An autograd node keeps the floats of its operation. Either the gradient ignores them ...
_GRADIENT_IGNORES = {
    **dict.fromkeys(
        (aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor, aten.rsub.Scalar), 1
    ),
    aten.fill_.Scalar: 1,
    aten.full_like.default: 1,
    aten.new_full.default: 2,
    aten.masked_fill.Scalar: 2,
    aten.masked_fill_.Scalar: 2,
}
# ... or the operation has a form that takes them as tensors, which a node saves like any other.
_TENSOR_FORM = {
    aten.mul.Tensor: aten.mul.Tensor,
    aten.mul_.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div.Tensor,
    aten.div_.Tensor: aten.div_.Tensor,
    aten.lerp.Scalar: aten.lerp.Tensor,
    aten.pow.Tensor_Scalar: aten.pow.Tensor_Tensor,
}
_SCALED_SUMS = (aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor)
_PRODUCTS = (aten.mul.Tensor, aten.mul_.Tensor)
_EXACT_PRODUCTS = (*_PRODUCTS, aten.div.Tensor, aten.div_.Tensor)
_WIDE = (torch.float32, torch.float64)


def in_gradient(op: Op, is_number: Callable[[int], bool]) -> list[int]:
    """The number slots that the gradient of `op` depends on."""
    ignored = _GRADIENT_IGNORES.get(op.func)
    arguments = (*(a for i, a in enumerate(op.args) if i != ignored), *op.kwargs.values())
    kept = Op(op.func, arguments).reads
    return [slot for slot in kept if is_number(slot)]


def has_tensor_form(op: Op, first: torch.Tensor, is_number: Callable[[int], bool]) -> bool:
    """Whether `with_tensors` can rewrite `op`, whose first argument is `first`."""
    wide = first.dtype in _WIDE
    if op.func in _EXACT_PRODUCTS:
        return wide or (first.is_floating_point() and first.dim() > 0)
    if op.func in _SCALED_SUMS:
        return wide and type(op.args[1]) is Ref and not is_number(op.args[1].slot)
    return wide and op.func in _TENSOR_FORM


def with_tensors(op: Op, number: int, first: torch.Tensor, new_slot: Callable[[], int]) -> list[Op]:
    """`op` with the float in slot `number` as a tensor of no dimensions."""
    original, before = number, []
    if op.func in _PRODUCTS and first.is_cuda and first.dtype in _WIDE:
        # The kernel would round the float to this type too. On the GPU, a graph can read it.
        options = {"dtype": first.dtype, "device": first.device}
        if first.dtype is torch.float32:
            number = new_slot()
            before = [Op(single, (Ref(original),), outs=(number,))]
    elif op.func in _EXACT_PRODUCTS or op.func in _SCALED_SUMS:
        # Kernels treat a CPU tensor of no dimensions as they treat a Python number.
        exact = first.dim() > 0 and op.func in _EXACT_PRODUCTS
        options = {"dtype": torch.float64 if exact else first.dtype, "device": torch.device("cpu")}
    else:
        options = {"dtype": first.dtype, "device": first.device}
    held = new_slot()
    make = Op(aten.scalar_tensor.default, (Ref(number),), options, (held,))
    if op.func in _SCALED_SUMS:
        scaled = new_slot()
        product = Op(aten.mul.Tensor, (op.args[1], Ref(held)), {}, (scaled,), grad=True)
        total = Op(op.func, (op.args[0], Ref(scaled)), {}, op.outs, op.writes, grad=True)
        return [make, product, total]
    args = tuple(Ref(held) if argument == Ref(original) else argument for argument in op.args)
    lowered = Op(_TENSOR_FORM[op.func], args, op.kwargs, op.outs, op.writes, grad=True)
    return [*before, make, lowered]


def single(number: float) -> float:
    """Rounded to float32. Beyond its range that is infinite, where torch's own cast would raise."""
    return ctypes.c_float(number).value


def backward_floats(op: Op, value: float) -> list[Callable[[float], float]] | None:
    """How each float in the backward of `op` follows from its own; None if that is unknown."""
    if op.func in _EXACT_PRODUCTS or (op.func in _SCALED_SUMS and value != 1):
        return [operator.pos]
    if op.func is aten.lerp.Scalar and value != 0.5:
        return [operator.pos, _complement]
    return None


def _complement(value: float) -> float:
    return 1 - value
