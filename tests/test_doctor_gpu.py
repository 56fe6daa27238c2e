"""What only a real GPU shows: its queue, its events across a fork, and detaching CUPTI."""

import re

import pytest
from launching import python, write
from observing import doctor, unchanged

pytestmark = pytest.mark.gpu

QUEUEING = """
import time, torch
model = torch.nn.Linear(8192, 8192).cuda()
optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(4096, 8192).cuda()
marks = [torch.cuda.Event(enable_timing=True) for _ in range(30)]
for mark in marks:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    mark.record()
torch.cuda.synchronize()
print(marks[14].elapsed_time(marks[-1]) / 15)
"""
# Four windows, with workers forked and a pinning thread at work between and during them.
PHASES = """
import os, sys, torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
layers = [layer for _ in range(12) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())]
model = nn.DataParallel(nn.Sequential(*layers).cuda(), [0] * int(sys.argv[1]))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for side in (8, 16):
    loader = DataLoader(torch.randn(16 * 15, 4, side, side), 16, num_workers=2, pin_memory=True)
    for trains in (True, False, True, False):
        with torch.set_grad_enabled(trains):
            for x in loader:
                loss = model(x.cuda(non_blocking=True)).square().mean()
                if trains:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
        print(f"{loss.item():.5g}")
with torch.profiler.profile() as own:
    torch.ones(8, device="cuda").sin().sum().item()
print(any("sin" in each.name and each.device_type.name == "CUDA" for each in own.events()))
print(os.environ.get("TEARDOWN_CUPTI"))
"""
FAILING = """
import torch
model = torch.nn.Embedding(8, 8).cuda()
optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.zeros(4, 2).long().cuda()
for step in range(40):
    model(x + 99 * (step == 20)).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
"""


def kernels_by_phase(visit):
    windows = [phase["window"] for phase in visit.ranks[0]["phases"]]
    return [sum(each["kernels"] for each in window["stretches"]) for window in windows if window]


@pytest.mark.alone
def test_a_host_that_runs_ahead_does_not_shorten_the_step(tmp_path):
    write(tmp_path, "train.py", QUEUEING)
    visit = doctor(tmp_path, "train.py")
    assert visit.saved["step_ms"] == pytest.approx(float(visit.stdout), rel=0.15)
    assert visit.ids == []


@pytest.mark.parametrize("replicas", ["1", "2"])
def test_every_window_has_kernels_and_so_has_the_scripts_own(tmp_path, replicas):
    write(tmp_path, "train.py", PHASES)
    visit = unchanged(tmp_path, "train.py", replicas)
    assert visit.stdout.split()[-2:] == ["True", "None"]
    counts = kernels_by_phase(visit)
    assert len(counts) == 4 and min(counts) >= 24


@pytest.mark.parametrize("replicas", ["1", "2"])
def test_graphs_outlive_several_windows(tmp_path, replicas):
    write(tmp_path, "train.py", PHASES)
    launcher = ["-m", "paceline", "run", "--replay", "always"]
    visit = doctor(tmp_path, *launcher, "train.py", replicas)
    assert (visit.status, visit.stdout) == (0, python(tmp_path, "train.py", replicas).stdout)
    assert re.search(r"Replayed: Sequential", visit.stderr)
    counts = kernels_by_phase(visit)
    assert len(counts) == 4 and min(counts) >= 24


def test_a_failed_kernel_is_the_scripts_error_and_not_a_probes(tmp_path):
    write(tmp_path, "train.py", FAILING)
    visit = doctor(tmp_path, "train.py")
    assert visit.status == 1 and visit.saved["run"]["problems"] == []
    assert visit.ranks[0]["ending"] == "failed" and visit.saved["steps"] >= 20
