"""A capture neither takes in nor breaks what the script's other threads do on the GPU."""

import contextlib
import ctypes
import types
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from replaying import Net, compare, enabled, entry, train
from torch import nn

from paceline.replay.backends import capture, pools, streams

DEALT = 64  # twice the streams that PyTorch has of one priority


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))

    def forward(self, x):
        return sum(branch(x).tanh().sin() for branch in self.branches)


@pytest.mark.gpu
@pytest.mark.parametrize("stream", ["Stream", "default_stream"])
def test_a_thread_that_prepares_batches_during_a_capture(monkeypatch, stream):
    counts, lanes = torch.zeros(DEALT, device="cuda"), []
    end, own = capture._Graphs.end, torch.Generator("cuda")

    def prepare():
        torch.rand(2, device="cuda", generator=own)
        for index in range(DEALT):
            with torch.cuda.stream(getattr(torch.cuda, stream)()):
                counts[index] += 1

    def end_after_the_thread(graphs):
        lanes.append(len(graphs.lanes._forked) if graphs.lanes else 0)
        thread.submit(prepare).result()
        return end(graphs)

    counts += 1
    monkeypatch.setattr(pools, "script_has_graphs", False)
    monkeypatch.setattr(capture._Graphs, "end", end_after_the_thread)
    with ThreadPoolExecutor(1) as thread:
        compare(lambda device: train(Branches().to(device), device), "cuda", "Branches")
    torch.cuda.synchronize()
    assert max(lanes) > 0
    assert counts.tolist() == [1 + len(lanes)] * DEALT


@pytest.mark.parametrize("status", [0, 2])
def test_a_stream_that_the_driver_failed_to_make_is_not_used(monkeypatch, status):
    def create(handle, flags):
        handle._obj.value = 4096
        return status

    monkeypatch.setattr(ctypes, "CDLL", lambda name: types.SimpleNamespace(cuStreamCreate=create))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *given: given)
    if status:
        with pytest.raises(RuntimeError, match="CUDA error 2"):
            streams.of.__wrapped__(1, 0)
    else:
        assert streams.of.__wrapped__(1, 0) == (4096, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_a_thread_that_waits_for_the_gpu_during_a_capture(monkeypatch, module):
    end, waiting = capture._Graphs.end, []

    def end_after_the_thread(graphs):
        waiting.append(thread.submit(getattr(torch, module).synchronize))
        wait(waiting, timeout=0.1)
        return end(graphs)

    monkeypatch.setattr(pools, "script_has_graphs", False)
    monkeypatch.setattr(capture._Graphs, "end", end_after_the_thread)
    with ThreadPoolExecutor(1) as thread:
        compare(lambda device: train(Net().to(device), device), "cuda", "Net")
    assert {each.exception() for each in waiting} == {None}


@pytest.fixture
def waited(monkeypatch):
    """The GPUs that a mock of CUDA has waited for. The current one is 1."""
    gpus = []
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: gpus.append(1), raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", gpus.append)
    return gpus


def test_only_waits_for_the_gpu_under_capture_are_held_back(monkeypatch, waited):
    with enabled(), ThreadPoolExecutor(3) as threads, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 1)
        with pools.capture_lock(1):
            held = [
                threads.submit(torch._C._cuda_synchronize),
                threads.submit(torch.accelerator.synchronize, 1),
            ]
            threads.submit(torch.accelerator.synchronize, 0).result(timeout=60)
            torch.accelerator.synchronize(1)  # the capturing thread's own
            assert not wait(held, timeout=0.1).done
        assert [each.result(timeout=60) for each in held] == [None, None]
    assert waited == [0, 1, 1, 1]


def test_a_call_that_waits_for_the_gpu_runs_as_written(waited):
    def extra(self, hidden):
        torch.accelerator.synchronize(0)
        return hidden

    with enabled():
        train(Net(extra), "cpu", steps=6)
    assert waited == [0] * 6
    assert "waits for the GPU" in entry("Net").reason
    assert entry("Net").file == __file__


@pytest.mark.gpu
@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_torch_compile_still_accepts_a_wait(module):
    def step(x):
        y = x + 1
        module.synchronize()
        return y * 2

    with enabled():
        assert torch.compile(step, backend="eager")(torch.ones(1, device="cuda")).item() == 4
