"""Inside one measurement on a shared card: its windows, and the timings that Paceline makes."""

import functools
import sys
import time
import types

import torch

from common import clock
from runner.card import has_passed, mark

_QUICK_S, _QUICK_IN_A_ROW, _PATIENCE_S = 4e-4, 4, 1.0


def drain():
    """No process can wait for another's kernels, but until they end its own come back late."""
    if not torch.cuda.is_available():
        return
    deadline, quick = time.perf_counter() + _PATIENCE_S, 0
    while quick < _QUICK_IN_A_ROW and (begun := time.perf_counter()) < deadline:
        torch.cuda._sleep(1000)
        torch.cuda.synchronize()
        quick = quick + 1 if time.perf_counter() - begun < _QUICK_S else 0


class Windows:
    """The members in `order` alternate, for `count` windows each."""

    def __init__(self, card, home, name, order, count):
        self._card, self._home, self._name, self._count = card, home, name, count
        self._before, self._after = order[: order.index(name)], order[order.index(name) + 1 :]
        self._is_open = False

    def acquire(self):
        self._card.acquire(drain)

    def release(self):
        if not self._is_open:
            self._card.release()

    def replace_clock(self):
        windows = self

        class SharedClock(clock.Clock):
            def _mark(self):
                windows.release()
                super()._mark()
                if self._is_at_edge():
                    windows._take_turn(self._edges().index(self.step))

            def _edges(self):
                length = (self.window_end - self.window_start) // windows._count
                return range(self.window_start, self.window_end + 1, length)

            def _is_at_edge(self):
                return self.step in self._edges()

            def _now(self):
                return windows._card.now()

        clock.Clock = SharedClock

    def _take_turn(self, number):
        """Wait for the window of that number, and after the last for a turn to go on."""
        with self._card.uncounted():
            self._is_open = False
            self._card.release()
            mark(self._home, self._name, number)
            is_last = number == self._count
            # What follows the windows needs the most memory, so it is done one after another.
            self._wait(self._before, "end" if is_last else number + 1)
            self._wait(self._after, number)
            if not is_last:
                self.acquire()
                self._is_open = True

    def _wait(self, names, event):
        self._card.wait_for(lambda: all(has_passed(self._home, name, event) for name in names))

    def shelter_paceline(self):
        """Paceline keeps what it measures to be faster, which others' kernels would decide."""
        from paceline.replay import recording, timing, tracks
        from paceline.replay.autograd import backward
        from paceline.replay.backends import eviction, runner, trial
        from paceline.replay.tuning import optimizers, tuner

        own_time = types.SimpleNamespace(perf_counter=self._card.now)
        for name, module in list(sys.modules.items()):
            if name.startswith("paceline.replay") and getattr(module, "time", None) is time:
                module.time = own_time
        eviction._started = self._card.now()

        _surround(timing.Sample, "start", self.acquire)
        for owner, name in ((timing.Sample, "stop"), (trial, "_best"), (optimizers, "_seconds")):
            _surround(owner, name, self.acquire, self.release)
        # A call that began as a timed one may turn into set-up, which nobody should wait for.
        for owner, name in (
            (recording, "record"),
            (tuner, "tuned"),
            (runner.Runner, "_capture"),
            (tracks.Tracks, "learn"),
        ):
            _surround(owner, name, self.release)
        derive = backward._derive

        def deriving(segment, call, grads, wanted, roots, record, *rest):
            if record:
                self.release()
            return derive(segment, call, grads, wanted, roots, record, *rest)

        backward._derive = deriving


def _surround(owner, name, before, after=None):
    function = getattr(owner, name)

    @functools.wraps(function)
    def surrounded(*args, **kwargs):
        before()
        try:
            return function(*args, **kwargs)
        finally:
            if after is not None:
                after()

    setattr(owner, name, surrounded)
