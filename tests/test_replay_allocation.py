"""A model's many gradients are allocated while the script waits for its forward pass."""

import gc
import itertools

import pytest
import torch
from replaying import STEPS, batch, compare, on_each_device
from torch import nn

from paceline.replay import compat
from paceline.replay.backends import copies, runner

LAYERS = 12
BUSY_CYCLES = 100_000_000  # some 50 ms, which outlasts the host's part of a forward pass


@pytest.fixture(autouse=True)
def worth_allocating_ahead(monkeypatch):
    monkeypatch.setattr(copies, "MANY", 5)
    find_the_gpu(monkeypatch, is_idle=True)


def find_the_gpu(monkeypatch, is_idle):
    """Whether the loss's own kernels have ended by then would depend on who else uses the card."""
    monkeypatch.setattr(torch.cuda.Stream, "query", lambda stream: is_idle)


@pytest.fixture
def allocated(monkeypatch):
    """The stream on which each tensor was allocated ahead, and that on which it was handed out."""
    streams, made = [], {}
    allocate, clone = copies.Port.allocate_until, copies.Port.clone_into

    def allocating(port, is_time_up):
        allocate(port, is_time_up)
        for blank in itertools.chain(*port._blanks):
            made.setdefault(id(blank), (blank, compat.current_stream(0)))

    def cloning(port, outside):
        clone(port, outside)
        found = [made.pop(id(tensor)) for tensor in outside if id(tensor) in made]
        streams.extend((stream, compat.current_stream(0)) for _, stream in found)

    monkeypatch.setattr(copies.Port, "allocate_until", allocating)
    monkeypatch.setattr(copies.Port, "clone_into", cloning)
    return streams


@on_each_device
@pytest.mark.parametrize("groups", range(6))
def test_clones_are_new_and_current_however_many_were_allocated_ahead(device, groups):
    dtypes = [torch.float32] * 11 + [torch.float64] * 3 + [torch.int64]
    inside = [torch.zeros(3, 2, dtype=dtype, device=device).t() for dtype in dtypes]
    port = copies.Port(dict(enumerate(inside)))
    runs = []
    for run in range(3):
        asked = itertools.count()
        port.allocate_until(lambda asked=asked: next(asked) >= groups)
        assert len(port._blanks) == min(groups, 4)
        for index, tensor in enumerate(inside):
            tensor.fill_(100 * run + index)
        runs.append([None] * len(inside))
        port.clone_into(runs[-1])
    for run, clones in enumerate(runs):
        for index, (clone, tensor) in enumerate(zip(clones, inside, strict=True)):
            expected = torch.full_like(tensor, 100 * run + index)
            torch.testing.assert_close(clone, expected, rtol=0, atol=0, check_stride=True)


def test_no_collection_ages_the_tensors_while_they_are_allocated():
    port = copies.Port({index: torch.zeros(2) for index in range(2 * gc.get_threshold()[0])})
    counts = []
    port.allocate_until(lambda: counts.append([each["collections"] for each in gc.get_stats()]))
    assert len(counts) == len(port._blanks) > 1
    assert counts[0] == counts[-1]
    assert gc.isenabled()


def training(streams=(None,), passes=1):
    def scenario(device):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(LAYERS))).to(device)
        optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.01), []
        for step in range(2 * STEPS):
            with torch.cuda.stream(streams[step % len(streams)]):
                x = batch(device)
                torch.cuda._sleep(BUSY_CYCLES)
                losses = [model(x + shift).square().mean() for shift in range(passes)]
                optimizer.zero_grad()
                for loss in losses[: passes if step % 5 else 0]:
                    loss.item()
                    loss.backward()
                optimizer.step()
                kept.append([parameter.grad for parameter in model.parameters()])
                losses = loss = None  # or autograd would keep this stream for the weights
            torch.cuda.synchronize()
        return kept, model

    return scenario


@pytest.mark.gpu
@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_allocated_ahead_equal_plain_pythons_and_can_be_kept(allocated, passes):
    compare(training(passes=passes), "cuda", "Sequential")
    assert len(allocated) >= 2 * LAYERS * STEPS // 2


@pytest.mark.gpu
def test_gradients_are_allocated_on_the_stream_that_writes_them(allocated):
    compare(training(streams=(None, None, torch.cuda.Stream())), "cuda", "Sequential")
    assert len({made for made, _ in allocated}) == 2
    assert all(made == used for made, used in allocated)


@pytest.mark.gpu
@pytest.mark.parametrize("reason", ["a busy GPU", "too large"])
def test_nothing_is_allocated_ahead_in_vain(allocated, monkeypatch, reason):
    if reason == "too large":
        monkeypatch.setattr(runner, "_MOST_AHEAD", 100)
    else:
        find_the_gpu(monkeypatch, is_idle=False)
    compare(training(), "cuda", "Sequential")
    assert not allocated


@pytest.mark.gpu
def test_a_full_card_only_puts_the_allocation_off(monkeypatch):
    attempts = []

    def fail(port, is_time_up):
        attempts.append(port)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(copies.Port, "allocate_until", fail)
    compare(training(), "cuda", "Sequential")
    assert attempts
