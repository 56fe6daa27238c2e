"""`--tune` on whole scenarios: results to rounding, usual layouts, the budget and the cache."""

import concurrent.futures
import json
import logging
import os
import sys

import launching
import pytest
import torch
from replaying import Net, assert_same, compare, enabled, entry, fresh, on_each_device, train
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import paceline
from paceline.replay import ledger
from paceline.replay.autograd import saved
from paceline.replay.backends import loop, trial
from paceline.replay.engine import ENGINE
from paceline.replay.tuning import accuracy, budget, fusing, kernels, layouts, store, tuner

ROUNDING = 1e-9


class Residual(nn.Module):
    def __init__(self, width=8, blocks=3):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(True)
            )
            for _ in range(blocks)
        )
        self.head = nn.Linear(width * 16, 3)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(nn.functional.max_pool2d(x, 2).view(len(x), -1)), x


def images(device):
    return torch.randn(6, 8, 8, 8).to(device).requires_grad_()


def training(device, steps=10):
    model, seen = Residual().to(device), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for _ in range(steps):
        x = images(device)
        logits, features = model(x)
        optimizer.zero_grad()
        (logits.square().mean() + features.mean()).backward()
        optimizer.step()
        seen.append((logits, features, x.grad))
    return model, seen, optimizer.state_dict()


class Uncompiled(kernels.Kernel):
    """Runs a group's own operations, so that the rest is tested without a compiler's delay."""

    made = 0

    def __init__(self, piece):
        self._piece = piece
        Uncompiled.made += 1

    def __call__(self, *inputs):
        return loop.run(self._piece, inputs)


@pytest.fixture
def uncompiled(monkeypatch, tmp_path):
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path))
    monkeypatch.setattr(fusing, "Kernel", Uncompiled)
    monkeypatch.setattr(Uncompiled, "made", 0)


def tuned(scenario, device, name="Residual", tune=600, **options):
    return compare(scenario, device, name, ROUNDING, tune=tune, **options)


@on_each_device
def test_training_with_compiled_kernels_gives_the_same_results_in_the_usual_layouts(device, capsys):
    tuned(training, device)
    assert entry("Residual").tuned == [tuner.CHANNELS_LAST, tuner.FUSED]
    assert entry("SGD").tuned == ["a fused optimizer"]
    said = capsys.readouterr().err
    assert "tuning: compiling group 1 of" in said and "keeps its" not in said


@pytest.mark.gpu
@pytest.mark.parametrize("is_mixed", [False, True])
def test_gradients_are_about_as_near_to_float64_as_plain_pythons(is_mixed):
    def gradients(dtype, mixed):
        with fresh(torch.float32):
            model, x = Residual(32).cuda().to(dtype), torch.randn(32, 32, 8, 8).cuda().to(dtype)
        for _ in range(6):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
                logits, _ = model(x)
            logits.float().square().mean().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()]).double()

    exact, plain = gradients(torch.float64, False), gradients(torch.float32, is_mixed)
    with enabled(tune=600):
        ours = gradients(torch.float32, is_mixed)
    assert tuner.FUSED in entry("Residual").tuned
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()


@on_each_device
def test_backward_passes_first_met_after_tuning_see_the_usual_layouts(device, uncompiled):
    def scenario(device):
        model, seen = Residual().to(device), []
        for step in range(16):
            x = images(device)
            (logits, features), (other, _) = model(x), model(2 * x)
            if step >= 6:
                (slope,) = torch.autograd.grad(
                    features.sin().sum(), x, create_graph=step >= 10, retain_graph=True
                )
                seen.append(slope.detach())
                logits = logits + slope.square().mean()
            seen += torch.autograd.grad((logits * other).sum(), [x, *model.parameters()])
        return model, seen

    tuned(scenario, device)
    assert tuner.CHANNELS_LAST in entry("Residual").tuned


