"""Time steps on the GPU's clock too.

A host that only queues kernels gets hundreds of milliseconds ahead before the queue is full, so its
own clock would show a short run as several times faster than it is.
"""

import contextlib
from collections import deque
from time import perf_counter
from typing import Any

from paceline.observe.record import GpuClock, once_ms
from paceline.observe.steps import Lap, Step
from paceline.observe.waits import Pending, gpu_event


class Laps:
    """Events between steps. It never waits for the GPU, and leaves its errors to the script."""

    def __init__(self) -> None:
        self._began: tuple[Any, float] | None = None
        self._pending: Pending[Lap] = Pending()

    def begin(self) -> None:
        self._began = None
        with contextlib.suppress(RuntimeError):
            if not self._pending.is_full and (event := gpu_event()) is not None:
                self._began = (event, perf_counter())

    def end(self, step: Step) -> None:
        """The next one begins with it."""
        start = self._began
        self.begin()
        end = self._began
        if start and end and start[0].device == end[0].device:
            step.lap = Lap(1000 * (end[1] - start[1]))
            self._pending.add(step.lap, start[0], end[0])
        self.collect()

    def collect(self) -> None:
        with contextlib.suppress(RuntimeError):
            for lap, ms in self._pending.finished():
                lap.gpu_ms = ms


class LapSums:
    def __init__(self) -> None:
        self._waiting: deque[Lap] = deque()
        self._steps = 0
        self._ms = self._worst_ms = self._second_ms = self._behind_ms = 0.0

    def add(self, lap: Lap) -> None:
        self._waiting.append(lap)
        self._fold()

    def clock(self) -> GpuClock | None:
        self._fold()
        if not self._steps:
            return None
        pause_ms = once_ms(self._worst_ms, self._second_ms) if self._steps > 1 else 0.0
        return GpuClock((self._ms - pause_ms) / self._steps, self._behind_ms / self._steps)

    def _fold(self) -> None:
        while self._waiting and (ms := self._waiting[0].gpu_ms) is not None:
            self._steps += 1
            self._ms += ms
            self._behind_ms += max(0.0, ms - self._waiting.popleft().host_ms)
            if ms > self._second_ms:
                self._second_ms, self._worst_ms = sorted((ms, self._worst_ms))
