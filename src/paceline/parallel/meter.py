"""Measure replicas as they run. A few calls get CUDA events, and nothing ever waits for one."""

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.parallel import devices, figures
from paceline.parallel.modes import Modes
from paceline.replay import signature

_RECENT = 64
_EVERY = 7  # calls between timed ones: a prime, to meet each kind of call that a step makes
Mark = Any  # a CUDA event, or a time on the CPU


def _mark(stream: torch.cuda.Stream | None) -> Mark:
    if stream is None:
        return time.perf_counter()
    return stream.record_event(torch.cuda.Event(enable_timing=True))


def _ms(spans: list[tuple[Mark, Mark]]) -> float | None:
    if any(not isinstance(end, float) and not end.query() for _, end in spans):
        return None
    return sum(1000 * (b - a) if isinstance(a, float) else a.elapsed_time(b) for a, b in spans)


@dataclass
class Reading:
    """Of one call, and later of its backward pass."""

    is_timed: bool = False
    begun: float = field(default_factory=time.perf_counter)
    samples: int = 0
    nbytes: int = 0
    is_replayed: bool = False
    trains: bool = False
    is_host_bound: bool = False
    moves: list[tuple[Mark, Mark]] = field(default_factory=list)
    work: list[tuple[Mark, Mark]] = field(default_factory=list)

    def moving(self, modes: Modes) -> contextlib.AbstractContextManager[None]:
        return self._span(self.moves, modes.streams[0], True)

    def summing(self, home: torch.device) -> contextlib.AbstractContextManager[None]:
        self.trains = True
        stream = torch.cuda.current_stream(home) if home.type == "cuda" else None
        return self._span(self.moves, stream, True)

    def computing(self, replica: int, stream: Any) -> contextlib.AbstractContextManager[None]:
        return self._span(self.work, stream, replica == 0)

    def note_bytes(self, count: int) -> None:
        self.nbytes += count

    def note_copies(self, sources: Sequence[Tensor], replicas: int, differentiable: bool) -> None:
        self.trains = differentiable
        sizes = (t.nbytes * (2 if differentiable and t.requires_grad else 1) for t in sources)
        self.nbytes += (replicas - 1) * sum(sizes)

    @contextlib.contextmanager
    def _span(self, spans: list[Any], stream: Any, is_wanted: bool) -> Iterator[None]:
        start = _mark(stream) if self.is_timed and is_wanted else None
        yield
        if start is not None:
            spans.append((start, _mark(stream)))


class Meter:
    """For all the modules of one class."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._recent: collections.deque[Reading] = collections.deque(maxlen=_RECENT)
        self._calls = 0
        self._ids: tuple[int, ...] = ()
        self._batch: list[int] = []

    def begin(self, ids: tuple[int, ...], shares: Sequence[Any], dim: int) -> Reading:
        batch = [_size(share, dim) for share in shares]
        if (len(batch), batch) > (len(self._batch), self._batch):
            self._ids, self._batch = ids, batch
        self._calls += 1
        return Reading(self._calls % _EVERY == 0 or self._calls < _RECENT, samples=sum(batch))

    def end(self, reading: Reading, modes: Modes, is_replayed: bool) -> None:
        reading.is_replayed = is_replayed
        if reading.is_timed and not is_replayed and all(modes.streams):
            reading.is_host_bound = all(stream and stream.query() for stream in modes.streams)
        self._recent.append(reading)

    def figures(self) -> figures.Figures | None:
        """Of replayed calls if most recent ones were, and else of the others."""
        recent = list(self._recent)
        if not recent:
            return None
        replayed = 2 * sum(reading.is_replayed for reading in recent) >= len(recent)
        alike = [reading for reading in recent if reading.is_replayed == replayed]
        timed = [reading for reading in alike if reading.is_timed]
        places = [str(devices.device(each)) for each in self._ids]
        found = figures.Figures(self._name, places, self._batch, replayed)
        found.bytes_moved = statistics.fmean(reading.nbytes for reading in alike)
        found.trains = any(reading.trains for reading in alike)
        found.host_bound = 2 * sum(reading.is_host_bound for reading in timed) > len(timed)
        later = recent[len(recent) // 2 :]  # the earlier ones may include the set-up
        if len(later) > 1:
            seconds = later[-1].begun - later[0].begun
            found.samples_per_s = sum(reading.samples for reading in later[:-1]) / seconds
        with contextlib.suppress(RuntimeError):  # the script may have died of a CUDA error
            found.moving_ms = _median([reading.moves for reading in timed])
            found.replica_ms = _median([reading.work for reading in timed])
            gpus = (place for place in places if place != "cpu")
            found.memory = {gpu: torch.cuda.max_memory_reserved(gpu) for gpu in gpus}
        return found


def _median(each: list[list[tuple[Mark, Mark]]]) -> float | None:
    times = [ms for spans in each if spans and (ms := _ms(spans)) is not None]
    return statistics.median(times) if times else None


def _size(share: Any, dim: int) -> int:
    first = share[0][0] if share[0] else None
    tensors = [first] if isinstance(first, Tensor) else signature.tensors_in(share)
    return next((t.size(dim) for t in tensors if -t.dim() <= dim < t.dim()), 0)
