"""The GPU memory of graphs.

Graphs own no memory; they only run in a pool. All whose results are copied out at once share one
*scratch* pool. A call that keeps activations *leases* a pool until its backward pass, and any graph
may use that pool afterwards. So graphs need about as much memory as the calls alive at one time.
"""

import gc
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from paceline.replay import compat

_MIB = 1 << 20
LARGE, _SLIGHT = 256 * _MIB, 32 * _MIB
_SPARE = 512 * _MIB  # what graphs may hold beyond plain Python's need, with a share of their size
_SHARE = 0.2
_FULLEST = 0.9  # the rest of the card is left for what the script allocates between regions
_CALM_CALLS = _HABIT_CALLS = 16
_RECAPTURE_SECONDS, _RECAPTURE_SHARE = 15.0, 0.03


class Lease:
    """While this lives, no graph runs in its pool."""

    def __init__(self, pool: "Pool") -> None:
        self.pool = pool
        pool.lease = weakref.ref(self)


class Pool:
    def __init__(self, device: int) -> None:
        self.device = device
        self.handle = torch.cuda.graph_pool_handle()
        self.lease: weakref.ref[Lease] | None = None
        self.reserved = 0
        self.needed = 0  # the most that one call has kept here
        self.anchor: Any = None  # torch cannot reuse a pool whose graphs have all gone
        self.programs: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]
        self.programs = weakref.WeakKeyDictionary()

    def is_idle(self) -> bool:
        return self.lease is None or self.lease() is None


