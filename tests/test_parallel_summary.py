"""`--replicas`, and what the summary and the report say of replicas."""

import json
from dataclasses import replace

import pytest
from launching import python, write

from paceline.parallel.figures import Figures
from paceline.report.replicas import summarize, why_one_is_faster

TWO_GPUS = Figures(
    "Net", ["cuda:0", "cuda:1"], [32, 32], True, 2100.4, 656e6, 20.0, 9.4, True, False,
    {"cuda:0": 2**32, "cuda:1": 2**31},
)  # fmt: skip
SCRIPT = """
import torch
from torch import nn

model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), [0, 1])
for step in range(8):
    model(torch.ones(10, 4)).sum().backward()
print(model.module[2].bias.grad.item())
"""


def test_the_lines():
    assert [line.plain for line in summarize([TWO_GPUS])] == [
        "  Replicas: Net x 2 on cuda:0, cuda:1: batch 32 each; 2,100 samples a second; "
        "656.0 MB of weights and gradients moved a call, in 20 ms (measured)",
        "  Peak memory: cuda:0 4.00 GiB, cuda:1 2.00 GiB (measured)",
    ]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"moving_ms": 31.0}, "moving takes longer than the 28.2 ms"),
        ({"trains": False}, "moving takes longer than the 9.4 ms"),
        ({"moving_ms": None}, None),
        ({"devices": ["cuda:0"] * 2}, "share one device"),
        ({"replayed": False, "host_bound": True}, "wait for Python"),
        ({"replayed": False, "moving_ms": 99.0}, None),
    ],
)
def test_when_one_gpu_would_be_faster(changes, reason):
    figures = replace(TWO_GPUS, **changes)
    found = why_one_is_faster(figures)
    assert found is None if reason is None else reason in found
    assert any("(predicted)" in line.plain for line in summarize([figures])) == bool(reason)


def run(folder, *options, ending=""):
    write(folder, "train.py", SCRIPT, ending)
    command = ("-m", "paceline", "run", *options, "train.py")
    return python(folder, *command, env={"CUDA_VISIBLE_DEVICES": ""})


def test_an_unchanged_script_on_cpu_replicas(tmp_path):
    outcome = run(tmp_path, "--replicas", "4", "--replay", "always", "--report", "run.json")
    assert (outcome.status, outcome.stdout) == (0, "80.0\n"), outcome.stderr
    assert "Replicas: Sequential x 4 on cpu: batch 3, 3, 3, 1; " in outcome.stderr
    report = json.loads((tmp_path / "run.json").read_text())
    (region,), (figures,) = report["regions"], report["replicas"]
    assert (region["kind"], region["calls"], region["replayed"]) == ("replicas", 8, 6)
    assert figures["batch"] == [3, 3, 3, 1] and figures["samples_per_s"] > 0


def test_an_exit_handler_can_call_the_model(tmp_path):
    ending = "import atexit\natexit.register(lambda: print(len(model(torch.ones(7, 4)))))\n"
    outcome = run(tmp_path, "--replicas", "2", ending=ending)
    assert (outcome.status, outcome.stdout) == (0, "80.0\n7\n"), outcome.stderr


@pytest.mark.parametrize("count", ["0", "65", "two"])
def test_a_bad_count_is_refused_before_the_script_starts(tmp_path, count):
    outcome = run(tmp_path, "--replicas", count)
    assert (outcome.status, outcome.stdout) == (2, "") and "--replicas" in outcome.stderr
