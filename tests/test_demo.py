"""What `paceline demo` concludes. `test_install.py` runs it for real on the CPU."""

import dataclasses
import math

import pytest
from launching import python, write

from paceline.cli.main import main
from paceline.demo import trial

PLAIN = trial.Trial("H100", [99.0] * 30 + [6.0] * 20, [2.0, 1.0], [0.5, 0.25], replayed=[])


def demo(monkeypatch, capsys, **changes):
    paced = dataclasses.replace(PLAIN, **changes)
    monkeypatch.setattr(
        trial, "train", lambda _, under_paceline: paced if under_paceline else PLAIN
    )
    return main(["demo"]), capsys.readouterr().out


def test_speeds_leave_out_warm_up_and_busy_spells(monkeypatch, capsys):
    step_ms = [500.0] * 30 + [2.0] * 20 + [4.0] * 50
    status, out = demo(monkeypatch, capsys, step_ms=step_ms, replayed=["Net"])
    assert status == 0
    for text in ["Measured on H100", "6.00 ms", "2.00 ms", "3.00x", "kept for Net", "identical"]:
        assert text in out


def test_says_when_replay_was_not_kept(monkeypatch, capsys):
    assert "Replay was not kept" in demo(monkeypatch, capsys)[1]


def test_last_bit_is_shown_and_allowed(monkeypatch, capsys):
    status, out = demo(monkeypatch, capsys, weights=[0.5, 0.25 + 3e-8])
    assert status == 0
    assert "differ by at most 3.0e-08" in out


@pytest.mark.parametrize(
    "changes", [{"losses": [2.0, 1.001]}, {"weights": [0.5, math.nan]}, {"weights": [0.5]}]
)
def test_different_results_fail(monkeypatch, capsys, changes):
    status, out = demo(monkeypatch, capsys, **changes)
    assert status == 1
    assert "Results DIFFER" in out


def test_failing_script_is_reported(tmp_path, monkeypatch, capfd):
    write(tmp_path, "torch.py", "raise SystemExit(7)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    assert main(["demo"]) == 1
    assert capfd.readouterr().err.endswith("failed as written, with exit status 7\n")


@pytest.mark.gpu
def test_demo_replays_on_a_gpu(tmp_path):
    outcome = python(tmp_path, "-m", "paceline", "demo")
    assert outcome.status == 0, outcome.stderr
    assert "CUDA graph" in outcome.stderr
    assert "Replay was kept for DeepNet" in outcome.stdout
