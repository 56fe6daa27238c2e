"""Causes that need one GPU. See job.py."""

import os
import sys

import job
import paceline
import torch
import torch.nn.functional as F
from torch import nn

CAUSES = """launch-bound small-batch dataparallel-overhead host-sync host-to-device retuning
    parameter-loop forced-cleanup debug-mode""".split()
options = job.options(CAUSES)
planted = None if options.fixed else options.cause
if planted == "debug-mode" and "CUDA_LAUNCH_BLOCKING" not in os.environ:
    os.execve(sys.executable, sys.orig_argv, {**os.environ, "CUDA_LAUNCH_BLOCKING": "1"})


def convolutions():
    layers = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


# Width, depth and batch. Where the cause is not launching, kernels outlast their launches.
width, depth, size = {
    "launch-bound": (256, 100, 256),
    "dataparallel-overhead": (256, 100, 256),
    "small-batch": (256, 40, 256 if options.fixed else 8),
    "debug-mode": (768, 100, 4096),
    "host-sync": (768, 100, 4096),
    "host-to-device": (2048, 96, 4096),
}.get(options.cause, (2048, 8, 4096))
model = (convolutions() if options.cause == "retuning" else job.mlp(width, depth)).cuda()
x, y = job.batch(size, width, "cuda")
optimizer = job.sgd(model)
torch.backends.cudnn.benchmark = planted == "retuning"
if planted == "dataparallel-overhead":
    model = nn.DataParallel(model, [0, 0, 0, 0])
seen = []
for layer in list(model)[1::2] if options.cause == "host-sync" else ():
    if options.fixed:
        layer.register_forward_hook(lambda _, __, out: seen.append(out[0, 0].detach()))
    else:
        layer.register_forward_hook(lambda _, __, out: seen.append(out[0, 0].item()))  # host-sync
frames = torch.randn(8, size, width) if options.cause == "host-to-device" else None
if frames is not None and options.fixed:
    frames = frames.pin_memory()
many = nn.ParameterList(torch.zeros(64) for _ in range(2000)).cuda().requires_grad_(False)
weights, averages = list(many), [weight.clone() for weight in many]


def train(x, y):
    out = model(x)  # launch-bound small-batch dataparallel-overhead retuning
    loss = F.cross_entropy(out, y)
    optimizer.zero_grad()
    loss.backward()  # debug-mode
    optimizer.step()


is_replayed = options.fixed and options.cause in ("launch-bound", "dataparallel-overhead")
if is_replayed:
    train = paceline.replay(train)
clock = job.Clock(untimed=24 if is_replayed else 10)
for step in range(options.steps):
    if frames is not None:
        x = frames.to("cuda", non_blocking=options.fixed)[step % 8]  # host-to-device
    if options.cause == "retuning":  # every other shape is new
        x, y = torch.randn(64, 64, 96, 96 + step * (step % 2), device="cuda"), y[:64]
    train(x, y)
    seen.clear()
    if planted == "forced-cleanup":
        torch.cuda.empty_cache()  # forced-cleanup
    if planted == "parameter-loop":
        for mean, weight in zip(averages, weights, strict=True):
            mean.mul_(0.99).add_(weight, alpha=0.01)  # parameter-loop
    elif options.cause == "parameter-loop":
        torch._foreach_lerp_(averages, weights, 0.01)
    clock.tick()
# For the planted script's samples.
clock.report(options.steps * size // 8 if options.cause == "small-batch" else None)
