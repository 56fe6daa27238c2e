"""Have replicas' threads take turns, without a deadlock if they wait for one another."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_STALLED_SECONDS, _STALLED_SHARE = 0.2, 0.01  # of that time spent computing
_LONGEST_TURN = 120.0  # seconds, in case it waits by spinning


class Thread(NamedTuple):
    ident: int
    clock: int | None  # of its processor time, which only the thread itself can safely ask for

    @staticmethod
    def current() -> "Thread":
        ident, ask = threading.get_ident(), getattr(time, "pthread_getcpuclockid", None)
        return Thread(ident, ask and ask(ident))


class Turns:
    """Replicas that share a device run in order, so that they draw random numbers in order and
    do not fight for the GIL. One that waits, perhaps for another, loses its turn."""

    def __init__(self, ids: Sequence[int], first: int = 0) -> None:
        last: dict[int, int] = {}
        self._before: dict[int, int | None] = {}
        for replica in range(first, len(ids)):
            self._before[replica], last[ids[replica]] = last.get(ids[replica]), replica
        self._threads: dict[int, Thread] = {}
        self._begun = [threading.Event() for _ in ids]
        self._done = [threading.Event() for _ in ids]

    @contextlib.contextmanager
    def of(self, replica: int) -> Iterator[None]:
        if (before := self._before[replica]) is not None:
            self._begun[before].wait()
            wait_unless_stalled(self._done[before], self._threads[before], _STALLED_SECONDS)
        self._threads[replica] = Thread.current()
        self._begun[replica].set()
        try:
            yield
        finally:
            self._done[replica].set()


def wait_unless_stalled(event: threading.Event, thread: Thread, seconds: float) -> None:
    """Wait for `thread` to set `event`, unless it waits itself or does nothing for that long."""
    for share in (0.05, 0.2):  # replicas that meet usually do so early
        if event.wait(share * _STALLED_SECONDS) or _is_waiting(thread):
            return
    worked = _seconds_worked(thread)
    for _ in range(int(_LONGEST_TURN / seconds)):
        if event.wait(seconds):
            return
        before, worked = worked, _seconds_worked(thread)
        if worked - before < _STALLED_SHARE * seconds:
            return


def _is_waiting(thread: Thread) -> bool:
    frame = sys._current_frames().get(thread.ident)
    return frame is not None and frame.f_code is threading.Condition.wait.__code__


def _seconds_worked(thread: Thread) -> float:
    try:
        return time.process_time() if thread.clock is None else time.clock_gettime(thread.clock)
    except OSError:  # it has just ended
        return 0.0
