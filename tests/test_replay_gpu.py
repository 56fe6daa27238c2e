"""What only a GPU can show: failed captures, memory, and other people's graphs."""

import contextlib
import gc

import pytest
import torch
from replaying import STEPS, Net, batch, compare, enabled, entry, train
from torch import nn

from paceline.replay import audit, ledger, timing
from paceline.replay.backends import capture, eviction, pools

pytestmark = pytest.mark.gpu
MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_card(monkeypatch):
    monkeypatch.setattr(pools, "script_has_graphs", False)
    gc.collect()
    torch.cuda.empty_cache()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def dropping(device):
    return train(Net(lambda self, h: torch.dropout(h, 0.3, True)).to(device), device)


def test_an_operation_that_breaks_capture_runs_between_graphs(monkeypatch):
    run = capture.Op.run

    def wait_in_tanh(op, env):
        if op.func is torch.ops.aten.tanh.default:
            torch.cuda.current_stream().synchronize()
        run(op, env)

    monkeypatch.setattr(capture.Op, "run", wait_in_tanh)
    compare(dropping, "cuda", "Net")


def test_a_failed_capture_leaves_random_numbers_and_results_intact(monkeypatch):
    def wait(*args):
        torch.cuda.current_stream().synchronize()

    monkeypatch.setattr(capture._Builder, "_give_outputs", wait)
    compare(dropping, "cuda", may_fail=True)
    assert "could not be captured" in entry("Net").reason


def wide():
    """Keeps 640 MiB of activations for a batch of 16,384."""
    return nn.Sequential(*(m for _ in range(20) for m in (nn.Linear(512, 512), nn.Tanh()))).cuda()


def wide_step(model, rows=16384):
    model(torch.randn(rows, 512, device="cuda")).square().mean().backward()


@contextlib.contextmanager
def memory_cap(limit):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(limit / total)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("slack", [1.0, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5])
def test_a_script_that_only_just_fits_still_finishes(slack):
    def scenario(device):
        model = wide()
        for step in range(3 * STEPS):
            wide_step(model, 16384 if step % STEPS else 16000)
        return model

    torch.cuda.reset_peak_memory_stats()
    with enabled("off"):
        scenario("cuda")
    with memory_cap(torch.cuda.max_memory_reserved() * slack + 32 * MIB):
        compare(scenario, "cuda", dtype=torch.float32)
    assert entry("Sequential").replayed or "memory" in entry("Sequential").reason


def test_graphs_make_way_for_a_model_that_runs_as_written(monkeypatch):
    monkeypatch.setattr(eviction, "_recapture_seconds", eviction._RECAPTURE_SECONDS - 0.5)
    monkeypatch.setattr(eviction, "_RECAPTURE_SHARE", 0)

    class Skipped(nn.Sequential):
        pass

    with memory_cap(1500 * MIB), enabled(skip=["Skipped"]):
        replayed, skipped = wide(), Skipped(*wide())
        for _ in range(40):
            wide_step(replayed)
            wide_step(skipped)
    assert entry("Skipped").calls == 40 and entry("Sequential").replayed


def test_a_script_that_catches_out_of_memory_finds_the_graphs_freed():
    with enabled():
        model = wide()
        for _ in range(6):
            wide_step(model)
        assert entry("Sequential").backend == "cuda-graph"
        with memory_cap(torch.cuda.memory_reserved() + 128 * MIB):
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
            assert torch.empty(600 * MIB, dtype=torch.uint8, device="cuda").numel()


def test_models_that_take_turns_share_memory_and_disable_frees_it():
    before = torch.cuda.memory_reserved()
    with enabled():
        models = [wide() for _ in range(3)]
        for _ in range(30):
            for model in models:
                wide_step(model)
        assert entry("Sequential").backend == "cuda-graph"
        assert len(pools.of(0).leasable) == 1
    del model, models
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 256 * MIB


def test_a_late_audit_does_not_raise_the_peak(monkeypatch):
    monkeypatch.setattr(timing, "_HOST_SHARE", 0)  # so that the replay wins, and for good
    monkeypatch.setattr(timing, "_GPU_MARGIN", 0)
    monkeypatch.setattr(timing, "_BEYOND_NOISE", 0)
    monkeypatch.setattr(audit, "_TIME_SHARE", 0)
    with enabled("auto"):
        model = wide()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(STEPS):
            wide_step(model, 4096)
        peak, replayed = torch.cuda.max_memory_reserved(), entry("Sequential").replayed
        monkeypatch.setattr(audit, "_TIME_SHARE", 1e9)
        for _ in range(STEPS):
            wide_step(model, 4096)
        assert entry("Sequential").replayed == replayed + STEPS - 1
        assert torch.cuda.max_memory_reserved() <= peak + 64 * MIB


