"""Counts the floating-point operations and the bytes of whatever PyTorch runs."""

import math
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten

# Besides the views that their schemas declare, these launch no kernel.
_FREE = {
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "record_stream",
}
# These take only a shape from their first argument, or overwrite it unread.
_FIRST_UNREAD = set(
    """copy_ fill_ zero_ normal_ uniform_ random_ _foreach_copy_ _foreach_zero_ zeros_like
    ones_like full_like rand_like randn_like new_zeros new_ones new_full""".split()
)


class Work(TorchDispatchMode):
    """Only tensors on `device`, such as "cuda", count. Autograd's threads inherit the mode."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.operations = 0
        self.flops = Counter()  # by unit
        self.bytes = 0
        self.product_bytes = 0  # of convolutions and matrix products alone

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags or name in _FREE:
            return result
        read = [args[1:] if name in _FIRST_UNREAD else args, kwargs]
        moved = self._size(read) + self._size([result, _written(func, args, kwargs)])
        if moved:
            self.operations += 1
            self.bytes += moved
            if func.overloadpacket in flop_registry:
                self.product_bytes += moved
                self.flops[unit(name, args[0])] += _flops(func, args, kwargs, result)
        return result

    def figures(self):
        names = ("operations", "flops", "bytes", "product_bytes")
        return {name: getattr(self, name) for name in names}

    def _size(self, tree):
        tensors = {id(leaf): leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)}
        return sum(_stored(t) for t in tensors.values() if t.device.type == self.device)


def unit(name, operand):
    """The arithmetic that a convolution or matrix product may use, as torch is now set."""
    if operand.dtype in (torch.float16, torch.bfloat16):
        return "half"
    library = torch.backends.cudnn if "conv" in name else torch.backends.cuda.matmul
    return "tf32" if operand.is_cuda and library.allow_tf32 else "float32"


def _flops(func, args, kwargs, result):
    if func.overloadpacket is not aten.convolution_backward:
        return flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
    # Torch's formula for a weight's gradient ignores groups, so it overcounts by their number.
    # Each of the two gradients takes as many products as the forward pass.
    gradient, *forward, wanted = args
    return sum(wanted[:2]) * flop_registry[aten.convolution](*forward, out_val=gradient)


def _written(func, args, kwargs):
    """The arguments changed in place, which foreach operations do not return."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def _stored(tensor):
    """An expanded dimension takes no memory."""
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return min(math.prod(sides), tensor.numel()) * tensor.element_size()
