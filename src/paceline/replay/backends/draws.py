"""Make the graphs that draw random numbers get the ones that plain Python would.

A graph's kernels read their seed and offset from GPU memory, which its launch fills first. In
PyTorch 2.11 all graphs share that memory, so a launch on one stream would change the numbers of a
graph that is still running on another. So would the beginning of a capture.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator

import torch

_OFFSET_STEP = 4  # a CUDA generator accepts only multiples of this

_last_turns: dict[int, torch.cuda.Event] = collections.defaultdict(torch.cuda.Event)


@contextlib.contextmanager
def in_turn(device: int) -> Iterator[None]:
    """The GPU starts what is launched inside after the previous turn. The host does not wait.

    One thread at a time may be inside.
    """
    stream, ended = torch.cuda.current_stream(device), _last_turns[device]
    stream.wait_event(ended)
    try:
        yield
    finally:
        stream.record_event(ended)


def finish_turns() -> None:
    """The host waits until no graph of ours is drawing on any GPU."""
    for ended in list(_last_turns.values()):
        ended.synchronize()


@functools.cache
def _first_state(device: int) -> torch.Generator:
    return torch.cuda.default_generators[device].graphsafe_get_state()


def state_is_swapped(device: int) -> bool:
    """Whether the GPU's generator has another state object than when this was first asked.

    `graphsafe_set_state` swaps it, and a graph goes on drawing from the one it was captured with.
    """
    generator, first = torch.cuda.default_generators[device], _first_state(device)
    offset = first.get_offset()
    if generator.get_offset() != offset:
        return True
    # Only a write tells a state from its clone. One through `generator` would reseed cuDNN's RNNs.
    try:
        first.set_offset(offset + _OFFSET_STEP)
        return generator.get_offset() == offset
    finally:
        first.set_offset(offset)
