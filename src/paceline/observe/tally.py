"""Sum one phase's steps in bounded memory, with its warm-up set apart."""

import copy
import dataclasses
import math
import statistics
from collections import Counter

from paceline.observe import sites
from paceline.observe.backlog import LapSums
from paceline.observe.record import COMPUTE, Cost, Kind, Phase, once_ms
from paceline.observe.sizing.record import Sizing
from paceline.observe.steps import Key, Step, Wait

_OPENING = 32  # steps that are kept whole, since warm-up shows only against later ones
_MOST_COSTS = 400
_MOST_WAITS = 512
_ENOUGH_GLIMPSES = 4  # to divide a gap by its own samples, and not by those of all its like
_FIRST_SAMPLED_STEPS = 12
_LONG = " (long)"  # a gap that held more than it usually does, which is pooled apart
_OVERFLOW: Key = ("unplaced", None, "")


class Costs:
    def __init__(self) -> None:
        self._costs: dict[Key, Cost] = {}
        self._glimpses: dict[Key, Counter[Key]] = {}  # by gap
        self._least: dict[Key, float] = {}  # that each gap has taken
        self._steps = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._costs

    def add(self, step: Step) -> None:
        costs, calls = self._costs, step.calls
        self._steps += 1
        for key, seconds in self.placed(step, remember=True).items():
            cost = costs.get(key) or self._open(key)
            ms = 1000 * seconds
            cost.calls += calls.get(key, 0)
            cost.steps += 1
            cost.ms += ms
            if ms > cost.second_ms:
                cost.second_ms, cost.worst_ms = min(ms, cost.worst_ms), max(ms, cost.worst_ms)

    def placed(self, step: Step, remember: bool = False) -> dict[Key, float]:
        """The step's time, with each long gap divided among its lines and the rest "unplaced"."""
        seen: dict[Key, list[Key]] = {}
        for gap, line in step.glimpses:
            seen.setdefault(gap, []).append(line)
        placed: dict[Key, float] = {}
        for key, seconds in step.spent.items():
            if key[0] != "script":
                placed[key] = placed.get(key, 0.0) + seconds
                continue
            least = self._least.get(key, math.inf)
            if seconds < least and (key in self._least or len(self._least) < _MOST_COSTS):
                self._least[key] = seconds
            is_long = seconds > 0.002 + 3 * least
            pool: Key = ("unplaced", key[1], key[2] + _LONG if is_long else key[2])
            lines = seen.get(key, ())
            if lines and remember and (pool in self._glimpses or len(self._glimpses) < _MOST_COSTS):
                counts = self._glimpses.setdefault(pool, Counter())
                counts.update(line for line in lines if line in counts or len(counts) < 32)
            if len(lines) < _ENOUGH_GLIMPSES:
                placed[pool] = seconds
                continue
            for line in lines:
                placed[line] = placed.get(line, 0.0) + seconds / len(lines)
        return placed

    def wants_glimpses(self, whole_ms: float) -> bool:
        """Whether a gap that matters has had too few. The window divides the usual ones too."""
        for key, cost in self._costs.items():
            if key[0] != "unplaced" or key == _OVERFLOW or cost.steps < 2:
                continue
            least_share = 0.02 if key[2].endswith(_LONG) else 0.1
            wanted = 24 * math.log2(2 + cost.ms / 1000)  # more as it goes on, in case it changes
            seen = self._glimpses.get(key, Counter()).total()
            if cost.ms > least_share * whole_ms and seen < wanted:
                return True
        return False

    def _open(self, key: Key) -> Cost:
        if len(self._costs) >= _MOST_COSTS:
            key = _OVERFLOW
        return self._costs.setdefault(key, Cost(key[0], sites.site(key[1]), key[2]))

    def listed(self) -> list[Cost]:
        costs = {key: copy.copy(cost) for key, cost in self._costs.items()}
        for gap, counts in self._glimpses.items():
            if gap not in costs:
                continue
            whole, total = costs.pop(gap), counts.total()
            # An outlier without samples was a stall of the whole process, and is no line's.
            stall = once_ms(whole.worst_ms, whole.second_ms) if whole.steps > 1 else 0.0
            if stall:
                costs[gap] = dataclasses.replace(whole, steps=1, ms=stall, worst_ms=stall)
                costs[gap].second_ms = 0.0
            for line, count in counts.items():
                cost = costs.setdefault(line, Cost(line[0], sites.site(line[1]), line[2]))
                cost.ms += (whole.ms - stall) * count / total
                cost.steps = min(self._steps, cost.steps + whole.steps)
                worst = [cost.worst_ms, cost.second_ms, whole.second_ms * count / total]
                worst.append((whole.worst_ms - stall) * count / total)
                cost.second_ms, cost.worst_ms = sorted(worst)[-2:]
        return sorted(costs.values(), key=lambda cost: -cost.ms)


