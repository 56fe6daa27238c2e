"""The most that this machine's device does in a second: bytes copied, and arithmetic by unit."""

import statistics
import time

import torch

UNITS = {"float32": torch.float32, "tf32": torch.float32, "half": torch.float16}
SIDES = {"cuda": 8192, "cpu": 1024}
COPIED_BYTES = {"cuda": 2**31, "cpu": 2**27}  # well past the caches
CALLS = {"cuda": 5, "cpu": 1}  # between waits, so that the cost of a launch and a wait is lost
ROUNDS = 5


def measure():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    units = UNITS if device == "cuda" else ["float32"]
    ceilings = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "the CPU",
        "torch": torch.__version__,
        "bytes_per_s": _bandwidth(device),
        "flops_per_s": {unit: _rate(unit, device) for unit in units},
    }
    torch.cuda.empty_cache()
    return ceilings


def _bandwidth(device):
    """Bytes read plus bytes written."""
    source = torch.rand(COPIED_BYTES[device] // 4, device=device)
    target = torch.empty_like(source)
    return 2 * COPIED_BYTES[device] / _seconds(lambda: target.copy_(source), device)


def _rate(unit, device):
    side, settings = SIDES[device], torch.backends.cuda.matmul
    left, right, product = torch.randn(3, side, side, dtype=UNITS[unit], device=device)
    before, settings.allow_tf32 = settings.allow_tf32, unit == "tf32"
    try:
        return 2 * side**3 / _seconds(lambda: torch.mm(left, right, out=product), device)
    finally:
        settings.allow_tf32 = before


def _seconds(call, device):
    """The median for one call, after a round of warming up."""
    times = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        for _ in range(CALLS[device]):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / CALLS[device])
    return statistics.median(times[1:])
