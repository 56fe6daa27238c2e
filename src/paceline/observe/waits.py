"""A step's wait for other ranks. With NCCL the GPU waits and not the host, so events time it."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

from paceline.observe.steps import Step, Wait

_MOST_PENDING = 1024
_DEFAULT_STREAM = 0  # its handle, on every device
Item = TypeVar("Item")


def is_capturing() -> bool:
    """Waiting for the GPU, or asking after it, would ruin the script's CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def gpu_event() -> Any:
    """An event on the default stream, if that is where the script is working."""
    cuda = torch.cuda
    if not cuda.is_initialized():
        return None
    # Each look-up of a stream that names no device asks anew whether there is a GPU at all.
    stream = cuda.current_stream(cuda.current_device())
    if stream.cuda_stream != _DEFAULT_STREAM:
        return None
    event = cuda.Event(enable_timing=True)
    event.record(stream)
    return event


class Pending(Generic[Item]):
    """Things that are timed between two events, which the GPU has yet to reach."""

    def __init__(self) -> None:
        self._items: deque[tuple[Item, Any, Any]] = deque()

    @property
    def is_full(self) -> bool:
        return len(self._items) >= _MOST_PENDING

    def add(self, item: Item, start: Any, end: Any) -> None:
        self._items.append((item, start, end))

    def finished(self) -> Iterator[tuple[Item, float]]:
        """Each once, with its milliseconds. It never waits for the GPU."""
        if self._items and is_capturing():
            return
        while self._items and self._items[0][2].query():
            item, start, end = self._items.popleft()
            yield item, start.elapsed_time(end)


class Waits:
    def __init__(self) -> None:
        self._pending: Pending[Wait] = Pending()

    def add(self, step: Step, host_s: float, start: Any) -> None:
        """A wait has just ended. `start` is the `gpu_event` of its beginning."""
        wait = step.wait = step.wait or Wait()
        end = None if start is None or self._pending.is_full else gpu_event()
        if end is None or end.device != start.device:
            wait.ms += 1000 * host_s
        else:
            wait.outstanding += 1
            self._pending.add(wait, start, end)

    def collect(self) -> None:
        for wait, ms in self._pending.finished():
            wait.ms += ms
            wait.outstanding -= 1