def test_a_first_backward_pass_holds_few_copies_of_the_activations(uncompiled, monkeypatch):
    copies, alive = [], []

    def copy(tensor, stride):
        made = layouts.with_stride(tensor, stride)
        if made is not tensor:
            copies.append(StorageWeakRef(made.untyped_storage()))
            alive.append(sum(not each.expired() for each in copies))
        return made

    monkeypatch.setattr(saved, "with_stride", copy)
    with enabled(tune=600), fresh(torch.float64):
        model = Residual(blocks=12)
        for step in range(6):
            loss = model(images("cpu"))[0].sum()
            if step >= 4:
                loss.backward()
    assert len(copies) >= 24 and max(alive) <= 4


def test_a_backward_pass_in_another_layout_holds_few_copies_too(uncompiled, monkeypatch):
    def scenario(device):
        model = Residual(blocks=12)
        losses = [model(images(device))[0].sum() for _ in range(8)]
        for loss in reversed(losses):  # so it is tuned for the last calls, and meets the first
            loss.backward()
        return model

    def copy(tensor, stride):
        made = with_stride(tensor, stride)
        if made is not tensor and not budget.is_being_spent():
            copies.append(StorageWeakRef(made.untyped_storage()))
            alive.append(sum(not each.expired() for each in copies))
        return made

    copies, alive, with_stride = [], [], layouts.with_stride
    monkeypatch.setattr(layouts, "with_stride", copy)
    tuned(scenario, "cpu")
    assert len(copies) >= 24 and max(alive) <= 4


@on_each_device
def test_a_call_from_before_tuning_can_still_run_backward_after_it(device, uncompiled):
    def scenario(device):
        model = Residual().to(device)
        losses = [model(images(device))[0].sum() for _ in range(8)]
        for loss in reversed(losses):
            loss.backward()
        return model

    tuned(scenario, device)


@on_each_device
def test_replicas_are_tuned(device, uncompiled):
    def scenario(device):
        model = nn.DataParallel(Residual().to(device))
        for _ in range(12):
            model(images(device))[0].square().mean().backward()
        return model

    tuned(scenario, device, replicas=2)
    assert entry("Residual").tuned == [tuner.CHANNELS_LAST, tuner.FUSED]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_onednn_never_gets_a_layout_in_which_it_corrupts_memory(uncompiled, monkeypatch, is_mixed):
    def scenario(device):
        model = Residual()
        for _ in range(8):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
                logits, _ = model(images(device))
            logits.square().mean().backward()
        return model

    moved = []
    monkeypatch.setattr(layouts, "channels_last", lambda *args: moved.append(args))
    compare(scenario, "cpu", "Residual", dtype=torch.float32, tune=600)
    assert not moved and entry("Residual").tuned == [tuner.FUSED]


class Renormalised(Residual):
    def forward(self, x):
        with torch.no_grad():
            weight = self.head.weight
            weight.copy_(weight / (weight.square().sum(1, keepdim=True).sqrt() + 1e-4))
        return super().forward(x)


def tuning_on_a_rank(device, kind):
    """What was tuned before any backward pass."""
    with pytest.MonkeyPatch.context() as patch, enabled(tune=600), fresh(torch.float64):
        patch.setattr(fusing, "Kernel", Uncompiled)
        model = kind().to(device)
        for _ in range(8):
            model(images(device))
    return entry(kind.__name__).replayed, entry(kind.__name__).tuned


@pytest.mark.parametrize("kind", [Residual, Renormalised])
def test_a_rank_tunes_no_pass_that_writes_a_weight(ranks, kind):
    for replayed, changes in ranks.call(tuning_on_a_rank, kind):
        assert replayed and (tuner.FUSED in changes) == (kind is Residual)


class Scaled(nn.Module):
    def forward(self, x, scale):
        return (((x * scale).relu() * 2).abs() / scale).neg().abs()


@on_each_device
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_scale_beyond_half_precision_is_not_rounded_to_it(device, kind):
    def scenario(device):
        x = torch.full((64,), 1e-3, dtype=torch.float16, device=device, requires_grad=True)
        model, scales = Scaled(), [1000.0 * step for step in range(1, 10)] + [7e4, 8e4]
        return [model(x, kind(scale)) for scale in scales]

    results = compare(scenario, device, "Scaled", dtype=torch.float32, tune=600)
    assert results[-1].isfinite().all() and tuner.FUSED in entry("Scaled").tuned


