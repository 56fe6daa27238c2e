"""How fast a machine's loaders can make batches."""

import math
from dataclasses import dataclass

from paceline.diagnose import loading
from paceline.diagnose.views import View, total
from paceline.observe.record import Loader

_RESERVE = 1.25  # of supply over demand, for batches that take longer than most
_NOTABLE = 0.05  # of the step


@dataclass(frozen=True)
class Supply:
    """For the samples of one observed step on one GPU."""

    workers: int  # of each process, in the script
    making_ms: float  # by one worker
    cpu_share: float  # of that; the rest waits for storage
    waiting_ms: float  # by the training thread, beyond the handover of ready batches
    hidden_ms: float  # the part of that during which the GPU had work

    def step_ms(self, own_ms: float, scale: float, workers: int, cores: float) -> float:
        """Of a process that needs `scale` times those samples, and has `cores` to itself."""
        if not workers:
            crowding = max(1.0, self.cpu_share / cores)
            return own_ms + max(0.0, scale * self.making_ms * crowding - self.hidden_ms)
        return max(own_ms, scale * self.making_ms * _pace(workers, self.cpu_share, cores))

    def workers_for(self, own_ms: float, scale: float, cores: float) -> int:
        """One core is left to the training thread."""
        if not self.workers and scale * self.making_ms - self.hidden_ms < _NOTABLE * own_ms:
            return 0
        room = max(1, int((cores - 1) / max(self.cpu_share, 0.1)))
        needed = math.ceil(_RESERVE * scale * self.making_ms / own_ms)
        return min(max(needed, self.workers, 1), max(room, min(self.workers, int(cores))))


def _pace(workers: int, cpu_share: float, cores: float) -> float:
    """The time between batches, over that of making one. The training thread needs a core too."""
    return max(1 / workers, cpu_share / max(cores - 1, cores / 2))


def of(view: View, loader: Loader, cores: float) -> Supply:
    """`cores` are those that the observed process had."""
    spends = view.of("input")
    share = 1 / max(1, view.rank.facts.replicas)
    working_ms = max(loader.fetch_ms - loader.fetch_queued_ms, 0.0)
    cpu_share = min(1.0, loader.fetch_cpu_ms / working_ms) if working_ms else 1.0
    waiting_ms, batches = total(spends), sum(each.calls for each in spends)
    if not loader.workers:
        hidden_ms = waiting_ms - view.saving(spends)
        return Supply(0, share * waiting_ms, cpu_share, waiting_ms, share * hidden_ms)
    waiting_ms = max(0.0, waiting_ms - loading.HANDOVER_MS * batches)
    making_ms = batches * working_ms / loader.batches if loader.batches else 0.0
    most_ms = view.step_ms / _pace(loader.workers, cpu_share, cores)
    if view.saving(spends) - loading.HANDOVER_MS * batches > _NOTABLE * view.step_ms:
        making_ms = most_ms  # the workers set the pace, so the step says how fast they are
    else:
        waiting_ms = 0.0
    return Supply(loader.workers, share * min(making_ms, most_ms), cpu_share, waiting_ms, 0.0)
