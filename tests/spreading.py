"""Run a scenario on Paceline's replicas and on a reference, and compare all that it returns."""

import importlib.util
import random

import pytest
import torch
from benchmarking import BENCHMARKS
from replaying import assert_same, enabled, fresh
from torch import nn

from paceline.replay import ledger

_spec = importlib.util.spec_from_file_location("sequential", BENCHMARKS / "sequential.py")
sequential = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sequential)

IDS = [0, 0, 0, 0]
# Threads run the replicas' Python with replay off.
in_each_mode = pytest.mark.parametrize("mode", ["always", "off"])


def with_company(model):
    """On one card, PyTorch's replicas all get the module's own buffer if no other has its type."""
    for buffer in [b for b in model.buffers() if b.is_cuda and b.dtype is torch.int64][:1]:
        model.register_buffer("company", torch.zeros_like(buffer), persistent=False)
    return model


def replicas_entry(name=None):
    found = [e for e in ledger.entries() if e.kind == "replicas" and name in (None, e.name)]
    assert len(found) == 1, ledger.entries()
    return found[0]


def on_replicas(device, ids=IDS, dim=0):
    """What wraps a model in the script: PyTorch's class, or ours for the CPU of a GPU host."""
    import paceline

    if device == "cpu" and torch.cuda.is_available():
        return lambda model: paceline.DataParallel(model, ["cpu"] * len(ids), dim=dim)
    return lambda model: nn.DataParallel(model, ids, dim=dim)


def spread(device, mode="always", ids=IDS, **options):
    only_cpu = device == "cpu" and not torch.cuda.is_available()
    return enabled(mode, replicas=len(ids) if only_cpu or mode == "off" else None, **options)


def compare(
    scenario, device, mode="always", *, share=0.5, tolerance=1e-9, dim=0, dtype=torch.float64,
    reference=None, **options,
):  # fmt: skip
    """`scenario(wrap, device)` must give the reference's results, with `share` of calls replayed.

    The reference is PyTorch's class where that runs: see `sequential.py` for where it does not.
    """
    if mode == "off" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("`--replicas` would use the GPU")

    def run(wrap):
        with fresh(dtype):
            result = scenario(wrap, device)
            return result, torch.rand(2, device=device), torch.rand(2), random.random()

    if reference is None:
        reference = nn.DataParallel if device == "cuda" else sequential.DataParallel
    with enabled("off"):
        expected = run(lambda model: reference(with_company(model), IDS, dim=dim))
    with spread(device, mode, **options):
        actual = run(lambda model: on_replicas(device, dim=dim)(with_company(model)))
    assert_same(actual, expected, tolerance)
    entries = [e for e in ledger.entries() if e.kind == "replicas"]
    assert entries
    for found in entries:
        assert "could not be" not in (found.reason or ""), found
        assert "no guard saw" not in (found.reason or ""), found
        if mode == "always" and share:
            assert found.replayed >= share * found.calls, found
            assert found.backend == ("cuda-graph" if device == "cuda" else "loop"), found
    return actual[0]


def train(wrapper, device, sizes=(8,) * 14, before=None, call=None):
    """`call(wrapper, x, step)` gives the loss. The result is each loss, and the model."""
    optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)
    losses = []
    for step, size in enumerate(sizes):
        if before:
            before(wrapper.module, step)
        x = torch.randn(size, 4).to(device)
        loss = call(wrapper, x, step) if call else wrapper(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss)
    return losses, wrapper.module


def training(make, **options):
    return lambda wrap, device: train(wrap(make().to(device)), device, **options)