class Reshaping(nn.Module):
    def __init__(self, reshaped):
        super().__init__()
        self.reshaped = reshaped

    def forward(self, x):
        return ((x * self.reshaped(x)).sin() + x).tanh() * x


@on_each_device
@pytest.mark.parametrize(
    "reshaped",
    [lambda x: x.exp().sum(1).unsqueeze_(1), lambda x: torch.mm(x, x, out=x.new_empty(0))],
)
def test_a_tensor_that_is_reshaped_in_place_stays_out_of_compiled_kernels(device, reshaped, capsys):
    def scenario(device):
        model = Reshaping(reshaped)
        return [model(torch.randn(4, 4).to(device)) for _ in range(10)]

    tuned(scenario, device, "Reshaping")
    assert entry("Reshaping").tuned == [tuner.FUSED]
    assert "keeps its" not in capsys.readouterr().err


class Transposing(nn.Conv2d):
    def forward(self, x):
        return super().forward((x + 100).transpose_(2, 3))


@on_each_device
def test_an_image_that_is_transposed_in_place_stays_transposed(device, uncompiled):
    def scenario(device):
        model = Transposing(1, 4, 3).to(device)
        return [model(torch.randn(2, 1, 6, 6).to(device)) for _ in range(10)]

    tuned(scenario, device, "Transposing")


def test_what_torch_logs_while_compiling_is_not_shown(monkeypatch):
    logger, shown = logging.getLogger("torch._subclasses.fake_tensor"), []
    monkeypatch.setattr(logging.StreamHandler, "emit", lambda _, record: shown.append(record.msg))
    monkeypatch.setattr(kernels, "make_fx", lambda *_, **__: logger.error("inside") or 1 / 0)
    tuned(training, "cpu")
    logger.error("outside")
    assert set(shown) == {"outside"}


def test_the_script_keeps_its_recursion_limit(monkeypatch):
    limit, raised = sys.getrecursionlimit(), []

    def compiler(*_, **__):
        sys.setrecursionlimit(2 * limit)
        raised.append(sys.getrecursionlimit())
        raise RuntimeError("no compiler")

    monkeypatch.setattr(kernels, "make_fx", compiler)
    tuned(training, "cpu")
    assert raised and sys.getrecursionlimit() == limit


def test_an_optimizer_inside_a_whole_step_is_fused_and_reported(uncompiled):
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight])
    with enabled(tune=600):

        @paceline.replay
        def whole():
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

        for _ in range(8):
            whole()
    assert entry("whole").replayed and "a fused optimizer" in entry("whole").tuned


def test_a_kernel_that_is_wrong_is_not_used(uncompiled, monkeypatch):
    call = Uncompiled.__call__
    monkeypatch.setattr(Uncompiled, "__call__", lambda *a: [x * 1.00001 for x in call(*a)])
    tuned(training, "cpu")
    assert Uncompiled.made and entry("Residual").tuned == [tuner.CHANNELS_LAST]


def test_a_fault_that_the_first_batch_hides_is_found(uncompiled, monkeypatch, capsys):
    def scenario(device):
        model = Reshaping(torch.ones_like)
        return [model(torch.randn(4, 4) * (step > 6)) for step in range(10)]

    call = Uncompiled.__call__
    monkeypatch.setattr(Uncompiled, "__call__", lambda *a: [1.05 * x for x in call(*a)])
    tuned(scenario, "cpu", "Reshaping")
    assert "differ on random inputs" in capsys.readouterr().err


def test_a_compiler_that_fails_costs_only_speed(uncompiled, monkeypatch, capsys):
    monkeypatch.setattr(Uncompiled, "__init__", lambda *_: 1 / 0)
    tuned(training, "cpu")
    assert capsys.readouterr().err.count("a group keeps its kernels: division by zero") == 1


def test_a_missing_compiler_is_tried_only_a_few_times(uncompiled, monkeypatch, capsys):
    tries = []
    monkeypatch.setattr(Uncompiled, "__init__", lambda *_: tries.append(0) or 1 / 0)
    monkeypatch.setattr(fusing, "_MOST_FAILURES", 1)
    tuned(training, "cpu")
    assert len(tries) == 1 and "group 1 of 2" in capsys.readouterr().err


