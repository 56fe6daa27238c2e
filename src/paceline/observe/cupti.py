"""Detach CUPTI when a window ends. Left attached, it slows later steps by up to a quarter.

Kineto detaches it if TEARDOWN_CUPTI is 1, from a thread of its own and during some later CUDA call.
A profile that began meanwhile would lose its kernels, so that thread is seen to its end here.
"""

import contextlib
import os
import time
from collections.abc import Iterator

import torch

_VARIABLE = "TEARDOWN_CUPTI"
_FIRST_SAFE_CUDA = (12, 6)  # before it, detaching crashes programs that have CUDA graphs
_PATIENCE_S, _POLL_S = 2.0, 0.002
_THREADS = "/proc/self/task"


@contextlib.contextmanager
def allowed_to_detach(on_gpu: bool) -> Iterator[bool]:
    """Around a profiler's start, which attaches it again. The script's own setting stands."""
    if not on_gpu or _VARIABLE in os.environ or not _is_safe():
        yield False
        return
    os.environ[_VARIABLE] = "1"
    try:
        yield True
    finally:
        del os.environ[_VARIABLE]


@contextlib.contextmanager
def detaching(on_gpu: bool) -> Iterator[None]:
    """Around a profiler's stop."""
    with allowed_to_detach(on_gpu) as is_allowed:
        earlier = set(os.listdir(_THREADS)) if is_allowed else set()
        yield
        if not is_allowed:
            return
        started, deadline = set(os.listdir(_THREADS)) - earlier, time.monotonic() + _PATIENCE_S
        while started.intersection(os.listdir(_THREADS)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            torch.cuda.synchronize()


def _is_safe() -> bool:
    version = tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))
    return version >= _FIRST_SAFE_CUDA and os.path.isdir(_THREADS)
