"""Run a workload with its models sped up by one of PyTorch's own tools, for comparison.

graphs   torch.cuda.make_graphed_callables, for full training batches
compile  torch.compile(mode="reduce-overhead")

Both are applied from here, so that the workload scripts stay ordinary. Losses and optimizer
steps run as written.
"""

import argparse
import functools
import importlib
import sys

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from common.clock import Clock

# For each workload, the functions to wrap. Each takes the model as its first argument.
FORWARDS = {
    "resnet1001": ("PreActResNet.forward",),
    "condensenet": ("CondenseNet.forward",),
    "darts": ("SearchNetwork.forward",),
    "progan": ("Generator.forward", "Discriminator.forward"),
    "contragan": ("Generator.forward", "Discriminator.forward"),
    "faceswap": ("predict",),
    "resnet50": ("ResNet.forward",),
    "transformer": ("LanguageModel.forward",),
}


class Bound(nn.Module):
    """`forward` on one model. make_graphed_callables finds parameters only through a module."""

    def __init__(self, forward, model):
        super().__init__()
        self.model = model
        self.function = forward

    def forward(self, *arguments):
        return self.function(self.model, *arguments)


def capture(forward, model, arguments):
    samples = tree_map(lambda t: t.detach().clone().requires_grad_(t.requires_grad), arguments)
    buffers = [buffer.clone() for buffer in model.buffers()]
    graph = torch.cuda.make_graphed_callables(Bound(forward, model), samples)
    # Its warm-up calls moved the batch norms' running statistics.
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)
    return graph


def graphed(forward):
    """Capture each model at its first training call. Calls of another kind run as written."""
    captured = {}

    def call(model, *arguments):
        if not (model.training and torch.is_grad_enabled()):
            return forward(model, *arguments)
        shapes = [tensor.shape for tensor in tree_leaves(arguments)]
        if id(model) not in captured:
            captured[id(model)] = shapes, capture(forward, model, arguments)
        captured_shapes, graph = captured[id(model)]
        return graph(*arguments) if shapes == captured_shapes else forward(model, *arguments)

    return call


def compiled(forward):
    return torch.compile(forward, mode="reduce-overhead")


def announce_steps():
    """Tell torch.compile where each step begins. Its own guess fails with several calls a step."""
    over = Clock.over

    def announcing(clock, batches):
        for batch in over(clock, batches):
            torch.compiler.cudagraph_mark_step_begin()
            yield batch

    Clock.over = announcing


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", choices=("graphs", "compile"))
    parser.add_argument("workload", choices=FORWARDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the workload")
    options = parser.parse_args()

    script = importlib.import_module(options.workload)
    wrap = graphed if options.peer == "graphs" else compiled
    for path in FORWARDS[options.workload]:
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, script)
        setattr(owner, name, wrap(getattr(owner, name)))
    if options.peer == "compile":
        announce_steps()
    sys.argv = [script.__file__, *options.arguments]
    script.main()


if __name__ == "__main__":
    main()
