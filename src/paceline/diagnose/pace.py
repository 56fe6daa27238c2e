"""How long a step takes when a host feeds a GPU through a queue, and what a change would save.

Time on the host costs nothing while the GPU has work queued, and a wait for the GPU costs only the
idleness that follows it. So a saving is found by running the window's steps again on paper.
"""

import dataclasses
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
                host += stretch.host_ms
        return host, gpu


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
