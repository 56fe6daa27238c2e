"""One rank's part in a stall: the time since it last began a collective.

A rank that waits in one calls the roll. Every stalled rank answers with where it is, and one of
the callers names those that are missing.
"""

import sys
import threading
import time
from types import FrameType

from paceline.parallel.ranks.board import Board, Counters
from paceline.replay import refusal
from paceline.replay.garbage import no_collection

# Shares of the timeout. Listening starts early, so that a rank that came late is not called absent.
LISTEN, CALL, WARN = 0.125, 0.5, 0.75
_MOST_NAMED = 8
_DEBUGGERS = ("pydevd", "debugpy")  # these stop a thread from outside


class Stall:
    def __init__(self, board: Board, rank: int, size: int, begun: int) -> None:
        self.begun = begun  # how many collectives this rank has begun
        self.since = time.monotonic()
        self.has_called = False
        self._board, self._rank, self._size = board, rank, size
        self._first: Counters | None = None
        self._last: Counters | None = None
        self._has_answered = self._has_warned = False
        self._awaited_since: float | None = None
        self._last_heard = self.since

    def take_part(self, is_waiting: bool, timeout: float) -> None:
        board, now = self._board, time.monotonic()
        if is_waiting and now - self.since >= CALL * timeout:
            board.post("awaited", self.begun)
            board.bump("calls")
            self.has_called = True
        counters = board.counters()
        first, last = self._first or counters, self._last or counters
        self._first, self._last = first, counters
        if counters.beats != last.beats:
            self._last_heard = now
        if counters.calls != last.calls:
            self._answer(None if is_waiting else whereabouts())
            if self._awaited_since is None and not is_waiting and self._is_behind():
                self._awaited_since = self._last_heard = now
        if is_waiting and now - self.since >= WARN * timeout and not self._has_warned:
            self._has_warned = True
            if board.bump("warnings") == first.warnings + 1:
                self._warn(first.calls, timeout)

    def end(self) -> None:
        if self._has_answered:
            self._board.knock()
            self._answer(None)

    def is_abandoned(self, timeout: float, silence: float) -> bool:
        """Whether others waited for this rank until the timeout, and have died since."""
        if self._awaited_since is None or self._first is None or self._last is None:
            return False
        now = time.monotonic()
        return (
            now - self._awaited_since >= (1 - CALL) * timeout
            and now - self._last_heard >= silence
            and self._last.pardons == self._first.pardons
            and not _is_being_debugged()
        )

    def _is_behind(self) -> bool:
        return bool(self.begun < self._board.read("awaited"))

    def _answer(self, absent_at: str | None) -> None:
        assert self._last is not None
        self._board.post(f"rank/{self._rank}", [self._last.calls, absent_at])
        self._has_answered = True

    def _warn(self, earlier_calls: int, timeout: float) -> None:
        absent = []
        for rank in range(self._size):
            call, absent_at = self._board.read(f"rank/{rank}") or (0, None)
            if rank != self._rank and call <= earlier_calls:
                absent.append(f"rank {rank} (no answer)")
            elif absent_at is not None:
                absent.append(f"rank {rank} ({absent_at})")
        if len(absent) > _MOST_NAMED:
            absent[_MOST_NAMED:] = [f"and {len(absent) - _MOST_NAMED} more"]
        if absent:
            refusal.warn(
                f"rank {self._rank} has waited {time.monotonic() - self.since:.0f} s in a "
                f"collective that times out at {timeout:g} s. Missing: {', '.join(absent)}"
            )


def whereabouts() -> str:
    where = refusal.blame(_main_frame())
    return "outside the script" if where is None else f"at {where[0]}:{where[1]}"


def _is_being_debugged() -> bool:
    frame = _main_frame()
    while frame is not None and frame.f_globals.get("__name__") != "bdb":
        frame = frame.f_back
    return frame is not None or any(name in sys.modules for name in _DEBUGGERS)


def _main_frame() -> FrameType | None:
    # Before Python 3.12 a collection can start inside `_current_frames`, and deadlock.
    with no_collection():
        return sys._current_frames().get(threading.main_thread().ident or 0)