class Stream:
    """The pools of one stream. Its order alone keeps graphs that share memory apart."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.scratch = Pool(device)
        self.leasable: list[Pool] = []

    def find(self, owner: Any, key: Hashable, leases: bool) -> tuple[Pool, Any] | None:
        for pool in self.leasable if leases else [self.scratch]:
            if pool.is_idle() and (program := pool.programs.get(owner, {}).get(key)) is not None:
                return pool, program
        return None

    def count(self, owner: Any) -> int:
        return sum(len(pool.programs.get(owner, ())) for pool in (self.scratch, *self.leasable))

    def spare(self, needed: int) -> Pool | None:
        """A pool for a call that keeps `needed` bytes, unless one more would waste too much."""
        idle = [pool for pool in self.leasable if pool.is_idle()]
        if idle:
            return min(idle, key=lambda pool: abs(pool.needed - needed))
        total = sum(pool.needed for pool in self.leasable)
        if sum(pool.reserved for pool in self.leasable) - total > _SPARE + _SHARE * total:
            return None
        self.leasable.append(Pool(self.device))
        return self.leasable[-1]


class Habit:
    """Tells what happens now and then from what happens at every step."""

    def __init__(self) -> None:
        self._last = -_HABIT_CALLS - 1

    def is_rare(self) -> bool:
        since, self._last = _calls - self._last, _calls
        return since > _HABIT_CALLS


_streams: dict[tuple[int, int], Stream] = {}
_warming: dict[int, int] = {}  # by owner: when it last ran a large call as written
_calls = 0
_started = time.perf_counter()
_recapture_seconds = 0.0
_observing = False
_emptying = Habit()
empty_cache = torch.cuda.empty_cache
capturing = False
script_has_graphs = False


def of(device: int) -> Stream:
    global _observing
    if not _observing:
        _observing = True
        compat.on_out_of_memory(_on_out_of_memory)
    key = (device, compat.current_stream(device))
    if key not in _streams:
        _streams[key] = Stream(device)
    return _streams[key]


def _pools() -> Iterator[Pool]:
    for stream in _streams.values():
        yield from (stream.scratch, *stream.leasable)


def _on_out_of_memory(*details: Any) -> None:
    """Too late for that allocation, but a script that tries again finds the memory free."""
    release(at_once=False)


def count_call() -> None:
    global _calls
    _calls += 1


def release(everything: bool = True, at_once: bool = True) -> bool:
    """Free the idle pools, or only those without graphs. Their tapes can be captured again."""

    def goes(pool: Pool) -> bool:
        return pool.anchor is not None and (not pool.programs or (everything and pool.is_idle()))

    if capturing or not any(map(goes, _pools())):
        return False
    for stream in _streams.values():
        stream.leasable = [pool for pool in stream.leasable if not goes(pool)]
        if goes(stream.scratch):
            stream.scratch = Pool(stream.device)
    if at_once:
        empty_cache()
    return True


def with_room(allocate: Callable[[], None]) -> None:
    """Call it, and if memory runs out call it again: the idle pools have been freed by then."""
    try:
        allocate()
    except torch.OutOfMemoryError:
        allocate()


def forget(owner: Any) -> None:
    """Free the graphs of one tape, and the pools that only they used."""
    for pool in _pools():
        pool.programs.pop(owner, None)
        del pool  # or it could not be freed
    release(everything=False)


def discard(pool: Pool) -> None:
    for stream in _streams.values():
        stream.leasable = [other for other in stream.leasable if other is not pool]
        if stream.scratch is pool:
            stream.scratch = Pool(stream.device)


def make_room(expected: int, warming: int | None, is_rare: bool) -> None:
    """Before a call runs as written and needs about `expected` bytes outside the pools."""
    if expected >= LARGE and warming is not None:
        _warming[warming] = _calls
    if not _streams or (expected < LARGE and warming is None):
        return
    held, cost = _idle_bytes_and_seconds()
    is_wasteful = is_rare and _is_much(expected, held) and _can_afford(cost)
    # A call that is new may need far more than expected, so on a tight card it gets everything.
    feared = expected if warming is None else max(expected, held)
    if held and (is_wasteful or not all(has_room(device, feared) for device, _ in _streams)):
        _evict(cost)


def make_way(expected: int) -> None:
    """Before a call that runs as written only to be checked, and so must not raise the peak."""
    if (cost := way_seconds(expected)) and _can_afford(cost):
        _evict(cost)


def _evict(seconds: float) -> None:
    global _recapture_seconds
    _recapture_seconds += seconds
    release()


def way_seconds(expected: int) -> float:
    return _idle_bytes_and_seconds()[1] if expected > _SLIGHT else 0.0


def eviction_seconds(expected: int) -> float:
    if expected < LARGE:
        return 0.0
    held, cost = _idle_bytes_and_seconds()
    return cost if _is_much(expected, held) else 0.0


def _is_much(expected: int, held: int) -> bool:
    return expected > _SPARE + _SHARE * held


def _can_afford(seconds: float) -> bool:
    allowed = _RECAPTURE_SECONDS + _RECAPTURE_SHARE * (time.perf_counter() - _started)
    return _recapture_seconds + seconds <= allowed


def is_thrashing() -> bool:
    """Whether graphs have had to make way so often that there should be no more for now."""
    return not _can_afford(0)


def empty_cache_for_script() -> None:
    """A script that does this now and then wants its memory back; at every step, it is a habit."""
    if _emptying.is_rare():
        make_room(_idle_bytes_and_seconds()[0], None, is_rare=True)
    empty_cache()


def _idle_bytes_and_seconds() -> tuple[int, float]:
    idle = [pool for pool in _pools() if pool.is_idle()]
    programs = [p for pool in idle for by_key in pool.programs.values() for p in by_key.values()]
    return sum(pool.reserved for pool in idle), sum(program.seconds for program in programs)


def reset() -> None:
    _warming.clear()
    release()


def is_calm(needed: int, owner: int) -> bool:
    """A large capture waits while another large region warms up, which would only undo it."""
    for identity in [i for i, when in _warming.items() if _calls - when > _CALM_CALLS]:
        del _warming[identity]
    has_pool = any(pool.is_idle() and pool.reserved >= LARGE for pool in _pools())
    return needed < LARGE or has_pool or not _warming.keys() - {owner}


def has_room(device: int, extra: int = 0, reusing_idle: bool = False) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    usable = min(free + torch.cuda.memory_reserved(device), allowed)
    pools = (pool for pool in _pools() if not (reusing_idle and pool.is_idle()))
    held = sum(pool.reserved for pool in pools if pool.device == device)
    return bool(held + torch.cuda.memory_allocated(device) + extra <= _FULLEST * usable)


def drop_cache(device: int) -> None:
    """Return the memory that calls run as written left cached, before a pool takes as much."""
    held = sum(pool.reserved for pool in _pools() if pool.device == device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) - held
    if cached > LARGE // 4:
        empty_cache()


def look_for_script_graphs() -> None:
    """Graphs that exist before Paceline starts are the script's."""
    global script_has_graphs
    if torch.cuda.is_initialized() and not _streams:
        script_has_graphs |= any(type(obj) is torch.cuda.CUDAGraph for obj in gc.get_objects())
