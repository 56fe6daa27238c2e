"""One card that several processes share, and that each has to itself whenever it times something.

The holder stops the others. Their clocks leave that time out, as they do the waits for a turn.
Only main processes are stopped: a loader's stopped worker would send its parent a signal.
"""

import contextlib
import fcntl
import mmap
import os
import signal
import struct
import time

_POLL_S = 0.02
_SECONDS = struct.Struct("d")


def prepare(home):
    (home / "members").mkdir()
    (home / "marks").mkdir()
    (home / "held").write_bytes(_SECONDS.pack(0))


def mark(home, name, event):
    (home / "marks" / f"{name} {event}").touch()


def has_passed(home, name, event):
    return any((home / "marks" / f"{name} {each}").exists() for each in (event, "end"))


def dismiss(home, name):
    """After a member has ended. It may have been killed while the others were stopped."""
    (home / "members" / name).unlink(missing_ok=True)
    mark(home, name, "end")
    with open(home / "held", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _signal_others(home, signal.SIGCONT)


def _signal_others(home, number):
    for member in (home / "members").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (pid := int(member.read_text())) != os.getpid():
                os.kill(pid, number)


class Card:
    def __init__(self, home, name):
        self._home = home
        self._file = os.open(home / "held", os.O_RDWR)
        self._shared = mmap.mmap(self._file, _SECONDS.size)  # the seconds that anyone has held it
        self._held_since = None
        begun = time.perf_counter()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        (home / "members" / name).write_text(str(os.getpid()))
        self._offset = time.perf_counter() - begun - self._held()
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def now(self):
        while True:
            held, real = self._held(), time.perf_counter()
            if held == self._held():  # or else this process was stopped in between
                return real - held - self._offset

    @contextlib.contextmanager
    def uncounted(self):
        begun = self.now()
        yield
        waited = self.now() - begun
        self._offset += waited

    def wait_for(self, condition):
        with self.uncounted():
            while not condition():
                time.sleep(_POLL_S)

    def acquire(self, drain):
        """`drain` waits for what the others have already sent to the card."""
        if self._held_since is None:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._held_since = time.perf_counter()
            with self.uncounted():
                _signal_others(self._home, signal.SIGSTOP)
                drain()

    def release(self):
        if self._held_since is not None:
            seconds, self._held_since = time.perf_counter() - self._held_since, None
            _SECONDS.pack_into(self._shared, 0, self._held() + seconds)
            self._offset -= seconds
            _signal_others(self._home, signal.SIGCONT)
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _held(self):
        return _SECONDS.unpack_from(self._shared)[0]
