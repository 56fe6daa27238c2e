"""What is tried, kept, skipped and given up, and what the ledger says of it."""

import copy
import gc
import inspect
import random
import sys
import threading
import weakref

import pytest
import torch
from replaying import STEPS, Net, batch, compare, enabled, entry, train
from torch import nn

import paceline
from paceline.replay import audit, ledger, patch, recorder, recording, skipping, timing, tracks
from paceline.replay.autograd import link
from paceline.replay.backends import eviction
from paceline.replay.engine import ENGINE
from paceline.replay.trace import opcodes, tracer


def variants(model):
    return ENGINE._slots[id(model)].region._tracks.variants()


def test_a_faster_replay_is_kept_and_its_times_reported(clock):
    compare(lambda device: train(Net(), device, steps=60), "cpu", "Net", mode="auto", share=0.85)
    assert (entry("Net").plain_ms, entry("Net").replay_ms) == pytest.approx((4, 1))


@pytest.mark.parametrize("plain_ms", [4, 400])
def test_a_slower_replay_is_dropped_with_its_times(clock, plain_ms):
    clock.plain, clock.replay = plain_ms / 1000, (plain_ms + 1) / 1000
    compare(lambda device: train(Net(), device, steps=60), "cpu", mode="auto")
    assert entry("Net").replayed < 8
    assert f"{plain_ms + 1}.00 ms against {plain_ms}.00 ms" in entry("Net").reason


def test_the_first_visit_to_many_tensors_counts_against_neither_side(clock, monkeypatch):
    bind, is_cold = recording.Recording.bind, [True]

    def visiting(made, arguments):
        clock.now += 0.005 * is_cold[0]
        is_cold[0] = False
        return bind(made, arguments)

    def scenario(device):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
        return train(model, device, lambda step: is_cold.__setitem__(0, True), steps=30)

    monkeypatch.setattr(recording.Recording, "bind", visiting)
    compare(scenario, "cpu", "Sequential", mode="auto")
    assert (entry("Sequential").plain_ms, entry("Sequential").replay_ms) == pytest.approx((4, 1))


@pytest.mark.parametrize("part", ["forward", "backward"])
@pytest.mark.parametrize("plain_ms", [4, 400])
def test_one_stall_does_not_cost_a_replay_its_place(clock, monkeypatch, part, plain_ms):
    clock.plain, clock.replay = plain_ms / 1000, plain_ms / 3000
    verdict, stalled = timing.Contest.verdict, []

    def after_a_stall(contest):
        for sample in contest.replayed:
            if not stalled and sample.backward is not None and not sample.is_spoiled:
                setattr(sample, part, getattr(sample, part) + 1)
                stalled.append(sample)
        return verdict(contest)

    monkeypatch.setattr(timing.Contest, "verdict", after_a_stall)
    compare(lambda device: train(Net(), device, steps=60), "cpu", "Net", mode="auto", share=0.85)
    assert stalled
    assert entry("Net").replay_ms == pytest.approx(plain_ms / 3)


@pytest.mark.parametrize("slow_steps", [5, 40])
def test_a_replay_that_won_only_in_a_slow_spell_is_dropped(clock, slow_steps):
    def scenario(device):
        def change(step):
            clock.plain, clock.replay = 0.008 if step < slow_steps else 0.004, 0.005
            clock.now += 0.1

        return train(Net(), device, change, steps=120)

    compare(scenario, "cpu", mode="auto")
    assert entry("Net").replayed < 2 * slow_steps
    assert "5.00 ms against 4.00 ms" in entry("Net").reason
    assert entry("Net").plain_ms is None


def test_a_close_win_outlasts_a_slow_spell_and_is_seldom_timed_again(clock):
    def scenario(device):
        def change(step):
            clock.plain, clock.replay = (0.006, 0.004) if step < 9 else (0.005, 0.007)

        return train(Net(), device, change, steps=300)

    compare(scenario, "cpu", "Net", mode="auto", share=0.95)
    assert (entry("Net").plain_ms, entry("Net").replay_ms) == pytest.approx((5, 4))


