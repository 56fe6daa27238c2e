"""Move flat tensors between replicas: by PyTorch's NCCL calls where each has a GPU of its own."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.cuda import nccl

from paceline.parallel import anywhere, devices
from paceline.replay.backends.program import ready_event


def _uses_nccl(flats: Sequence[Tensor]) -> bool:
    ids = [flat.get_device() for flat in flats]
    return len(ids) > 1 and devices.are_separate_gpus(ids) and bool(nccl.is_available(flats))


def spread(flats: Sequence[Tensor]) -> None:
    """Copy the first into the others, on each device's current stream."""
    if _uses_nccl(flats):
        nccl.broadcast([flat.view(torch.uint8) for flat in flats], root=0)  # it lacks some types
    else:
        for flat in flats[1:]:
            flat.copy_(flats[0])


@functools.cache
def _summing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def sums(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Add each row into its first tensor. The last row is the one that was complete first.

    On GPUs this has streams of its own, which wait for a row and not for the whole backward pass.
    """
    gpus = list(dict.fromkeys(flat.device for row in rows for flat in row if flat.is_cuda))
    current = {gpu: torch.cuda.current_stream(gpu) for gpu in gpus}
    with contextlib.ExitStack() as stack:
        for gpu in gpus:
            stack.enter_context(torch.cuda.stream(_summing_stream(gpu)))
            stack.callback(current[gpu].wait_stream, _summing_stream(gpu))
        for row in reversed(rows):
            for flat in row:
                if flat.is_cuda:
                    _wait_for(flat, current[flat.device], current.get(row[0].device))
            _add_up(row)
    return [row[0] for row in rows]


def _wait_for(flat: Tensor, own: torch.cuda.Stream, home: torch.cuda.Stream | None) -> None:
    stream = _summing_stream(flat.device)
    if (event := ready_event(flat)) is not None:
        stream.wait_event(event)
    else:
        for producer in {own, home or own}:  # autograd has made one of these wait for it
            stream.wait_stream(producer)
    flat.record_stream(stream)


def _add_up(row: Sequence[Tensor]) -> None:
    if _uses_nccl(row):
        nccl.reduce([torch.view_as_real(f) if f.is_complex() else f for f in row], root=0)
    else:
        for flat in anywhere.addends(row):
            row[0].add_(flat.to(row[0].device))
