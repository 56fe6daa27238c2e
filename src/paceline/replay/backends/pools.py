"""The GPU memory of graphs.

Graphs own no memory; they only run in a pool. All whose results are copied out at once share one
*scratch* pool. A call that keeps activations *leases* a pool until its backward pass, and any graph
may use that pool afterwards. So graphs need about as much memory as the calls alive at one time.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from paceline.replay import compat

LARGE = 256 << 20
_SPARE = 512 << 20  # what graphs may hold beyond plain Python's need, with a share of their size
_SHARE = 0.2
_FULLEST = 0.9  # the rest of the card is left for what the script allocates between regions


class Lease:
    """While this lives, no graph runs in its pool."""

    def __init__(self, pool: "Pool") -> None:
        self.pool = pool
        pool.lease, pool.used_at = weakref.ref(self), calls


class Pool:
    def __init__(self, device: int) -> None:
        self.device = device
        self.handle = torch.cuda.graph_pool_handle()
        self.lease: weakref.ref[Lease] | None = None
        self.used_at = calls
        self.reserved = 0
        self.needed = 0  # the most that one call has kept here
        self.room: list[int] = []  # the most that any tape has held here, on each lane
        self.anchor: Any = None  # torch cannot reuse a pool whose graphs have all gone
        self.programs: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]
        self.programs = weakref.WeakKeyDictionary()

    def is_idle(self, unused_for: int = 0) -> bool:
        """Whether no call holds it, and none of the last `unused_for` calls ran in it."""
        return (self.lease is None or self.lease() is None) and calls - self.used_at >= unused_for

    def capture_seconds(self) -> float:
        return sum(p.seconds for by_key in self.programs.values() for p in by_key.values())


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
        if is_much(sum(pool.reserved for pool in self.leasable) - total, total):
            return None
        self.leasable.append(Pool(self.device))
        return self.leasable[-1]


_streams: dict[tuple[int, int], Stream] = {}
_capture_locks: dict[int, threading.RLock] = {}
_observing = False
calls = 0  # of regions that are inside no other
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


def capture_lock(device: int) -> threading.RLock:
    """Held throughout a capture on that GPU."""
    return _capture_locks.setdefault(device, threading.RLock())


def _pools() -> Iterator[Pool]:
    for stream in _streams.values():
        yield from (stream.scratch, *stream.leasable)


def _on_out_of_memory(*details: Any) -> None:
    """Too late for that allocation, but a script that tries again finds the memory free."""
    release(at_once=False)


def count_call() -> None:
    global calls
    calls += 1


def is_much(extra: int, held: int) -> bool:
    return extra > _SPARE + _SHARE * held


def idle(unused_for: int = 0) -> list[Pool]:
    return [pool for pool in _pools() if pool.is_idle(unused_for)]


def devices() -> set[int]:
    return {device for device, _ in _streams}


def release(everything: bool = True, at_once: bool = True, unused_for: int = 0) -> bool:
    """Free the idle pools, or only those without graphs. Their tapes can be captured again."""

    def goes(pool: Pool) -> bool:
        is_spare = everything and pool.is_idle(unused_for)
        return pool.anchor is not None and (is_spare or not pool.programs)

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


def has_room(device: int, extra: int = 0, reusing_idle: bool = False) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    allocated, reserved = _usage(device)
    usable = min(free + reserved, allowed)
    pools = (pool for pool in _pools() if not (reusing_idle and pool.is_idle()))
    held = sum(pool.reserved for pool in pools if pool.device == device)
    return bool(held + allocated + extra <= _FULLEST * usable)


def _usage(device: int) -> tuple[int, int]:
    """The bytes allocated and reserved. Torch's own functions flatten all statistics for each."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]


def below_peak(device: int) -> int:
    """The bytes that could be allocated now without raising the process's peak."""
    drop_cache(device)
    return torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)


def drop_cache(device: int) -> None:
    """Return the memory that calls run as written left cached, before a pool takes as much."""
    held = sum(pool.reserved for pool in _pools() if pool.device == device)
    allocated, reserved = _usage(device)
    if reserved - allocated - held > LARGE // 4:
        empty_cache()


def look_for_script_graphs() -> None:
    """Graphs that exist before Paceline starts are the script's."""
    global script_has_graphs
    if torch.cuda.is_initialized() and not _streams:
        script_has_graphs |= any(type(obj) is torch.cuda.CUDAGraph for obj in gc.get_objects())
