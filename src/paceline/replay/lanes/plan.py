"""Give each operation of a tape a lane, and say when each block of memory may be used again.

Operations are issued in the tape's order, so random numbers are drawn as ever. Torch's allocator
hands a freed block only to the stream that allocated it. A block is therefore freed once that lane
has waited for every operation that used it, and a lane that holds too much is made to wait.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paceline.replay.memory import Memory
from paceline.replay.tape import Op, Tape

# A rough cost of a kernel. It only steers the choice of lanes.
_LAUNCH_SECONDS, _BYTES_A_SECOND = 3e-6, 1.5e12
_HELD_BACK = 48 << 20  # bytes that are dead, and that a lane has not yet freed
# cuBLAS takes a workspace of up to 32 MiB for each stream that calls it.
_BLAS_LANES = 3
_HEAVY_SECONDS, _HEAVY_LANES = 2e-5, 2  # such a kernel fills the GPU, and its lane's memory
_BLAS = frozenset("mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation".split())


class Step(NamedTuple):
    lane: int
    waits: tuple[int, ...]  # earlier operations on other lanes
    frees: tuple[int, ...]  # blocks that the lane gets back after those waits


@dataclass(frozen=True)
class Plan:
    tape: Tape
    memory: Memory
    steps: list[Step | None]  # None for a view
    peaks: list[int]  # the most bytes that each lane holds at once
    overlap: float  # how many times faster than in series, by the rough costs


def side_by_side(tape: Tape, width: int) -> Plan:
    planner = _Planner(tape, width)
    return planner.plan(planner.least_delaying)


def in_series(tape: Tape, room: Sequence[int]) -> Plan:
    """One kernel after another, filling the `room` that a pool has on each lane in turn."""
    planner, lane, last = _Planner(tape, len(room)), 0, None

    def fill(index: int, after: set[int]) -> int:
        nonlocal lane, last
        while lane + 1 < len(room) and planner.live[lane] + planner.new_bytes(index) > room[lane]:
            lane += 1
        if last is not None:
            after.add(last)
        last = index
        return lane

    return planner.plan(fill)


def seconds(tape: Tape, op: Op) -> float:
    values = (tape.values[slot] for slot in (*op.reads, *op.outs) if slot is not None)
    return _LAUNCH_SECONDS + sum(value.nbytes for value in values if value) / _BYTES_A_SECOND


class _Planner:
    """A *clock* has, for each lane, the last of its operations that is known to be complete."""

    def __init__(self, tape: Tape, width: int) -> None:
        self._tape, self._memory, self._width = tape, Memory(tape), width
        self.live, self._peaks = [0] * width, [0] * width
        self._lane: dict[int, int] = {}  # by operation, as the next two are
        self._clock: dict[int, list[int]] = {}
        self._end: dict[int, float] = {-1: 0.0}
        self._tail = [-1] * width
        self._cost = 0.0  # of the operation being placed
        self._home: dict[int, int] = {}  # the lane that allocated each block
        self._users: dict[int, dict[int, int]] = collections.defaultdict(dict)  # last, by lane
        self._dead: list[list[int]] = [[] for _ in range(width)]
        # Inputs take none of a lane's bytes, and are simply held to the end.
        self._bytes = {
            b: tape.tensor(b).nbytes for op in tape.ops for b in self._memory.made_by(op)
        }

    def plan(self, choose: Callable[[int, set[int]], int]) -> Plan:
        tape, steps, work = self._tape, [], 0.0
        dying = collections.defaultdict(list)
        for block, index in self._memory.last_uses().items():
            if self._bytes.get(block):
                dying[index].append(block)
        for index, after in enumerate(self._memory.dependencies()):
            step, op = None, tape.ops[index]
            if not op.is_view:
                self._cost = seconds(tape, op)
                work += self._cost
                step = self._place(index, choose(index, after), after)
            steps.append(step)
            for block in dying[index]:
                self._dead[self._home[block]].append(block)
        return Plan(tape, self._memory, steps, self._peaks, work / (max(self._end.values()) or 1))

    def least_delaying(self, index: int, after: set[int]) -> int:
        """A lane whose work it has to follow anyway, or else the one that is free soonest."""
        most = _BLAS_LANES if self._tape.ops[index].name in _BLAS else self._width
        lanes = range(min(self._width, _HEAVY_LANES if self._cost > _HEAVY_SECONDS else most))
        ends = [self._end[tail] for tail in self._tail]
        if direct := [lane for lane in lanes if self._tail[lane] in after]:
            return max(direct, key=ends.__getitem__)
        known = self._merged(after)
        behind = [lane for lane in lanes if 0 <= self._tail[lane] <= known[lane]]
        if behind:
            return min(behind, key=self.live.__getitem__)
        return min(lanes, key=ends.__getitem__)

    def new_bytes(self, index: int) -> int:
        return self._total(self._memory.made_by(self._tape.ops[index]))

    def _total(self, blocks: Iterable[int]) -> int:
        return sum(map(self._bytes.__getitem__, blocks))

    def _merged(self, indices: Iterable[int]) -> list[int]:
        clocks = [self._clock[index] for index in indices if index >= 0]
        return list(map(max, zip([-1] * self._width, *clocks, strict=True)))

    def _place(self, index: int, lane: int, after: set[int]) -> Step:
        op, tail = self._tape.ops[index], self._tail[lane]
        excess = self._total(self._dead[lane]) - _HELD_BACK
        for block in self._dead[lane]:
            if excess <= 0:
                break
            after.update(self._users[block].values())
            excess -= self._bytes[block]
        waits, known = [], self._merged([tail])
        for earlier in sorted(after, reverse=True):
            if earlier > known[self._lane[earlier]]:
                waits.append(earlier)
                known = list(map(max, known, self._clock[earlier]))
        frees = self._free(lane, known)

        known[lane] = self._tail[lane] = index
        self._lane[index], self._clock[index] = lane, known
        self._end[index] = self._cost + max(self._end[earlier] for earlier in (tail, *waits))
        self._home.update(dict.fromkeys(self._memory.made_by(op), lane))
        for block in self._memory.blocks((*op.reads, *op.outs)):
            self._users[block][lane] = index
        self.live[lane] += self.new_bytes(index)
        self._peaks[lane] = max(self._peaks[lane], self.live[lane])
        return Step(lane, tuple(waits), frees)

    def _free(self, lane: int, known: list[int]) -> tuple[int, ...]:
        freed: list[int] = []
        kept: list[int] = []
        for block in self._dead[lane]:
            for on, user in self._users[block].items():
                if user > known[on]:
                    kept.append(block)
                    break
            else:
                freed.append(block)
        self._dead[lane] = kept
        self.live[lane] -= self._total(freed)
        return tuple(freed)
