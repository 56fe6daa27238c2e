"""Run a workload with its replicas one after another, on the model itself.

    python benchmarks/sequential.py WORKLOAD [ARG...]

This is the reference for DataParallel's results. It shares no code with Paceline's or PyTorch's,
and so also works on a CPU, and where replicas on one card would share buffers that they write.
"""

import importlib
import sys
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten


class Fan(torch.autograd.Function):
    """Each tensor once for each replica. As in PyTorch, a sum on one card starts at the last."""

    @staticmethod
    def forward(ctx, count, *tensors):
        ctx.size = len(tensors)
        copies = [tensor.clone() for _ in range(count) for tensor in tensors]
        ctx.mark_non_differentiable(
            *(c for c, t in zip(copies, tensors * count, strict=True) if not t.requires_grad)
        )
        return tuple(copies)

    @staticmethod
    def backward(ctx, *grads):
        each = (grads[i :: ctx.size] for i in range(ctx.size))
        return None, *(sum(row[:-1], row[-1]) for row in each)


def split(data, count, dim=0):
    leaves, layout = tree_flatten(data)
    parts = [x.chunk(count, dim) if torch.is_tensor(x) else [x] * count for x in leaves]
    return [tree_unflatten(list(share), layout) for share in zip(*parts, strict=False)]


def join(outputs, dim=0):
    columns = zip(*(tree_flatten(output)[0] for output in outputs), strict=True)
    leaves = [
        None if column[0] is None else torch.cat([torch.atleast_1d(x) for x in column], dim)
        for column in columns
    ]
    return tree_unflatten(leaves, tree_flatten(outputs[0])[1])


def call_each(model, calls):
    """Attributes that a call sets are lost, and only the first one's buffers last."""
    weights, buffers = list(model.parameters()), list(model.buffers())
    fanned = Fan.apply(len(calls), *weights) if weights else ()
    owns = [buffers, *([buffer.clone() for buffer in buffers] for _ in calls[1:])]
    outputs = []
    for index, (args, kwargs) in enumerate(calls):
        own = [*fanned[index * len(weights) : (index + 1) * len(weights)], *owns[index]]
        stand_in = dict(zip(map(id, [*weights, *buffers]), own, strict=True))
        before = [(module, vars(module)) for module in model.modules()]
        for module, attributes in before:
            tables = {
                table: {name: stand_in.get(id(t)) for name, t in attributes[table].items()}
                for table in ("_parameters", "_buffers")
            }
            object.__setattr__(module, "__dict__", attributes | tables)
        try:
            outputs.append(model(*args, **kwargs))
        finally:
            for module, attributes in before:
                object.__setattr__(module, "__dict__", attributes)
    return outputs


class DataParallel(nn.Module):
    def __init__(self, module, device_ids, dim=0):
        super().__init__()
        self.module, self.count, self.dim = module, len(device_ids), dim

    def forward(self, *args, **kwargs):
        place = next(self.module.parameters()).device
        leaves, layout = tree_flatten((args, kwargs))
        moved = tree_unflatten([x.to(place) if torch.is_tensor(x) else x for x in leaves], layout)
        return join(call_each(self.module, split(moved, self.count, self.dim)), self.dim)


class Broadcast:
    @staticmethod
    def apply(devices, *tensors):
        return Fan.apply(len(devices), *tensors)


def in_place_of_pytorch():
    """A context in which scripts get all of the above."""
    functions = {
        "scatter": lambda data, devices: split(data, len(devices)),
        "replicate": lambda model, devices: [model] * len(devices),
        "parallel_apply": lambda models, inputs, devices: call_each(
            models[0], [(args, {}) for args in inputs]
        ),
        "gather": lambda outputs, device: join(outputs),
    }
    return (
        mock.patch.multiple(nn.parallel, **functions),
        mock.patch.object(nn, "DataParallel", DataParallel),
        mock.patch.object(nn.parallel._functions, "Broadcast", Broadcast),
    )


def main():
    if len(sys.argv) < 2:
        return __doc__
    functions, wrapper, broadcast = in_place_of_pytorch()
    with functions, wrapper, broadcast:
        script = importlib.import_module(sys.argv[1])
        sys.argv = [script.__file__, *sys.argv[2:]]
        return script.main()


if __name__ == "__main__":
    sys.exit(main())
