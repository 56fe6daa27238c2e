"""Keep apart the graphs that draw random numbers on one GPU.

A graph's kernels read their seed and offset from GPU memory, which its launch fills first. In
PyTorch 2.11 all graphs share that memory, so a launch on one stream would change the numbers of a
graph that is still running on another.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch


@functools.cache
def _last_turn(device: int) -> torch.cuda.Event:
    return torch.cuda.Event()


@contextlib.contextmanager
def in_turn(device: int) -> Iterator[None]:
    """The GPU starts what is launched inside after the previous turn. The host does not wait.

    One thread at a time may be inside.
    """
    stream, ended = torch.cuda.current_stream(device), _last_turn(device)
    stream.wait_event(ended)
    try:
        yield
    finally:
        stream.record_event(ended)
