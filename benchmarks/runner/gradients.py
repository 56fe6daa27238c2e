"""A step's gradients as the optimizers get them, and their distance from a reference."""

import math

import torch

from runner.snapshot import weights


class Collector:
    """A pre-hook for every optimizer's step. Once started, it also holds the weights still."""

    def __init__(self):
        self.is_started = False
        self.updates = []

    def start(self):
        self.is_started, self.updates = True, []

    def __call__(self, optimizer, args, kwargs):
        # Appending even before the start keeps Paceline from replaying code around the hook,
        # which it would have to run as written, models and all, in the very step that counts.
        self.updates.append(gradients := {})
        if not self.is_started:
            return
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        # GradScaler unscales before the step, except that it leaves this to a fused optimizer.
        scale = getattr(optimizer, "grad_scale", None)
        for index, weight in enumerate(weights(optimizer)):
            if weight.grad is not None:
                gradient = weight.grad.detach() if scale is None else weight.grad.detach() / scale
                gradients[index] = gradient.to("cpu", copy=True)


def error(updates, reference):
    """The norm of the difference over the reference's, with all of a step's gradients as one."""
    difference = size = 0.0
    for found, wanted in zip(updates, reference, strict=True):
        for index in found.keys() | wanted.keys():
            gradient, exact = (
                each.get(index, torch.zeros(())).double() for each in (found, wanted)
            )
            difference += (gradient - exact).square().sum().item()
            size += exact.square().sum().item()
    return math.sqrt(difference / size) if size else math.nan
