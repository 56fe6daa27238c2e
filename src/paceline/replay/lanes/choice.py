"""Decide whether a tape gets lanes, and how it fits the pool that it is captured in."""

import itertools
from collections.abc import Sequence
from typing import Any

from paceline.replay import guesses
from paceline.replay.backends import pools, trial
from paceline.replay.lanes import branches, plan
from paceline.replay.lanes.plan import Plan
from paceline.replay.tape import Tape, numbers_first

_WIDTHS = (8, 4, 2)
_NEARLY = 0.8  # fewer lanes that promise this share of the overlap will do: each costs over 20 MB
_FEWEST_KERNELS = 12
_PROMISING = 1.07  # by the plan's rough costs
_SAMPLED_KERNELS = 1000  # a longer tape is judged by its beginning
_MARGIN = 1.03
_MOST_UNDONE = 256 << 20
_SPARE, _SHARE = 128 << 20, 0.25  # the memory that lanes may add to a tape's


class Choice:
    """For one tape. Without `is_timed`, any tape that has branches gets lanes."""

    def __init__(self, tape: Tape, is_timed: bool) -> None:
        self.tape = numbers_first(tape)
        self._is_timed = is_timed
        self._is_decided = False
        self._plan: Plan | None = None
        self._peak = 0

    def decide(self, inputs: Sequence[Any], resident: Sequence[bool]) -> None:
        if self._is_decided:
            return
        self._is_decided, self._peak = True, self.tape.peak_bytes()
        wide = self._widest()
        if wide is None:
            return
        try:
            if not self._is_timed or self._is_faster(len(wide.peaks), inputs, resident):
                self._plan = wide
        except Exception:  # the capture in series will meet the same trouble, if it is real
            self._plan = None
        if self._is_timed:
            pools.empty_cache()  # the trials' pools

    def give_up(self) -> None:
        self._plan = None

    def plan_for(self, pool: pools.Pool) -> Plan | None:
        """None is the first lane alone. A pool's free memory belongs to particular lanes."""
        if self._plan is not None and self._fits(self._plan.peaks, pool.room):
            return self._plan
        if self._fits([self._peak], pool.room):
            return None
        return plan.in_series(self.tape, pool.room)

    def note_room(self, pool: pools.Pool, used: Plan | None) -> None:
        pool.room = _joined([self._peak] if used is None else used.peaks, pool.room)

    def _fits(self, peaks: Sequence[int], room: Sequence[int]) -> bool:
        least = max(self._peak, sum(room))
        return not pools.is_much(sum(_joined(peaks, room)) - least, least)

    def _widest(self) -> Plan | None:
        tape = self.tape
        on_host = {slot for slot, v in enumerate(tape.values) if not v or v.device != tape.gpu}
        if (
            sum(not op.is_view and on_host.isdisjoint(op.reads) for op in tape.ops)
            < _FEWEST_KERNELS
        ):
            return None
        sample = branches.parted(tape.beginning(_SAMPLED_KERNELS))
        overlaps = {width: plan.side_by_side(sample, width).overlap for width in _WIDTHS}
        if max(overlaps.values()) < _PROMISING:
            return None
        enough = min(w for w in _WIDTHS if overlaps[w] >= _NEARLY * max(overlaps.values()))
        tape = branches.parted(tape)
        plans = (plan.side_by_side(tape, width) for width in _WIDTHS if width <= enough)
        return next((each for each in plans if self._is_lean(sum(each.peaks) - self._peak)), None)

    def _is_lean(self, extra: int) -> bool:
        return extra <= _SPARE + _SHARE * self._peak

    def _is_faster(self, width: int, inputs: Sequence[Any], resident: Sequence[bool]) -> bool:
        sample = guesses.before_any(self.tape).beginning(_SAMPLED_KERNELS)
        if sample.written_bytes > _MOST_UNDONE:
            return False
        wide = plan.side_by_side(branches.parted(sample), width)
        alone = trial.timed(sample, inputs, resident)
        together = trial.timed(wide.tape, inputs, resident, wide)
        is_lean = self._is_lean(together.reserved - alone.reserved)
        return is_lean and together.seconds * _MARGIN < alone.seconds


def _joined(peaks: Sequence[int], room: Sequence[int]) -> list[int]:
    return list(map(max, itertools.zip_longest(peaks, room, fillvalue=0)))
