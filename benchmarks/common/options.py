"""The options that every workload takes, and the global torch settings they ask for."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

# A tiny run is for comparing results, so it has no untimed steps and many epoch ends.
DEFAULTS = {
    "full": {"warmup": 20, "after": 6, "validation_batches": 13, "workers": 2},
    "tiny": {"warmup": 0, "after": 0, "validation_batches": 5, "workers": 0, "epoch_steps": 7},
}


def count(text):
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return int(text)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def device_list(text):
    return [count(index) for index in text.split(",")]


def make_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--size", choices=DEFAULTS, default="full", help="tiny takes seconds on a CPU")
    add("--device-ids", type=device_list, default=[0], help="GPUs to use, such as 0,1 or 0,0,0,0")
    add("--warmup", type=count, help="steps before the timed window (20; tiny: 0)")
    add("--steps", type=positive, default=20, help="steps in the timed window (20)")
    add("--after", type=count, help="steps after the timed window (6; tiny: 0)")
    add("--epoch-steps", type=positive, help="steps an epoch (to one past the window; tiny: 7)")
    add("--validation-batches", type=positive, help="batches a validation pass (13; tiny: 5)")
    add("--workers", type=count, help="loader processes (2; tiny: 0)")
    add("--batch", type=positive, help="samples in a batch, in place of the workload's own")
    add("--memory", type=float, metavar="GIB", help="let PyTorch use only so much of the GPU")
    add("--seed", type=count, default=0)
    add("--float64", action="store_true", help="double precision throughout, without autocast")
    add("--deterministic", action="store_true", help="deterministic kernels, no cuDNN benchmarking")
    add("--nudge", action="store_true", help="round gradients to half precision's 11 bits")
    add("--save", type=Path, metavar="FILE", help="write every loss, final weight and buffer")
    add("--timing", type=Path, metavar="FILE", help="write the clock's figures as JSON")
    add("--trace", type=Path, metavar="FILE", help="profile the last step, and write its trace")
    return parser


def parse(parser):
    options = parser.parse_args()
    for name, value in DEFAULTS[options.size].items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    if options.epoch_steps is None:
        # The short last batch, validation and checkpoint then come right after the window.
        options.epoch_steps = options.warmup + options.steps + 1
    return options


def sized(sizes, options):
    """The size that the options ask for."""
    size = sizes[options.size]
    if options.batch and hasattr(size, "batches"):  # one for each resolution
        return replace(size, batches=(options.batch,) * len(size.batches))
    return replace(size, batch=options.batch) if options.batch else size


def _nudge(optimizer, args, kwargs):
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter.grad is not None:
            mantissa, exponent = parameter.grad.frexp()
            parameter.grad.copy_(mantissa.half().to(mantissa.dtype).ldexp(exponent))


def set_up(options, *, cudnn_benchmark=False, rank=0):
    """Seed torch, apply the precision and determinism options, and return the main device."""
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = cudnn_benchmark and not options.deterministic
    if options.float64:
        torch.set_default_dtype(torch.float64)
    if options.nudge:
        register_optimizer_step_pre_hook(_nudge)
    torch.manual_seed(options.seed + rank)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", options.device_ids[rank])
    torch.cuda.set_device(device)
    if options.memory:
        whole = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(options.memory * 2**30 / whole, device)
    return device
