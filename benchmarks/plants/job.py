"""What the planted scripts share: their command line, a small model, and a clock.

`python host.py CAUSE` has that cause, on the line marked with its name; with `--fixed` it does not.
"""

import argparse
import time

import torch
from torch import nn


def options(causes):
    parser = argparse.ArgumentParser()
    parser.add_argument("cause", choices=causes)
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--steps", type=int, default=60)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return parser.parse_args()


def mlp(width=512, depth=2):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def batch(size=256, width=512, device="cpu"):
    return torch.randn(size, width, device=device), torch.randint(10, (size,), device=device)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def spin(seconds):
    """Python that keeps a core busy for that long."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Clock:
    """Times all steps but the first few."""

    def __init__(self, untimed=10):
        self.steps, self.untimed, self.began = 0, untimed, None

    def tick(self):
        self.steps += 1
        if self.steps == self.untimed:
            self.began = self._now()

    def report(self, steps=None):
        """`steps` stands for those taken, if a fix changes how many there are."""
        seconds = (self._now() - self.began) / (self.steps - self.untimed) * self.steps
        print(f"{1000 * seconds / (steps or self.steps):.4f} ms a step\n", end="", flush=True)

    def _now(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()
