"""When idle graphs give up their memory for a call that runs as written.

Such a call cannot use the pools, so its memory comes on top of theirs. Freeing them costs the time
to capture their tapes again, which is drawn from a budget. The few calls that set up or check a
replay draw first on what replay has saved, since they come epochs apart and each frees anew.
"""

import time
from typing import NamedTuple

from paceline.replay.backends import pools

_SLIGHT = 32 << 20
_RECENT_CALLS = 16
_HABIT_REPEATS = 2  # one may be chance, such as the short last batches of two loaders
_STALE_CALLS = 8  # two or three steps of a plain loop
_RECAPTURE_SECONDS, _RECAPTURE_SHARE = 15.0, 0.03
_SET_UP_SHARE = 0.25  # of the time that replay has saved
_QUICK_SECONDS = 2.0
_TRIAL_COPIES = 2  # of a tape's memory: tuning keeps the usual results beside the new ones


class Habit:
    """Tells what happens now and then from what happens at every step."""

    def __init__(self) -> None:
        self._last = -_RECENT_CALLS - 1
        self._size = 0
        self._repeats = 0

    def is_rare(self, size: int = 0) -> bool:
        """Something far larger than the recent ones, as after a short last batch, is rare too."""
        since, self._last = pools.calls - self._last, pools.calls
        usual = self._size if since <= _RECENT_CALLS else -1
        self._size = max(size, usual)
        self._repeats = 0 if size > 2 * usual else self._repeats + 1
        return self._repeats < _HABIT_REPEATS


class _Idle(NamedTuple):
    nbytes: int
    seconds: float  # to capture their graphs again


_warming: dict[int, int] = {}  # by owner: when it last ran a large call as written
_started = time.perf_counter()
_recapture_seconds = 0.0
_earned_seconds = 0.0
_emptying = Habit()


def credit(saved: float) -> None:
    global _earned_seconds
    _earned_seconds += _SET_UP_SHARE * saved


def make_room(expected: int, warming: int | None, is_rare: bool, sets_up: bool = False) -> None:
    """Before a call runs as written and needs about `expected` bytes outside the pools."""
    is_large = expected >= pools.LARGE
    if is_large and warming is not None:
        _warming[warming] = pools.calls
    if not is_large and warming is None:
        return
    held = _idle().nbytes
    if not held:
        return
    # A call that is new may need far more than expected, so on a tight card it gets everything.
    feared = expected if warming is None else max(expected, held)
    if not all(pools.has_room(device, feared) for device in pools.devices()):
        _evict()
    elif is_rare and is_large:
        # A call that adds little still need not add it to graphs that another phase left behind.
        _evict_if_affordable(sets_up, 0 if pools.is_much(expected, held) else _STALE_CALLS)


def make_way(expected: int) -> None:
    """Before a call that runs as written only to be checked, and so must not raise the peak."""
    if expected > _SLIGHT:
        _evict_if_affordable(spends_earnings=True)


def make_way_for_tuning(needed: int, device: int) -> None:
    """A tape is tuned once, for seconds, so graphs that are quickly made again may go for it."""
    would_peak = needed >= pools.LARGE and _TRIAL_COPIES * needed > pools.below_peak(device)
    if would_peak and _idle().seconds <= _QUICK_SECONDS:
        pools.release()


def way_seconds(expected: int) -> float:
    return _idle().seconds if expected > _SLIGHT else 0.0


def room_seconds(expected: int) -> float:
    if expected < pools.LARGE:
        return 0.0
    idle = _idle()
    return idle.seconds if pools.is_much(expected, idle.nbytes) else 0.0


def empty_cache_for_script() -> None:
    """A script that does this now and then wants its memory back; at every step, it is a habit."""
    if _emptying.is_rare():
        make_room(_idle().nbytes, None, is_rare=True)
    pools.empty_cache()


def is_thrashing() -> bool:
    """Whether graphs have had to make way so often that there should be no more for now."""
    return not _can_afford(0)


def is_calm(needed: int, owner: int) -> bool:
    """A large capture waits while another large region warms up, which would only undo it."""
    for identity in [i for i, when in _warming.items() if pools.calls - when > _RECENT_CALLS]:
        del _warming[identity]
    has_pool = any(pool.reserved >= pools.LARGE for pool in pools.idle())
    return needed < pools.LARGE or has_pool or not _warming.keys() - {owner}


def reset() -> None:
    _warming.clear()
    pools.release()


def _idle(unused_for: int = 0) -> _Idle:
    idle = pools.idle(unused_for)
    return _Idle(sum(pool.reserved for pool in idle), sum(pool.capture_seconds() for pool in idle))


def _can_afford(seconds: float) -> bool:
    allowed = _RECAPTURE_SECONDS + _RECAPTURE_SHARE * (time.perf_counter() - _started)
    return _recapture_seconds + seconds <= allowed


def _evict_if_affordable(spends_earnings: bool, unused_for: int = 0) -> None:
    global _earned_seconds
    seconds = _idle(unused_for).seconds
    paid = min(seconds, _earned_seconds) if spends_earnings else 0.0
    if (spends_earnings and paid == seconds) or _can_afford(seconds - paid):
        _earned_seconds -= paid
        _evict(unused_for, paid)


def _evict(unused_for: int = 0, paid: float = 0.0) -> None:
    global _recapture_seconds
    _recapture_seconds += _idle(unused_for).seconds - paid
    pools.release(unused_for=unused_for)
