"""What the `with_*.py` examples share: their options, their images and a stopwatch."""

import argparse
import os
import time

import torch
from torch.utils.data import TensorDataset


def parse(description, **choices):
    """Each of `choices` is a further option, whose first value is its default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=300, help="the second half is timed (300)")
    parser.add_argument("--tiny", action="store_true", help="a model and batches that suit a CPU")
    parser.add_argument("--save", metavar="FILE", help="for the weights; kernels are deterministic")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, default=values[0], type=type(values[0]))
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if options.save:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    return options


def images(count):
    """Noisy copies of a 32x32 pattern for each of ten classes."""
    labels = torch.randint(10, (count,))
    return TensorDataset(torch.randn(10, 3, 32, 32)[labels] + torch.randn(count, 3, 32, 32), labels)


class Stopwatch:
    """Call it after each step. It waits for the GPU only at the middle and the end of the run."""

    def __init__(self, steps):
        self.steps, self.done, self.marks = steps, 0, []

    def __call__(self):
        self.done += 1
        if self.done in (self.steps // 2, self.steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())

    def finish(self, model, options):
        timed = self.steps - self.steps // 2
        print(f"{1000 * (self.marks[1] - self.marks[0]) / timed:.3f} ms a step")
        if options.save:
            torch.save({name: t.cpu() for name, t in model.state_dict().items()}, options.save)
