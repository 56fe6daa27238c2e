"""A small perceptron on one CPU thread, alone or as a rank under torchrun.

Usage: perceptron.py WIDTH DEPTH BATCH STEPS. It prints the mean milliseconds of its later steps.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

UNTIMED_STEPS = 4  # DDP lays its buckets out anew in the second


def main():
    width, depth, batch, steps = map(int, sys.argv[1:])
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    x = torch.randn(batch, width)
    for step in range(UNTIMED_STEPS + steps):
        if step == UNTIMED_STEPS:
            began = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
    print(1000 * (time.perf_counter() - began) / steps, flush=True)
    if dist.is_initialized():
        del model  # PyTorch can deadlock if it outlives its Gloo group
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
