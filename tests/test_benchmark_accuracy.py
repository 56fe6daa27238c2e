"""The comparison of gradients with float64's: its arithmetic, its verdicts and a whole run."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from benchmarking import BENCHMARKS


@pytest.fixture
def exactness(load):
    return load("runner.exactness")


def saved(offset=0.0, **changes):
    updates = [{0: torch.tensor([3.0, offset])}, {0: torch.tensor([4.0])}]
    facts = {"step": 9, "not_replayed": [], "lapses": [], "next_draws": [[0.5]]}
    return facts | {"updates": updates} | changes


@pytest.mark.parametrize(
    ("ours", "plain", "met", "words"),
    [
        (saved(0.5), saved(0.25), True, "0.1 against 0.05, 2.00x"),
        (saved(0.51), saved(0.25), False, "2.04x"),
        (saved(math.nan), saved(0.25), False, "nan"),
        (saved(updates=[{0: torch.tensor([3.0, 0.0])}, {}]), saved(0.25), False, "0.8 against"),
        (saved(not_replayed=["Generator"]), saved(0.25), False, "not replayed: Generator"),
        (saved(next_draws=[[0.1]]), saved(0.25), False, "different random numbers"),
        (saved(), saved(updates=[{}]), False, "plain Python made 1 updates"),
        (saved(), saved(2.5), False, "plain Python's own error is 0.5"),
    ],
)
def test_verdicts(exactness, ours, plain, met, words):
    verdict = exactness.judge({"workload": "progan", **exactness.errors(ours, plain, saved())})
    assert verdict.met is met
    assert words in verdict.measured


@pytest.mark.parametrize(
    ("written", "replayed", "missing"),
    [
        ([], [("module", "Generator"), ("module", "Discriminator")], []),
        ([], [("module", "GeneratorBlock"), ("module", "Discriminator")], ["Generator"]),
        ([], [("function", "update")], []),
        ([("module", "Generator")], [("module", "Generator"), ("function", "f")], ["Generator"]),
    ],
)
def test_the_main_models_must_be_replayed_in_the_step(exactness, written, replayed, missing):
    assert exactness.not_replayed("progan", written, replayed) == missing


def test_a_fused_optimizers_gradients_are_unscaled_and_its_weights_held(load):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, scaler = torch.optim.Adam([weight], fused=True), torch.amp.GradScaler("cpu")
    collector = load("runner.gradients").Collector()
    optimizer.register_step_pre_hook(collector)
    collector.start()
    scaler.scale(3 * weight.sum()).backward()
    scaler.step(optimizer)
    assert collector.updates[0][0].tolist() == [3, 3]
    assert weight.tolist() == [1, 1]


def test_tuning_is_asked_for_with_the_cases_own_caches(exactness, monkeypatch, tmp_path):
    def execute(command, time_limit, environment):
        flags = command[: command.index(BENCHMARKS / "save_step.py")]
        assert flags[4:6] == ["--replay", "always"]
        assert flags[-1] == "--tune"
        assert environment["PACELINE_CACHE"].startswith(str(tmp_path / "darts"))
        return exactness.process.Outcome("failed", "stopped", 0.0, "")

    monkeypatch.setattr(exactness.process, "execute", execute)
    options = SimpleNamespace(mode="tune", tune_budget=None, warmup=9, size="tiny", time_limit=9)
    with pytest.raises(exactness.RunFailed, match="darts, paceline: failed: stopped"):
        exactness.compare("darts", options, tmp_path)


def test_a_tiny_gan_takes_the_same_step_three_ways(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    file = tmp_path / "accuracy.json"
    arguments = ["progan", "--size", "tiny", "--mode", "default", "--warmup", "4", "--json", file]
    command = [sys.executable, BENCHMARKS / "accuracy.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    (record,) = json.loads(file.read_text())["measurements"]
    # Another weight, batch or random number would give far more than float32's rounding.
    assert 0 < record["plain_error"] < 1e-3