def test_graphs_make_way_for_each_audit_and_each_later_timing(clock, monkeypatch):
    ways = []
    monkeypatch.setattr(eviction, "make_way", ways.append)
    monkeypatch.setattr(audit, "_TIME_SHARE", 1e9)
    clock.replay = 0.003
    with enabled("auto"):
        model = Net()
        train(model, "cpu", steps=25, optimizer=paceline.skip(torch.optim.SGD(model.parameters())))
        (variant,) = variants(model)
    assert (variant.audits, len(ways)) == (1, 2)


@pytest.mark.parametrize("mode, most", [("auto", 0), ("always", tracks._MOST_VARIANTS)])
def test_ever_changing_shapes_keep_the_cache_bounded(mode, most):
    with enabled(mode), torch.no_grad():
        model = Net()
        for size in [*range(2, 100)] * 3:
            model(batch("cpu", size))
        assert len(variants(model)) == most
    assert "shapes" in entry("Net").reason


@pytest.mark.parametrize(("debt", "recorded"), [(1e6, 1), (-1e6, 3)])
def test_lesser_shapes_among_many_wait_until_replay_has_paid(clock, debt, recorded):
    sizes = [size for rare in range(10, 130, 2) for size in (2, 2, 2, 3, 4, rare, rare + 1)]
    with enabled("auto"), torch.no_grad():
        model = Net()
        for size in [*range(200, 210), *sizes]:
            model(batch("cpu", size))
            ENGINE._slots[id(model)].region._tracks.debt = debt
        assert len(variants(model)) == recorded


