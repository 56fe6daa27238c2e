"""How long a step takes when a host feeds a GPU through a queue, and what a change would save.

Time on the host costs nothing while the GPU has work queued, and a wait for the GPU costs only the
idleness that follows it. So a saving is found by running the window's steps again on paper.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Sequence

from paceline.observe.record import Stretch

_BETWEEN_KERNELS_MS = 0.001  # that a busy GPU still loses
_ROUND_TRIP_MS = 0.008  # from a launch to an idle GPU, and from its end back to the host
_LAPS = 4
Change = Callable[[Stretch], Stretch]


@dataclasses.dataclass(frozen=True)
class Pace:
    stretches: Sequence[Stretch]  # with the profiler's share taken out of their host time
    steps: int
    blocking: bool = False  # every launch waits for its kernel
    depth: float = math.inf  # of the queue, in kernels; a launch waits while it is full

    @property
    def gpu_ms(self) -> float:
        return sum(stretch.gpu_ms for stretch in self.stretches) / self.steps

    def step_ms(self) -> float:
        ends = [max(self._run(laps)) for laps in (_LAPS, 2 * _LAPS)]
        return (ends[1] - ends[0]) / (_LAPS * self.steps)

    def queued_ms(self) -> float:
        """The work that the GPU still has when the host ends a step, up to a step's."""
        host, gpu = self._run(_LAPS)
        return min(max(0.0, gpu - host), self.gpu_ms)

    def changed(self, change: Change) -> "Pace":
        return dataclasses.replace(self, stretches=[change(each) for each in self.stretches])

    def saving(self, change: Change) -> float:
        return max(0.0, self.step_ms() - self.changed(change).step_ms())

    def _run(self, laps: int) -> tuple[float, float]:
        """When the host and the GPU are done."""
        host = gpu = 0.0
        queue = _Queue(self.depth)
        for _ in range(laps):
            for stretch in self.stretches:
                work = stretch.gpu_ms + _BETWEEN_KERNELS_MS * stretch.kernels
                waits = stretch.waits + self.blocking * stretch.kernels
                lead = stretch.host_lead * stretch.host_ms
                if waits:
                    # Only the host's time before its first wait can hide behind queued work.
                    first = lead if stretch.waits else stretch.host_ms / waits
                    gpu = max(gpu, host + first) + work
                    host = gpu = gpu + stretch.host_ms - first + _ROUND_TRIP_MS * waits
                    continue
                if work:  # no kernel starts before it is launched
                    led = host + lead + (1 - stretch.gpu_lead) * work
                    gpu = max(max(gpu, host) + work, led)
                host = max(host + stretch.host_ms, queue.add(stretch.kernels, work, gpu))
        return host, gpu


class _Queue:
    def __init__(self, depth: float) -> None:
        self._depth, self._launched = depth, 0
        self._runs: deque[tuple[int, float, float]] = deque()  # its last kernel, ms each, its end

    def add(self, kernels: int, work_ms: float, done_at: float) -> float:
        """Returns when there was room for the last of them."""
        if not kernels or self._depth == math.inf:
            return 0.0
        self._launched += kernels
        self._runs.append((self._launched, work_ms / kernels, done_at))
        if (awaited := self._launched - self._depth) <= 0:
            return 0.0
        while self._runs[0][0] < awaited:
            self._runs.popleft()
        last, each_ms, end = self._runs[0]
        return end - (last - awaited) * each_ms


def fitted(pace: Pace, step_ms: float, is_measured: Callable[[Stretch], bool]) -> Pace:
    """Shrink the host's time, except where it `is_measured`, until a step takes what it did."""

    def scaled(factor: float) -> Pace:
        def change(stretch: Stretch) -> Stretch:
            if is_measured(stretch):
                return stretch
            return dataclasses.replace(
                stretch,
                host_ms=factor * stretch.host_ms,
                allocation_ms=factor * stretch.allocation_ms,
                norm_ms=factor * stretch.norm_ms,
                search_ms=factor * stretch.search_ms,
            )

        return pace.changed(change)

    low, high = 0.0, 1.25  # the window's steps may also have been quicker than most
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if scaled(middle).step_ms() <= step_ms else (low, middle)
    return scaled(low)