def test_a_compiled_sum_survives_more_threads(tmp_path):
    launching.write(
        tmp_path,
        "threads.py",
        """
        import os
        import torch

        class Energy(torch.nn.Module):
            def forward(self, x):
                return (2 * x).tanh().square().mean()

        model, x = Energy(), torch.randn(1024, 1024, dtype=torch.float64)
        for step in range(12):
            torch.set_num_threads(os.cpu_count() * (1 if step < 8 else 4))
            assert torch.allclose(model(x), Energy.forward(None, x))
        """,
    )
    ran = launching.run(tmp_path, "--tune", "--replay", "always", "threads.py")
    assert ran.status == 0 and tuner.FUSED in ran.stderr, ran.stderr


def around_a_first_tuning(folder, device, before, after, **env):
    """Runs those two parts of a script around a compilation, and gives what they print."""
    calls = f"""
        import torch

        class Energy(torch.nn.Module):
            def forward(self, x):
                return (2 * x).tanh().square().mean()

        model, x = Energy(), torch.randn(64, 64, device="{device}")
        for _ in range(8):
            model(x)
    """
    launching.write(folder, "s.py", before, calls, after)
    env["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "code")
    ran = launching.run(folder, "--tune", "--replay", "always", "s.py", env=env)
    assert ran.status == 0 and tuner.FUSED in ran.stderr, ran.stderr
    return ran.stdout


@on_each_device
def test_compiling_leaves_no_workers_behind(tmp_path, device):
    before = "import threading, psutil"
    after = """
        pools = [each for each in threading.enumerate() if "ThreadPool" in each.name]
        print(pools, psutil.Process().children())
    """
    said = around_a_first_tuning(tmp_path, device, before, after, TORCHINDUCTOR_COMPILE_THREADS="2")
    assert said == "[] []\n"


@on_each_device
def test_compiling_leaves_the_process_to_the_script(tmp_path, device):
    before = """
        import logging, multiprocessing, os, sys, tempfile, threading
        import torch

        logging.basicConfig(stream=sys.stdout, level=logging.DEBUG)
    """
    after = """
        print(threading.enumerate() == [threading.main_thread()])
        try:
            torch.distributions.Normal(0.0, -1.0)
        except ValueError:
            print("checked")
        multiprocessing.set_start_method("spawn")
        os.environ["TMPDIR"] = os.getcwd()
        print(tempfile.gettempdir() == os.getcwd())
    """
    assert around_a_first_tuning(tmp_path, device, before, after) == "True\nchecked\nTrue\n"


def test_no_time_means_plain_pythons_bits(uncompiled, capsys):
    compare(training, "cpu", "Residual", tune=0)
    assert not Uncompiled.made and not any(each.tuned for each in ledger.entries())
    assert "the time is up" in capsys.readouterr().err


@pytest.fixture
def rigged(uncompiled, clock, monkeypatch):
    """Whatever is tried second measures faster, or slower. Gives the list of what was timed."""
    timed = []

    def timing(tape, *rest):
        timed.append(tape)
        return trial.Timing(1.0 if len(timed) % 2 else timed_second[0], 0)

    timed_second = [0.5]
    monkeypatch.setattr(trial, "timed", timing)
    monkeypatch.setattr(fusing, "_LEAST_SECONDS", 0)
    return timed, timed_second


def measured(tune=600):
    tuned(lambda d: training(d, 20), "cpu", mode="auto", tune=tune, share=0.3)
    return entry("Residual").tuned


def test_what_measures_slower_is_not_kept(rigged):
    rigged[1][0] = 1.0
    assert measured() == [] and rigged[0]


@pytest.mark.parametrize(
    ("sampled", "seconds", "is_kept"), [(4000, 0.85, True), (2, 0.85, False), (2, 0.7, True)]
)
def test_a_layout_must_win_by_more_on_a_small_part_of_its_pass(
    rigged, monkeypatch, sampled, seconds, is_kept
):
    monkeypatch.setattr(tuner, "_SAMPLED_KERNELS", sampled)
    rigged[1][0] = seconds
    assert (tuner.CHANNELS_LAST in measured()) == is_kept


def test_a_second_start_measures_nothing(rigged):
    first, timed = measured(), rigged[0]
    timed.clear()
    assert measured() == first == [tuner.CHANNELS_LAST, tuner.FUSED] and not timed


def test_what_the_compiler_failed_on_is_tried_at_the_next_start(rigged, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Uncompiled, "__init__", lambda *_: 1 / 0)
        assert measured() == [tuner.CHANNELS_LAST]
    assert measured() == [tuner.CHANNELS_LAST, tuner.FUSED]
    rigged[0].clear()
    assert measured() == [tuner.CHANNELS_LAST, tuner.FUSED] and not rigged[0]


def test_a_kernel_that_was_wrong_is_not_tried_at_the_next_start(rigged, monkeypatch):
    call = Uncompiled.__call__
    monkeypatch.setattr(Uncompiled, "__call__", lambda *a: [x + 1 for x in call(*a)])
    assert measured() == [tuner.CHANNELS_LAST]
    made = Uncompiled.made
    assert measured() == [tuner.CHANNELS_LAST] and Uncompiled.made == made > 0


def test_a_second_start_does_not_try_a_layout_that_was_less_accurate(rigged, monkeypatch, capsys):
    move, errors = layouts.channels_last, [accuracy.Error(1e-4, 1e-3, 0.0)]
    monkeypatch.setattr(layouts, "channels_last", lambda *a: move(*a)._replace(errors=errors))
    assert measured() == [tuner.FUSED] and "keeps its layout" in capsys.readouterr().err
    assert measured() == [tuner.FUSED] and "keeps its layout" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "\0\xff",
        lambda text: "[]",
        lambda text: json.dumps(json.loads(text) | {"choice": {"channels_last": "yes"}}),
        lambda text: json.dumps(json.loads(text) | {"schema": 2}),
        lambda text: "[" * 100_000,
    ],
)
def test_a_corrupt_cache_is_measured_again(rigged, spoil):
    first, timed = measured(), rigged[0]
    for file in store.folder().iterdir():
        file.write_text(spoil(file.read_text()))
    timed.clear()
    assert measured() == first and timed


