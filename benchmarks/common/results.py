"""What `--save` writes, and how far apart two such files are."""

import math

import torch


class Results:
    """Collects a run's losses without waiting for the GPU, and only if they are to be saved."""

    def __init__(self, options):
        self._file = options.save
        self._losses = {}

    def add(self, name, loss):
        if self._file:
            kept = loss.detach().clone() if torch.is_tensor(loss) else loss
            self._losses.setdefault(name, []).append(kept)

    def save(self, **states):
        """Write the losses and each named state dict as one flat dict of CPU tensors."""
        if not self._file:
            return
        tensors = {
            f"loss/{name}": torch.tensor([float(loss) for loss in losses], dtype=torch.float64)
            for name, losses in self._losses.items()
        }
        for owner, state in states.items():
            tensors |= {f"{owner}/{name}": value.detach().cpu() for name, value in state.items()}
        torch.save(tensors, self._file)


def differences(first_file, second_file):
    """The largest absolute difference for each tensor in either file.

    It is infinite if the tensor is missing from one, differs in shape or type, or is not finite:
    two runs that both diverged prove nothing.
    """
    first, second = torch.load(first_file), torch.load(second_file)
    return {name: _gap(first.get(name), second.get(name)) for name in first | second}


def _gap(a, b):
    if a is None or b is None or a.shape != b.shape or a.dtype != b.dtype:
        return math.inf
    gap = (a.double() - b.double()).abs().max().item()
    return gap if math.isfinite(gap) else math.inf