def test_the_scripts_own_graph_is_left_alone():
    def scenario(device):
        model, other, x = Net().cuda(), Net().cuda(), batch(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(6):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        for _ in range(STEPS):
            graph.replay()
            other(x).sum().backward()
        return model, other

    compare(scenario, "cuda")
    assert any("own CUDA graph" in (found.reason or "") for found in ledger.entries())


def test_a_side_stream_and_a_pinning_loader():
    def scenario(device):
        model, side, seen = Net().cuda(), torch.cuda.Stream(), []
        loader = torch.utils.data.DataLoader(
            torch.randn(200, 4), batch_size=5, num_workers=1, pin_memory=True
        )
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for x in loader:
                seen.append(model(x.cuda(non_blocking=True)))
                seen[-1].sum().backward()
        torch.cuda.synchronize()
        return model, seen

    compare(scenario, "cuda", "Net")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_flash_attention_and_embeddings_under_autocast(dtype):
    def scenario(device):
        layer = nn.TransformerEncoderLayer(64, 2, 32, 0.1, batch_first=True)
        model, seen = nn.Sequential(nn.Embedding(50, 64), layer).cuda(), []
        for _ in range(STEPS):
            with torch.autocast("cuda", dtype):
                seen.append(model(torch.randint(50, (128, 32)).cuda()))
            seen[-1].sin().mean().backward()
        return model, seen

    compare(scenario, "cuda", "Sequential", 1e-4, torch.float32)


def test_a_recurrent_layer():
    def scenario(device):
        model = nn.LSTM(4, 4, 2).cuda()
        for _ in range(STEPS):
            model(torch.randn(3, 2, 4).cuda())[0].sum().backward()
        return model

    compare(scenario, "cuda")
    assert entry("LSTM").reason or entry("LSTM").replayed


def test_data_parallel_on_one_gpu_still_moves_inputs_and_checks_devices():
    def scenario(device):
        model = nn.DataParallel(Net(lambda self, h, scale: h * scale), [0]).cuda()
        for _ in range(STEPS):
            model(batch("cpu"), scale=torch.tensor([2.0])).square().sum().backward()
        with pytest.raises(RuntimeError, match="parameters and buffers on device"):
            model.cpu()(batch("cpu"), scale=1)
        return model

    compare(scenario, "cuda", "Net")


@pytest.mark.parametrize("dim", [0, 1])
def test_data_parallel_on_one_gpu_hands_over_what_pytorch_would(dim):
    def extra(self, h, other, again, factor, shape=None):
        return h * factor * (other is again) + other.sum() * (type(shape) is tuple)

    def scenario(device):
        model, seen = nn.DataParallel(Net(extra), [0], dim=dim).cuda(), []
        for step in range(3 * STEPS):
            x = torch.randn(4, 5, device=device).t().requires_grad_()
            other, more = batch(device), {"shape": x.shape} if step % 2 else {}
            model(x * 2, other, again=other, factor=2.0, **more).square().sum().backward()
            seen.append(x.grad)
        with pytest.raises((RuntimeError, IndexError), match=r"(?i)dimension"):
            model(x, other.sum(), again=other, factor=2.0)
        return seen, model

    compare(scenario, "cuda", "Net")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_changing_factors_keep_every_bit_and_split_no_graph(dtype, monkeypatch):
    graphs, run = [], capture.Program.run

    def counted(program, inputs):
        graphs.append(sum(isinstance(step, torch.cuda.CUDAGraph) for step in program.steps))
        return run(program, inputs)

    def scenario(device):
        model, seen = Net(lambda self, h, a: a * h.sin() + (1 - a) * h.exp()).cuda(), []
        for factor in [*(step / 19 for step in range(STEPS)), 1e-50, 1e300]:
            out = model(batch(device), factor)
            seen.append((out, torch.autograd.grad(out.sum(), list(model.parameters()))))
        return seen

    monkeypatch.setattr(capture.Program, "run", counted)
    compare(scenario, "cuda", "Net", dtype=dtype)
    assert set(graphs) == {1}


def in_bfloat16(self, hidden):
    with torch.autocast("cuda", torch.bfloat16):
        return (hidden @ self.first.weight @ self.first.weight.T).float()


@pytest.mark.parametrize(
    "extra",
    [
        in_bfloat16,
        lambda self, h: h * torch.cuda.get_device_capability(h.device)[0],
        lambda self, h: h * len(torch.cuda.get_device_name()),
        lambda self, h: h / torch.cuda.get_device_properties(0).multi_processor_count,
    ],
    ids=["autocast", "capability", "name", "properties"],
)
def test_a_call_that_asks_what_the_card_can_do(extra):
    def scenario(device):
        return train(Net(extra).to(device), device)

    compare(scenario, "cuda", "Net", 1e-6, torch.float32)


@pytest.mark.parametrize(
    "use",
    [
        lambda side, event: torch.cuda.current_stream().wait_stream(side),
        lambda side, event: side.synchronize(),
        lambda side, event: event.record(side),
        lambda side, event: torch.cuda.set_stream(torch.cuda.default_stream()),
        lambda side, event: torch.accelerator.current_stream(),
    ],
    ids=["wait_stream", "synchronize", "event", "set_stream", "accelerator"],
)
def test_a_call_that_uses_streams_is_told_so(use):
    side, event = torch.cuda.Stream(), torch.cuda.Event()

    def extra(self, hidden):
        use(side, event)
        return hidden

    compare(lambda device: train(Net(extra).to(device), device), "cuda")
    assert "uses streams or events" in entry("Net").reason
    assert entry("Net").replayed == 0
