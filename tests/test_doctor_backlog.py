"""Steps on the GPU's clock, with stand-ins for its events."""

import weakref
from types import SimpleNamespace

import pytest

from paceline.observe import backlog, forking
from paceline.observe.record import GpuClock
from paceline.observe.steps import Step


class Gpu:
    """Times are milliseconds."""

    def __init__(self):
        self.host = self.queued_until = 0.0
        self.has_failed = False
        self.laps, self.sums = backlog.Laps(), backlog.LapSums()

    def event(self):
        at = max(self.host, self.queued_until)

        def query():
            if self.has_failed:
                raise RuntimeError("device-side assert triggered")
            return at <= self.host

        return SimpleNamespace(at=at, device=0, query=query, elapsed_time=lambda end: end.at - at)

    def steps(self, count, host_ms, gpu_ms):
        for _ in range(count):
            self.queued_until = max(self.host, self.queued_until) + gpu_ms
            self.host += host_ms
            self.laps.end(step := Step())
            if step.lap:
                self.sums.add(step.lap)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(backlog, "gpu_event", gpu.event)
    monkeypatch.setattr(backlog, "perf_counter", lambda: gpu.host / 1000)
    gpu.laps.begin()
    return gpu


def test_a_host_that_runs_ahead(gpu):
    gpu.steps(3, host_ms=4, gpu_ms=16)
    assert gpu.sums.clock() is None
    gpu.steps(20, host_ms=4, gpu_ms=16)
    assert gpu.sums.clock() == GpuClock(pytest.approx(16), pytest.approx(12))


def test_one_pause_is_left_out(gpu):
    gpu.steps(5, host_ms=10, gpu_ms=2)
    gpu.steps(1, host_ms=5000, gpu_ms=2)
    gpu.steps(5, host_ms=10, gpu_ms=2)
    assert gpu.sums.clock() == GpuClock(pytest.approx(10), pytest.approx(0))


def test_a_gpu_that_fails_keeps_what_was_timed_in_bounded_memory(gpu):
    gpu.steps(5, host_ms=10, gpu_ms=2)
    gpu.has_failed = True
    gpu.steps(3000, host_ms=1, gpu_ms=0)
    gpu.laps.end(step := Step())
    assert step.lap is None
    assert gpu.sums.clock().step_ms == pytest.approx(10)


def test_a_forked_child_keeps_the_events_that_it_inherits():
    laps = backlog.Laps()
    alive = weakref.ref(laps)
    forking.never_free(laps)
    del laps
    assert alive() is not None
