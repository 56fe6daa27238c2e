import contextlib
import importlib
import os
import sys

import pytest
from benchmarking import BENCHMARKS

os.environ.setdefault("KERAS_BACKEND", "torch")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu:
        import torch

        if not torch.cuda.is_available():
            for item in on_gpu:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def tuning_cache(tmp_path_factory, monkeypatch):
    """No test reads or fills the user's."""
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def argument_checks():
    """A test that uses `torch.compile` turns off those of distributions for the whole process."""
    if distributions := sys.modules.get("torch.distributions"):
        distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def load(monkeypatch):
    """Imports a module of `benchmarks/`."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the region moves: by `plain` as written, and by `replay` replayed."""
    from paceline.replay import timing
    from paceline.replay.variant import Variant

    class Clock:
        now, plain, replay = 0.0, 0.004, 0.001

        def perf_counter(self):
            return self.now

    fake = Clock()
    monkeypatch.setattr(timing, "time", fake)
    end_forward, replay = timing.Sample.end_forward, Variant.replay

    def replayed(variant, inputs, arguments, sample):
        fake.now += fake.replay - fake.plain
        return replay(variant, inputs, arguments, sample)

    def ended(sample):
        fake.now += fake.plain
        end_forward(sample)

    monkeypatch.setattr(Variant, "replay", replayed)
    monkeypatch.setattr(timing.Sample, "end_forward", ended)
    return fake


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request):
    from ranking import Ranks

    pair = Ranks(request.param)
    yield pair
    pair.close()


@pytest.fixture
def job(tmp_path):
    from jobs import Job

    with contextlib.closing(Job(tmp_path)) as started:
        yield started
