"""Run a scenario as written and under replay, and compare all that it returns."""

import atexit
import contextlib
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn

from paceline.launch import farewell
from paceline.parallel import figures
from paceline.parallel import patch as parallel
from paceline.replay import ledger, patch
from paceline.replay.settings import Settings

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
on_each_device = pytest.mark.parametrize("device", DEVICES)
STEPS = 14


@contextlib.contextmanager
def enabled(mode="always", skip=(), replicas=None, tune=None):
    ledger.clear()
    figures.meters.clear()
    settings = Settings(mode, frozenset(skip), replicas, tune)
    patch.install(settings)
    parallel.install(settings)
    patch.install_keras()
    try:
        yield
    finally:
        parallel.uninstall()
        patch.uninstall()
        atexit.unregister(farewell._at_exit)  # a decorator asks for a summary
        farewell._owner = None


@contextlib.contextmanager
def fresh(dtype):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def entry(name):
    """The ledger's entries of that name, added up."""
    found = [e for e in ledger.entries() if name in e.name.split(".")]
    assert found, f"no region {name} among {[e.name for e in ledger.entries()]}"
    total = dataclasses.replace(max(found, key=lambda e: e.calls))
    total.calls, total.replayed = sum(e.calls for e in found), sum(e.replayed for e in found)
    return total


def compare(
    scenario,
    device,
    replayed=(),
    tolerance=0.0,
    dtype=torch.float64,
    share=0.5,
    may_fail=False,
    **options,
):
    """The scenario's results and random streams must match, with `replayed` really replayed."""

    def run():
        with fresh(dtype):
            result = scenario(device)
            return result, torch.rand(2, device=device), torch.rand(2), random.random()

    with enabled("off", replicas=options.get("replicas")):
        expected = run()
    with enabled(**options):
        actual = run()
    assert_same(actual, expected, tolerance)
    for found in ledger.entries():
        assert may_fail or "could not be" not in (found.reason or ""), found
        assert "no guard saw" not in (found.reason or ""), found
    for name in [replayed] if isinstance(replayed, str) else replayed:
        found = entry(name)
        assert found.replayed >= max(1, share * found.calls), found
        assert found.backend == ("cuda-graph" if device == "cuda" else "loop"), found
    return actual[0]


def assert_same(actual, expected, tolerance, path="result"):
    if isinstance(expected, nn.Module):
        actual, expected = (
            (m.state_dict(), [p.grad for p in m.parameters()]) for m in (actual, expected)
        )
    assert type(actual).__name__ == type(expected).__name__, path
    if isinstance(expected, torch.Tensor):
        assert actual.requires_grad == expected.requires_grad, path
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_stride=True,
            msg=lambda text: f"{path}: {text}",
        )  # fmt: skip
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance, nan_ok=True), path
    else:
        assert actual == expected, path


class Net(nn.Module):
    """Two layers and batch norm, with `extra(self, hidden, *args)` between them."""

    def __init__(self, extra=None):
        super().__init__()
        self.first = nn.Linear(4, 6)
        self.norm = nn.BatchNorm1d(6)
        self.last = nn.Linear(6, 3)
        self.extra = extra or (lambda self, hidden: hidden)

    def forward(self, x, *args, **kwargs):
        hidden = torch.tanh(self.norm(self.first(x)))
        return self.last(self.extra(self, hidden, *args, **kwargs))


def batch(device, size=5):
    return torch.randn(size, 4).to(device)


def repeated(step, make=Net):
    """A scenario that calls `step(model, x)` again and again, and keeps what it returns."""

    def scenario(device):
        model = make().to(device)
        return [step(model, batch(device)) for _ in range(STEPS)], model

    return scenario


def train(model, device, before=None, args=None, steps=STEPS, optimizer=None):
    """`before(step)` runs ahead of each step, and `args(step)` gives further arguments."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    outputs = []
    for step in range(steps):
        if before:
            before(step)
        out = model(batch(device), *(args(step) if args else ()))
        optimizer.zero_grad()
        out.square().mean().backward()
        optimizer.step()
        outputs.append(out)
    return outputs, model
