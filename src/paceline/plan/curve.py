"""By how much a step's work on its batch grows at another scale, judging by the trials."""

from collections.abc import Sequence

from paceline.observe.sizing.record import Sizing, Trial

_NOTABLE = 0.25  # of the work
# Assumed: memory moves 1.5 TB/s, and a result needs two reads and a write. Two steps were weighed.
_MADE_BYTES_A_MS = 1.5e9 / 3 * 2


class Curve:
    def __init__(self, sizing: Sizing, bulk_share: float, gpu_ms: float | None) -> None:
        """Without trials, `bulk_share` of the work is taken to grow in proportion."""
        self._points, self._bulk_share = _steadied(sizing.trials), bulk_share
        self._pairs = sizing.made.quadratic / (sizing.made.at(1) or 1)  # their share of the work
        if gpu_ms:  # for each byte, a model's products take a GPU longer than a loss's arithmetic
            self._pairs = min(self._pairs, sizing.made.quadratic / _MADE_BYTES_A_MS / gpu_ms)

    @property
    def has_trials(self) -> bool:
        return bool(self._points)

    def is_measured(self, scale: float) -> bool:
        """Whether trials lie on both sides of it, and no loss over pairs outgrows them."""
        scales = [1.0, *(each for each, _ in self._points)]
        return min(scales) <= scale <= max(scales) and self._pairs * (scale - 1) <= _NOTABLE

    def factor(self, scale: float) -> float:
        return self.with_pairs(self._of_model(scale), scale)

    def with_pairs(self, factor: float, scale: float) -> float:
        """Trials leave out the loss, which may compare every sample with every other."""
        if scale <= 1:
            return factor
        return max(factor, (1 - self._pairs) * min(factor, scale) + self._pairs * scale**2)

    def _of_model(self, scale: float) -> float:
        """Between the trials, or along the nearest two."""
        points = self._points
        if not points:
            return 1 + (scale - 1) * self._bulk_share
        at = min(max(1, sum(each < scale for each, _ in points)), len(points) - 1)
        (first, before), (last, after) = points[at - 1 : at + 1]
        factor = before + (after - before) * (scale - first) / (last - first)
        if scale > last:  # a sample's share of fixed costs still falls, but not for ever
            return max(factor, after * (1 + (scale / last - 1) / 2))
        return min(max(factor, before * scale / first), before) if scale < first else factor


def _steadied(trials: Sequence[Trial]) -> list[tuple[float, float]]:
    """Each scale's time over that of the script's batch. More samples never take less."""
    times = {trial.scale: trial.ms for trial in trials if trial.ms}
    if 1 not in times or len(times) < 2:
        return []

    def at(scale: float) -> float:
        on_the_way = [ms for each, ms in times.items() if min(1, scale) <= each <= max(1, scale)]
        return max(on_the_way) if scale > 1 else min(on_the_way)

    return [(scale, at(scale) / times[1]) for scale in sorted(times)]
