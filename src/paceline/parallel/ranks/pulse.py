"""A thread in each rank, which notices when collectives stop.

PyTorch's timeouts end the ranks that wait, and blame them. This names the rank that they wait for,
and ends it if it is left behind on a machine whose torchrun has seen nothing fail.
"""

import _thread
import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from typing import Any

from paceline import tracebacks
from paceline.parallel.ranks.board import Board
from paceline.parallel.ranks.stall import LISTEN, Stall, whereabouts
from paceline.replay import compat, refusal

_TICKS_IN_TIMEOUT = 20
_SHORTEST_TICK, _LONGEST_TICK = 0.05, 10.0
_SILENCE = 5.0  # seconds, on top of two ticks, after which a rank that has called counts as dead
_TIME_TO_OBEY = 30.0  # between SIGTERM and SIGKILL, as torchrun gives
_TIME_TO_STOP = 5.0  # a store whose host is frozen never answers

_pulse: "Pulse | None" = None


def follow(group: Any) -> None:
    """Watch this default process group, or none."""
    global _pulse
    if _pulse is not None and _pulse.pid == os.getpid():
        if group is None and _pulse.outlive_group():
            return
        _pulse.stop()
    _pulse = None
    atexit.unregister(stop)
    # Other backends and stand-ins for a group have none of this, and must still work.
    with contextlib.suppress(RuntimeError, AttributeError, TypeError):
        if group is not None and group.size() > 1:
            backends, board = compat.timed_backends(group), Board(group)
            if backends and board.is_usable():
                _pulse = Pulse(group, backends, board)
                atexit.register(stop)


def stop() -> None:
    """A thread that came back from torch while Python shuts down would abort the process."""
    global _pulse
    pulse, _pulse = _pulse, None
    if pulse is not None and pulse.pid == os.getpid():
        pulse.stop()


class Pulse:
    def __init__(self, group: Any, backends: list[Any], board: Board) -> None:
        self.pid = os.getpid()  # a fork inherits this object, but not its thread
        self._rank, self._size, self._name = group.rank(), group.size(), group.group_name
        self._backends, self._board = backends, board
        self._under_torchrun = board.is_torchruns()
        self._timeout = min(map(compat.timeout_of, backends))
        self._stall = Stall(board, self._rank, self._size, self._begun())
        self._beats = False  # from its first call on, so that a late rank knows it is alive
        self._stopping, self._stopped = threading.Event(), threading.Event()
        self._looking = threading.Lock()  # held while the thread has a backend in its hands
        # Unknown to `threading`, since a script may join every thread that it finds there.
        _thread.start_new_thread(self._run, ())

    def outlive_group(self) -> bool:
        """Let go of the group. Whether to go on beating, for the script may yet recover."""
        with self._looking:
            self._backends = []
        return self._beats

    def stop(self) -> None:
        self.outlive_group()
        self._stopping.set()
        self._stopped.wait(_TIME_TO_STOP)

    def _run(self) -> None:
        try:
            while not self._stopping.wait(self._tick()):
                with contextlib.suppress(RuntimeError, OSError):  # the store is gone
                    self._look()
                if self._is_abandoned():
                    self._end_process()
            if self._beats and not hasattr(sys, "last_value"):  # set by an uncaught exception
                self._board.knock()
                self._board.bump("pardons")
        except Exception:  # the job is none the worse without this thread
            if tracebacks.show_everything():
                raise
        finally:
            del self._board, self._stall  # rank 0's store holds a port that may be wanted again
            self._stopped.set()

    def _tick(self) -> float:
        return min(max(self._timeout / _TICKS_IN_TIMEOUT, _SHORTEST_TICK), _LONGEST_TICK)

    def _begun(self) -> int:
        return sum(map(compat.collectives_begun, self._backends))

    def _look(self) -> None:
        before = self._stall
        is_stalled, is_waiting = self._read_backends()
        if self._stall is not before:
            before.end()
        if is_stalled or self._beats:
            self._board.knock()
        if is_stalled:
            self._stall.take_part(is_waiting, self._timeout)
            self._beats |= self._stall.has_called and self._under_torchrun
        if self._beats:
            self._board.bump("beats")

    def _read_backends(self) -> tuple[bool, bool]:
        """Whether this rank has stalled for long enough to take part, and in a collective."""
        with self._looking:
            if not self._backends:
                return False, False
            self._timeout = min(map(compat.timeout_of, self._backends))  # a script can change it
            if (begun := self._begun()) != self._stall.begun:
                self._stall = Stall(self._board, self._rank, self._size, begun)
            if time.monotonic() - self._stall.since < LISTEN * self._timeout:
                return False, False
            return True, any(compat.is_in_collective(each, self._name) for each in self._backends)

    def _is_abandoned(self) -> bool:
        """Only torchrun's store can tell: any other goes with rank 0, however well that ended."""
        if not self._under_torchrun or not self._backends:
            return False
        return self._stall.is_abandoned(self._timeout, _SILENCE + 2 * self._tick())

    def _end_process(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            refusal.warn(
                f"ending rank {self._rank} ({whereabouts()}): it missed a collective for "
                f"{self._timeout:g} s, and the ranks that waited for it have died"
            )
        os.kill(self.pid, signal.SIGTERM)
        if not self._stopping.wait(_TIME_TO_OBEY):  # a handler may only have set a flag
            os.kill(self.pid, signal.SIGKILL)