class Tally:
    def __init__(self, kind: Kind, shapes: tuple[tuple[int, ...], ...]) -> None:
        self.kind, self.shapes = kind, shapes
        self.steps = 0
        self.usual_steps = 0  # with `shapes`
        self.own_ms = 0.0  # Paceline's, between steps
        self.costs = Costs()
        self.sizing: Sizing | None = None
        self._phase = Phase(kind)
        self._opening: list[Step] | None = []
        self._batches: Counter[int] = Counter()
        self._waits: dict[int, Wait] = {}
        self._waits_below = 2**32
        self._laps = LapSums()

    @property
    def is_uniform(self) -> bool:
        return 2 * self.usual_steps > self.steps

    @property
    def steady_steps(self) -> int:
        if self._opening is None:
            return self._phase.steady_steps
        return sum(not step.profiled for step in self._opening[_warm_up(self._opening) :])

    def add(self, step: Step) -> None:
        self.steps += 1
        self.usual_steps += tuple(step.shapes) == self.shapes
        if self._opening is None:
            self._fold(step)
            return
        self._opening.append(step)
        if len(self._opening) == _OPENING:
            self._settle(self._opening)

    def waits_for_input(self) -> bool:
        phase = self.phase()
        waiting = sum(cost.ms for cost in phase.costs if cost.activity == "input")
        return waiting > 0.1 * phase.steady_ms

    def wants_glimpses(self) -> bool:
        if self.steps < _FIRST_SAMPLED_STEPS:
            return True
        tally = self.settled()
        return tally.costs.wants_glimpses(tally._phase.steady_ms)

    def settled(self) -> "Tally":
        """This tally, or a copy that has judged the warm-up by the steps so far."""
        if self._opening is None:
            return self
        trial = Tally(self.kind, self.shapes)
        trial._settle(self._opening)
        return trial

    def phase(self) -> Phase:
        tally = self.settled()
        phase = dataclasses.replace(tally._phase, costs=tally.costs.listed(), sizing=self.sizing)
        phase.profiled_ms += self.own_ms
        phase.gpu_clock = tally._laps.clock()
        phase.waits = {at: wait.ms for at, wait in tally._waits.items() if not wait.outstanding}
        phase.batch = max(tally._batches, key=tally._batches.__getitem__, default=0)
        if self.is_uniform:
            phase.shape = list(max((shape[1:] for shape in self.shapes), key=_size, default=()))
        return phase

    def _settle(self, opening: list[Step]) -> None:
        self._opening, warm, costs = None, _warm_up(opening), Costs()
        for step in opening[:warm]:
            if step.profiled:
                self._fold(step)
            else:
                costs.add(step)
                self._phase.warm_steps += 1
                self._phase.warm_ms += _ms(step)
        self._phase.warm_costs = costs.listed()[:24]
        for step in opening[warm:]:
            self._fold(step)

    def _fold(self, step: Step) -> None:
        phase = self._phase
        if step.epoch_batches and step.batches and not step.exhausted:
            phase.steps_per_epoch = -(-step.epoch_batches // step.batches)
        if step.profiled:
            phase.profiled_steps += 1
            phase.profiled_ms += _ms(step)
            return
        if step.wait is not None:
            self._keep_wait(phase.steps, step.wait)
        if step.lap is not None:
            self._laps.add(step.lap)
        self.costs.add(step)
        phase.steady_steps += 1
        phase.steady_ms += _ms(step)
        phase.steady_samples += step.samples
        if step.samples in self._batches or len(self._batches) < 256:
            self._batches[step.samples] += 1
        if step.fresh:
            phase.fresh_steps += 1
            phase.fresh_ms += _computing_ms(step)
        else:
            phase.known_steps += 1
            phase.known_ms += _computing_ms(step)
        phase.updates += step.updates
        phase.synced_passes += step.synced_passes
        if step.extra_passes:
            phase.extra_passes += step.extra_passes
            phase.extra_site = sites.site(step.extra_site)

    def _keep_wait(self, at: int, wait: Wait) -> None:
        """Every rank keeps the same steps, and no period of the script's can hide among them."""
        if _scattered(at) < self._waits_below:
            self._waits[at] = wait
        if len(self._waits) > _MOST_WAITS:
            below = self._waits_below = self._waits_below // 2
            self._waits = {at: wait for at, wait in self._waits.items() if _scattered(at) < below}


def _scattered(number: int) -> int:
    return number * 2654435769 % 2**32  # the golden ratio


def _size(shape: tuple[int, ...]) -> tuple[int, int]:
    return len(shape), sum(shape)


def _ms(step: Step) -> float:
    return 1000 * sum(step.spent.values())


def _computing_ms(step: Step) -> float:
    return 1000 * sum(seconds for key, seconds in step.spent.items() if key[0] in COMPUTE)


def _warm_up(steps: list[Step]) -> int:
    """The first step, the slow ones that follow it, and any early one that computed for long."""
    later = [step for step in steps[len(steps) // 2 :] if not step.profiled]
    if len(steps) < 3 or not later:
        return min(1, len(steps))
    usual = statistics.median(map(_ms, later))
    computing = statistics.median(map(_computing_ms, later))
    count = 1
    for at, step in enumerate(steps[1 : len(steps) // 2], start=1):
        if step.profiled:
            continue
        # Compilers and replay set up at a second or later call, among quick ones.
        sets_up = not step.fresh and _computing_ms(step) > 3 * computing + max(usual, 50)
        if sets_up or (at == count and _ms(step) > 1.5 * usual):
            count = at + 1
    return count