def test_state_that_keeps_changing_stops_being_recorded(clock, monkeypatch):
    monkeypatch.setattr(tracks, "_SPARE_TIME", 0)
    with enabled("auto"):
        model = Net(lambda self, hidden: hidden * self.phase)
        train(model, "cpu", lambda step: setattr(model, "phase", step // 4), steps=120)
        assert len(variants(model)) <= tracks._FREE_RECORDINGS
    assert "`phase`" in entry("Net").reason


class Talkative(Net):
    def forward(self, x):
        print(end="")
        return super().forward(x)


def test_a_refusal_names_its_line_and_its_children_are_replayed():
    compare(lambda device: train(Talkative(), device), "cpu", ["Linear", "BatchNorm1d"])
    found = entry("Talkative")
    assert (found.file, found.line) == (__file__, inspect.getsourcelines(Talkative)[1] + 2)
    assert found.replayed == 0 and "prints" in found.reason


def test_a_refusal_that_passes_is_forgotten():
    def scenario(device):
        model = Net()
        hook = model.register_forward_hook(lambda *args: print(end=""))
        return train(model, device, lambda step: step == 3 and hook.remove(), steps=30)

    compare(scenario, "cpu", "Net")
    assert entry("Net").reason is None


def test_a_refusal_that_comes_and_goes_stays_reported():
    def scenario(device):
        model = Net(lambda self, h: print(end="") or h if self.talks else h)
        return train(model, device, lambda i: setattr(model, "talks", i % 12 > 5), steps=65)

    compare(scenario, "cpu", ["Net", "BatchNorm1d"], share=0.3)
    assert "prints" in entry("Net").reason


def test_an_audit_that_meets_a_default_value_raises_no_alarm():
    def scenario(device):
        model = Net(lambda self, h, scale: h + torch.normal(h.detach(), scale))
        for special in range(6, 16):  # one of these is the audited call
            train(copy.deepcopy(model), device, args=lambda i, at=special: [1 + (i - at) / 32])
        return model

    compare(scenario, "cpu", "Net")


def test_a_second_look_that_would_evict_graphs_waits_until_that_is_cheap(clock, monkeypatch):
    recorded, record = [], recording.record

    def counted(call, root, *rest):
        recorded.append(type(root))
        return record(call, root, *rest)

    monkeypatch.setattr(recording, "record", counted)
    monkeypatch.setattr(eviction, "room_seconds", lambda expected: 2.0)
    monkeypatch.setattr(tracks, "time", clock)
    with enabled("auto"):
        model = Talkative()
        train(model, "cpu", steps=40)
        assert recorded.count(Talkative) == 1
        clock.now += 3.0 / tracks._SPARE_TIME
        train(model, "cpu", steps=2)
        assert recorded.count(Talkative) == 2


def through(module, x):
    return module(x)


@pytest.fixture
def no_skips_left(monkeypatch):
    monkeypatch.setattr(skipping, "_codes", set())


@pytest.mark.parametrize("how", ["class name", "function name", "module", "function"])
def test_skipping(how, no_skips_left):
    def scenario(device):
        model = Net(lambda self, hidden: through(self.inner, hidden))
        model.inner = nn.GRUCell(6, 6)
        if how in ("module", "function"):
            target = model.inner if how == "module" else through
            assert paceline.skip(target) is target
        return train(model, device)

    names = {"class name": ["GRUCell"], "function name": ["through"]}.get(how, [])
    compare(scenario, "cpu", "Linear", skip=names)
    assert entry("GRUCell").replayed == entry("Net").replayed == 0
    assert "skipped" in entry("GRUCell").reason and "skipped" in entry("Net").reason


def test_without_enable_only_the_marked_module_is_a_region():
    ledger.clear()
    try:
        marked, other = Net(), nn.Sequential(Net())
        assert paceline.replay(marked) is marked
        train(marked, "cpu")
        train(other, "cpu")
    finally:
        patch.uninstall()
    assert [found.name for found in ledger.entries()] == ["Net"]
    assert entry("Net").replayed


@pytest.mark.parametrize("verb", [paceline.replay, paceline.skip])
@pytest.mark.parametrize("target", [3, "Net", dict])
def test_only_modules_and_functions_can_be_marked(verb, target):
    with pytest.raises(TypeError, match="takes a module"):
        verb(target)


def test_disable_restores_torch_and_spares_a_pending_backward():
    def patched():
        return nn.Module.__call__, nn.DataParallel.forward, torch.cuda.empty_cache

    def scenario(device):
        model = Net()
        train(model, device)
        loss = model(batch(device)).sum()
        paceline.disable()
        loss.backward()
        return train(model, device)

    before = patched()
    compare(scenario, "cpu", "Net")
    assert patched() == before and entry("Net").calls == STEPS + 1


def test_an_optimizer_and_scheduler_made_before_enable():
    model = Net()
    optimizer = torch.optim.RMSprop(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    with enabled():
        train(model, "cpu", optimizer=optimizer)
    assert entry("RMSprop").replayed


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("how", ["wrapped", "in place", "part", "function"])
def test_compiled_code_is_left_alone(how):
    def scenario(device):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        model = Net(lambda self, hidden: (print(end=""), hidden)[1])
        if how == "wrapped":
            model = torch.compile(model, backend=backend)
        elif how == "in place":
            model.compile(backend=backend)
        elif how == "part":
            model = nn.Sequential(nn.Linear(4, 4), torch.compile(model, backend=backend))
        else:
            inner, model = model, nn.Linear(1, 1)
            model.forward = torch.compile(lambda x: inner(x) * model.weight, backend=backend)
        return train(model, device)[0], graphs

    compare(scenario, "cpu")
    assert not any(e.replayed for e in ledger.entries() if e.name in ("Net", "BatchNorm1d"))
    assert any("torch.compile" in (found.reason or "") for found in ledger.entries())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_and_export_see_the_real_model():
    def scenario(device):
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), batch(device)
        train(model, device)
        traced = torch.jit.trace(model, x)
        exported = torch.export.export(model, (x,)).module()
        return traced(x + 1), torch.fx.symbolic_trace(model).code, exported(x + 2)

    compare(scenario, "cpu", "SGD")


def test_another_thread_runs_as_written():
    def scenario(device):
        done = []
        thread = threading.Thread(target=lambda: done.append(train(Net(), device)))
        thread.start()
        thread.join()
        return done

    compare(scenario, "cpu")
    assert "thread" in entry("Net").reason


def test_a_debugger_sees_every_call():
    calls = []

    def debugger(frame, event, arg):
        if frame.f_code is Net.forward.__code__:
            calls.append(event)

    with enabled():
        previous = sys.gettrace()
        model = Net()
        train(model, "cpu")
        sys.settrace(debugger)
        try:
            train(model, "cpu")
        finally:
            sys.settrace(previous)
    assert len(calls) == STEPS and "debugger" in entry("Net").reason


@pytest.mark.parametrize(
    "where",
    [
        (recorder.Recorder, "_after"),
        (tracks.Tracks, "visit"),
        (opcodes, "handler"),
        (link, "Template"),
    ],
)
def test_a_fault_of_pacelines_costs_only_speed(monkeypatch, where):
    tracer._prepared.cache_clear()
    monkeypatch.setattr(*where, lambda *args: 1 / 0)
    compare(lambda device: train(Net(), device), "cpu", may_fail=True)
    assert "ZeroDivisionError" in entry("Net").reason


@pytest.mark.parametrize("step", range(1, 5))
def test_an_exception_in_any_phase_is_the_scripts_own(step):
    def scenario(device):
        model, seen = nn.Sequential(nn.Embedding(5, 4), Net()), []
        for number in range(STEPS):
            try:
                seen.append(model(torch.arange(5) + (number == step)))
            except IndexError as error:
                seen.append((str(error), error.__context__))
        return seen, model

    compare(scenario, "cpu", "Sequential", share=0.3)


def test_an_unused_operation_still_raises():
    with enabled():
        model = Net(lambda self, hidden, index: (hidden.index_select(0, index), hidden)[1]).eval()
        train(model, "cpu", args=lambda step: [torch.tensor([0])])
        with pytest.raises(IndexError):
            model(batch("cpu"), torch.tensor([9]))
    assert entry("Net").replayed


@pytest.mark.filterwarnings("ignore:std")
def test_a_kernels_warning_obeys_the_filters(capfd):
    model = Net(lambda self, hidden: hidden + hidden.detach()[:1].std(0).nan_to_num())
    compare(lambda device: train(copy.deepcopy(model).double(), device), "cpu", "Net")
    assert capfd.readouterr().err == ""


def test_a_new_object_at_each_call_is_named_and_its_children_replayed():
    def scenario(device):
        kept = [object() for _ in range(30)]
        return train(Net(lambda self, h, note: h), device, args=lambda s: [kept[s]], steps=30)

    compare(scenario, "cpu", "Linear")
    assert "new object" in entry("Net").reason


def test_a_redefined_step_lets_go_of_its_model():
    def trial():
        model = Net()
        step = paceline.replay(lambda x: model(x).sum().backward())
        for _ in range(STEPS):
            step(batch("cpu"))
        return weakref.ref(model.first.weight)

    with enabled():
        weight = trial()
        gc.collect()
        gc.collect()
        assert entry("<lambda>").replayed and weight() is None


def test_the_summary_leaves_pythons_generator_alone(capsys):
    paceline.enable(replay="always")
    train(Net(), "cpu")
    state = random.getstate()
    paceline.disable()
    assert random.getstate() == state and "Replayed" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_a_module_that_calls_itself_without_the_index_is_replayed_there(clock, mode):
    class Learner(Net):
        def forward(self, x, index=None):
            return super().forward(x) if index is None else self(x) * index

    def scenario(device):
        model = Learner()
        return [model(batch(device), index) for index in range(200)]

    compare(scenario, "cpu", mode=mode)
    assert entry("Learner").replayed > 170


@pytest.mark.parametrize("sizes", [1, 3])
def test_the_children_of_a_module_that_is_given_a_batchs_index_are_replayed(sizes):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x, index):
            return self.net(x) * index

    def scenario(device):
        model = Outer()
        return [model(batch(device, 4 + index % sizes), index) for index in range(60)]

    compare(scenario, "cpu", "Net")
    assert entry("Outer").reason == "takes an integer that keeps changing"
