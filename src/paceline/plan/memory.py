"""What a batch needs of a GPU's memory, and the largest that fits."""

import math
import re
import statistics
from dataclasses import dataclass

from paceline.diagnose.views import View
from paceline.observe.sizing.record import Footprint, Sizing
from paceline.plan.errors import PlanError

_CONTEXT = 2**29  # CUDA's own, outside the allocator
_USABLE = 0.89  # of the rest; the allocator's gaps between tensors take the remainder
_GRAPHS = 0.1  # of the tensors' memory, which replay adds
_MOST_SCALE = 2**24
_ROUNDING = 0.02  # that a round number may cost of the largest batch
_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}  # cards are sold by the binary gigabyte


@dataclass(frozen=True)
class Memory:
    sizing: Sizing
    is_weighed: bool  # or else extrapolated from the run's peak

    def needed(self, scale: float, replayed: bool = False, more_bytes: float = 0.0) -> int:
        """The smallest card on which it would run."""
        workspace = self.sizing.largest.at(scale)  # as for a convolution's transposed input
        tensors = self.sizing.peak_bytes(scale) * (1 + _GRAPHS * replayed)
        return round(_CONTEXT + (tensors + workspace + more_bytes) / _USABLE)

    def largest_batch(
        self, batch: int, unit: int, capacity: int, replayed: bool = False
    ) -> int | None:
        """A round multiple of `unit`, or 0. None if memory does not grow with the batch."""
        if self.needed(_MOST_SCALE) <= capacity:
            return None
        fits, fails = 0, _MOST_SCALE * batch // unit
        while fails - fits > 1:
            middle = (fits + fails) // 2
            if self.needed(middle * unit / batch, replayed) <= capacity:
                fits = middle
            else:
                fails = middle
        step = 1 << math.floor(math.log2(max(1.0, _ROUNDING * fits)))
        return fits // step * step * unit


def of(view: View) -> Memory | None:
    if (sizing := view.phase.sizing) is not None and sizing.footprints:
        return Memory(sizing, True)
    rank = view.rank
    cards = [device for device in rank.devices if device.computes]
    peak = max((card.peak_bytes for card in cards), default=0)
    if not peak:
        return None
    # What stays between steps does not grow with the batch. All else is taken to, which errs low.
    index = rank.phases.index(view.phase)
    readings = [each.gpu_bytes for each in rank.bins if each.phase == index and each.gpu_bytes]
    resting = statistics.median(readings) / len(cards) if readings else rank.facts.gradient_bytes
    fixed, replicas = min(int(resting), peak // 2 + peak // 4), max(1, rank.facts.replicas)
    linear = (peak - fixed) * min(len(cards), replicas) // replicas
    return Memory(Sizing(footprints=[Footprint(fixed, linear)]), False)


def parse(text: str) -> int:
    """Bytes, from a card's size as it is sold."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?(?:([mgt])(?:i?b)?)?", text.strip().lower())
    size = float(found[1]) * _UNITS[found[2] or "g"] if found else 0
    if not 2**20 <= size <= 2**44:
        raise PlanError(f"{text!r:.80} is no size of a card; valid are such as 11GB and 512MB")
    return int(size)