@on_each_device
def test_a_second_start_generates_no_code_unless_inductors_cache_is_corrupt(
    device, monkeypatch, tmp_path
):
    from torch._inductor.graph import GraphLowering

    def scenario(device):
        return train(Net().to(device), device)

    def generated():
        calls.clear()
        tuned(scenario, device, "Net")
        assert tuner.FUSED in entry("Net").tuned
        return len(calls)

    calls, codegen = [], GraphLowering.codegen
    monkeypatch.setattr(GraphLowering, "codegen", lambda self: calls.append(0) or codegen(self))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    first = generated()
    assert first > 0 and generated() == 0
    for file in (*tmp_path.glob("fxgraph/**/*"), *tmp_path.glob("aotautograd/**/*")):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:100])
    assert generated() == first


def test_a_cache_that_cannot_be_written_is_reported_once(rigged, monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "file"))
    assert measured() and capsys.readouterr().err.count("choices are not saved") == 1


def test_a_search_that_ran_out_of_time_goes_on_with_a_larger_budget(rigged, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "_SHARE", 0)
        patch.setattr(tuner, "_FORWARD_SHARE", 0)
        assert measured() == [tuner.CHANNELS_LAST]
    assert measured() == [tuner.CHANNELS_LAST]
    assert measured(tune=601) == [tuner.CHANNELS_LAST, tuner.FUSED]


def test_a_pass_that_found_the_time_spent_waits_for_a_larger_budget(rigged, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(budget, "left", lambda: 0.0)
        assert measured() == []
    assert measured() == [] and not rigged[0]
    assert "a larger budget tunes more" in capsys.readouterr().err
    assert measured(tune=601) == [tuner.CHANNELS_LAST, tuner.FUSED]


def test_progress_gives_the_budget_as_it_was_set(capsys):
    with enabled(tune=0.5):
        budget.progress("compiling")
    assert "compiling (0 of 0.5 s)" in capsys.readouterr().err


def test_readers_never_see_half_of_what_others_write(uncompiled):
    choices = [tuner.Choice(True, [str(writer)] * 20_000) for writer in range(4)]
    store.save("key", choices[0])

    def churn(choice):
        return [(store.save("key", choice), store.load("key", tuner.Choice)) for _ in range(10)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        seen = [pair for pairs in pool.map(churn, choices) for pair in pairs]
    assert all(error is None and choice in choices for error, choice in seen)
    assert os.listdir(store.folder()) == ["key.json"]


OPTIMIZERS = {
    "Adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True),
    "AdamW": lambda p: torch.optim.AdamW(p, 0.01, maximize=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True, weight_decay=0.1),
}


@on_each_device
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fused_optimizer_keeps_its_state_as_the_script_knows_it(device, name, uncompiled):
    def scenario(device):
        weights = [nn.Parameter(torch.randn(n, 3).to(device)) for n in (2, 5, 7)]
        optimizer = OPTIMIZERS[name](weights)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(20):
            for index, weight in enumerate(weights):
                weight.grad = None if (step, index) == (12, 1) else torch.randn_like(weight)
            optimizer.step()
            schedule.step()
        return weights, optimizer.state_dict()

    tuned(scenario, device, name)
    assert entry(name).tuned == ["a fused optimizer"]


@on_each_device
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_backward_pass_after_a_fused_step_is_still_rejected(device, kind, uncompiled):
    with enabled(tune=600):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))).to(device)
        optimizer = kind(model.parameters(), 1e-3)
        for _ in range(12):
            loss = model(torch.ones(2, 4, device=device)).sum()
            loss.backward(retain_graph=True)
            optimizer.step()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert entry(kind.__name__).tuned == ["a fused optimizer"] and entry(kind.__name__).replayed


@on_each_device
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
@pytest.mark.parametrize("tie", ["listed twice", "same memory", "overlapping"])
def test_weights_that_share_memory_keep_their_update(device, name, tie, uncompiled):
    def scenario(device):
        flat = torch.randn(12).to(device)
        first = nn.Parameter(flat[:8])
        other = nn.Parameter(flat[4:] if tie == "overlapping" else flat[:8])
        weights = [first, first if tie == "listed twice" else other]
        optimizer = OPTIMIZERS[name](weights)
        optimizer.param_groups[0]["foreach"] = False  # whose kernels would race on a GPU
        for _ in range(8):
            for weight in weights:
                weight.grad = weight.detach().cos()
            optimizer.step()
        return flat

    compare(scenario, device, tune=600)
    assert "a fused optimizer" not in entry(name).tuned


def tied(first, second):
    second.data = first.data


def transposed(first, second):
    second.grad = second.grad.t()


def negated(first, second):
    second.grad = torch._neg_view(second.grad)


def expanded(first, second):
    second.grad = second.grad[:1].expand(3, 3)


def shared(first, second):
    second.grad = first.grad


@on_each_device
@pytest.mark.parametrize("change", [tied, transposed, negated, expanded, shared])
def test_tensors_that_stop_suiting_the_fused_update_get_the_usual_one(
    device, change, uncompiled, monkeypatch
):
    def scenario(device):
        weights = [nn.Parameter(torch.randn(3, 3).to(device)) for _ in range(2)]
        optimizer = torch.optim.Adam(weights, 0.1, foreach=False)
        for step in range(10):
            for weight in weights:
                weight.grad = weight.detach().cos()
            if step >= 6:
                change(*weights)
            optimizer.step()
        return weights

    changes = []
    monkeypatch.setattr(ENGINE, "note_tuning", changes.append)
    compare(scenario, device, tolerance=1e-6, tune=600, skip=["Adam"])
    assert changes == ["a fused optimizer"] * 6


@on_each_device
@pytest.mark.parametrize("skip", [[], ["Adam"]])
@pytest.mark.parametrize("step", [lambda other: other, lambda other: other.reshape(1).clone()])
def test_unusual_counts_of_steps_get_the_usual_update(device, step, skip, uncompiled):
    def scenario(device):
        weights = [nn.Parameter(torch.randn(3).to(device)) for _ in range(2)]
        optimizer = torch.optim.Adam(weights, 0.1, foreach=False)
        for number in range(12):
            for weight in weights:
                weight.grad = weight.detach().cos()
            if number == 6:
                optimizer.state[weights[1]]["step"] = step(optimizer.state[weights[0]]["step"])
            optimizer.step()
        return weights

    compare(scenario, device, tolerance=1e-6, tune=600, skip=skip)
    assert "a fused optimizer" in entry("Adam").tuned


@pytest.mark.parametrize("skip", [[], ["Adam"]])
@pytest.mark.parametrize("rise", [0, 0.01])
def test_a_beta_of_one_is_still_an_error(skip, rise, uncompiled):
    weight = nn.Parameter(torch.ones(3))
    weight.grad, optimizer = torch.ones(3), torch.optim.Adam([weight])
    with enabled(tune=600, skip=skip):
        for step in range(14):
            optimizer.param_groups[0]["betas"] = (0.5 + rise * step, 0.999)
            optimizer.step()
        assert entry("Adam").tuned == ["a fused optimizer"]
        assert skip or entry("Adam").replayed > 5
        optimizer.param_groups[0]["betas"] = (1.0, 0.999)
        with pytest.raises(ZeroDivisionError):
            optimizer.step()


@on_each_device
def test_a_decay_that_falls_to_zero_lets_nesterov_change_the_gradients(device, uncompiled):
    def scenario(device):
        weight, gradients = nn.Parameter(torch.randn(5).to(device)), []
        optimizer = torch.optim.SGD([weight], 0.1, 0.9, nesterov=True, foreach=True)
        for step in range(30):
            optimizer.param_groups[0]["weight_decay"] = max(0.0, (15 - step) / 100)
            weight.grad = weight.detach().cos()
            optimizer.step()
            gradients.append(weight.grad)
        return weight, gradients

    tuned(scenario, device, "SGD")
    assert entry("SGD").tuned == ["a fused optimizer"]


def test_half_precision_weights_keep_their_update(uncompiled):
    def scenario():
        weight = nn.Parameter(torch.linspace(0, 1, 50).bfloat16())
        optimizer = torch.optim.Adam([weight], 0.01)
        for _ in range(8):
            weight.grad = weight.detach().cos()
            optimizer.step()
        return weight

    with enabled(tune=600):
        actual = scenario()
    assert_same(actual, scenario(), 0.0)


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--tune-budget 5", "tuning is not on"),
        ("--tune --tune-budget -1", "zero or more seconds"),
        ("--tune --tune-budget nan", "zero or more seconds"),
        ("--tune --replay off", "tuning needs replay"),
    ],
)
def test_options_that_make_no_sense_are_refused(tmp_path, options, cause):
    launching.write(tmp_path, "s.py", "print('ran')")
    outcome = launching.run(tmp_path, *options.split(), "s.py")
    assert outcome.status == 2 and cause in outcome.stderr and not outcome.stdout


def test_enable_checks_its_tuning_arguments():
    with pytest.raises(TypeError, match="tune must be True or False"):
        paceline.enable(tune=60)
    with pytest.raises(ValueError, match="tuning is not on"):
        paceline.enable(tune_budget=60)


def test_the_flag_reaches_the_script_and_the_report(tmp_path):
    script = """
        import torch
        weight = torch.nn.Parameter(torch.ones(9))
        optimizer = torch.optim.Adam([weight])
        for _ in range(6):
            weight.grad = weight.detach().sin()
            optimizer.step()
    """
    launching.write(tmp_path, "s.py", script)
    outcome = launching.run(tmp_path, "--tune", "--replay", "always", "--report", "r.json", "s.py")
    (region,) = json.loads((tmp_path / "r.json").read_text())["regions"]
    assert region["tuned"] == ["a fused optimizer"] and "with a fused optimizer" in outcome.stderr
