"""The script's own functions become regions unaided, and stay what they were to the script."""

import copy
import gc
import inspect
import marshal
import pickle
import sys
import traceback
import types
import warnings
import weakref

import pytest
import torch
from replaying import Net, batch, compare, enabled, entry, on_each_device
from torch import nn
from torch._dynamo.utils import counters

from paceline.replay import ledger
from paceline.replay.finding import finder, stand_in, survey
from paceline.replay.finding.finder import FINDER
from paceline.replay.trace import variables
from paceline.replay.tuning import budget
from paceline.report.summary import summarize

pytestmark = pytest.mark.skipif(variables.ARE_COPIED, reason="Python 3.10 has no surveys")

STEPS = 24


def blend(average, model, decay=0.9, *, buffers=True):
    with torch.no_grad():
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.mul_(decay).add_(new, alpha=1 - decay)
        for old, new in zip(average.buffers(), model.buffers(), strict=True) if buffers else ():
            old.copy_(new)


def focal(logits, target):
    chance = logits.log_softmax(1).gather(1, target[:, None])
    return -((1 - chance.exp()) ** 2 * chance).mean()


def loop(device, after, loss=lambda out: out.square().mean(), steps=STEPS):
    model = Net().to(device)
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    seen = []
    for step in range(steps):
        optimizer.zero_grad()
        loss(model(batch(device))).backward()
        seen.append(after(step, model, average))
        optimizer.step()
    return model, average, seen


def found():
    return {e.name.rpartition(".")[2] for e in ledger.entries() if e.found and e.replayed}


@on_each_device
def test_a_moving_average_with_a_changing_decay(device):
    after = lambda step, model, average: blend(average, model, (1 + step) / (10 + step))  # noqa: E731
    compare(lambda d: loop(d, after), device, "blend")


@on_each_device
def test_a_loss(device):
    target = torch.tensor([0, 1, 2, 1, 0], device=device)
    compare(lambda d: loop(d, lambda *_: None, lambda out: focal(out, target)), device, "focal")


@on_each_device
def test_clipping_of_a_generator_of_parameters(device):
    clip = nn.utils.clip_grad_norm_
    compare(
        lambda d: loop(d, lambda _, m, a: clip(m.parameters(), 0.05)), device, "clip_grad_norm_"
    )


@on_each_device
def test_a_function_that_differentiates_models_between_its_loops_is_one_region(device):
    def look_ahead(step, model, virtual):
        weights = list(model.parameters())
        slopes = torch.autograd.grad(
            model(torch.ones(5, 4, device=device).cumsum(0)).norm(), weights
        )
        with torch.no_grad():
            for weight, moved, slope in zip(weights, virtual.parameters(), slopes, strict=True):
                moved.copy_(weight - 0.1 * slope)
        return virtual(torch.randn(5, 4, device=device)).detach()

    compare(lambda d: loop(d, lambda _, m, v: look_ahead(0, m, v)), device, ["look_ahead", "Net"])


@on_each_device
@pytest.mark.parametrize("replicas", [None, 2])
def test_a_function_is_found_beside_a_data_parallel_that_has_no_optimizer(device, replicas):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("DataParallel would move the model to the GPU")

    def scenario(device):
        model, average = nn.DataParallel(Net().to(device), [0]), Net().to(device)
        for _ in range(STEPS):
            model(batch(device, 6)).sum().backward()
            blend(average, model)
        return model, average

    compare(scenario, device, "blend", replicas=replicas)
    assert entry("blend").calls > STEPS - 4


def test_a_loop_over_batches_is_left_to_its_model():
    def evaluate(model, batches):
        return [model(x).sum() for x in batches]

    with enabled():
        model = Net()
        for _ in range(8):
            evaluate(model, [torch.randn(5, 4)] * 6)
    assert entry("Net").replayed >= 40 and not any(e.found for e in ledger.entries())


def test_a_function_that_calls_backward_is_left_alone_and_its_parts_are_not():
    def step(model, average):
        for _ in range(2):
            model(batch("cpu")).sum().backward()
        blend(average, model)

    def scenario(device):
        model, average = Net(), Net()
        for _ in range(STEPS):
            step(model, average)
        return model, average

    compare(scenario, "cpu", ["Net", "blend"])
    assert found() == {"blend"}


def test_a_function_that_begins_to_call_backward_later_is_not_replayed_then():
    def penalty(model, learns):
        total = sum(p.square().sum() for p in model.parameters())
        if learns:
            total.backward()
        return total.detach()

    def scenario(device):
        counts = []
        after = lambda step, m, _: (penalty(m, step >= 10), counts.append(replays()))[0]  # noqa: E731
        result = loop(device, after)
        assert len(set(counts[10:])) == 1
        return result

    def replays():
        return sum(e.replayed for e in ledger.entries() if e.found)

    compare(scenario, "cpu")
    assert found() == {"penalty"}


def test_the_callees_of_a_refused_function_get_their_turn():
    def chores(log, model, average):
        log.append(0)
        blend(average, model)

    log = []
    compare(lambda d: loop(d, lambda _, m, a: chores(log, m, a)), "cpu", "blend")
    assert len(log) == 2 * STEPS and "__wrapped__" not in vars(chores)
    assert "chores" not in "".join(map(str, summarize(ledger.entries())))


def test_a_later_phase_is_surveyed_too():
    after = lambda step, model, average: blend(average, model) if step > 100 else None  # noqa: E731
    compare(lambda d: loop(d, after, steps=300), "cpu", "blend")


@pytest.mark.parametrize("seconds, surveys", [(0.0, 1), (1e6, 2)])
def test_a_later_survey_waits_until_it_is_a_small_share_of_the_time(monkeypatch, seconds, surveys):
    clock, begun, start = types.SimpleNamespace(perf_counter=lambda: 0.0), [], survey.Survey.start
    monkeypatch.setattr(finder, "time", clock)
    monkeypatch.setattr(survey.Survey, "start", lambda *args: begun.append(start(*args)))
    with enabled("auto"):
        model = nn.Linear(2, 2)
        for step in range(700):
            if step == 600:
                assert len(begun) == 1
                clock.perf_counter = lambda: seconds
            model(torch.ones(2))
    assert len(begun) == surveys


def test_a_long_survey_ends_between_steps_and_so_finds_the_outermost_function(monkeypatch):
    def chores(model, average):
        blend(average, model)
        return [p.detach().norm() for _ in range(50) for p in average.parameters()]

    monkeypatch.setattr(survey, "_ENOUGH_EVENTS", 1000)
    compare(lambda d: loop(d, lambda _, m, a: chores(m, a)), "cpu", "chores")
    assert found() == {"chores"}


def test_a_skipped_function_is_not_touched():
    compare(lambda d: loop(d, lambda _, m, a: blend(a, m)), "cpu", "Net", skip=["blend"])
    assert not found()


def test_a_found_function_looks_the_same_and_gets_its_code_back():
    looks = (inspect.signature, inspect.getsource, pickle.dumps, lambda f: f.__name__)
    code, expected = blend.__code__, [look(blend) for look in looks]
    with enabled():
        model, average, _ = loop("cpu", lambda _, m, a: blend(a, m))
        assert blend.__code__ is not code and [look(blend) for look in looks] == expected
        with pytest.raises(TypeError, match=r"blend\(\) missing 1 required positional argument"):
            blend(model)
        with pytest.raises(ValueError, match="zip") as raised:
            blend(average, nn.Identity())
        if sys.version_info >= (3, 11):
            assert [f.filename for f in traceback.extract_tb(raised.tb)] == [__file__] * 2
    assert blend.__code__ is code and blend.__kwdefaults__ == {"buffers": True} and not vars(blend)


def test_a_found_function_can_be_compiled_whole():
    target = torch.tensor([0, 1, 2, 1, 0])
    with enabled():
        loop("cpu", lambda *_: None, lambda out: focal(out, target))
        assert found() == {"focal"}
        logits = torch.randn(5, 3)
        compiled = torch.compile(focal, backend="eager", fullgraph=True)
        assert torch.equal(compiled(logits, target), focal(logits, target))


def test_the_watching_is_not_compiled_with_the_scripts_code():
    def frames_compiled(mode):
        torch.compiler.reset()
        counters.clear()
        with enabled(mode):
            loss = torch.compile(lambda out: out.square().mean(), backend="eager")
            loop("cpu", lambda *_: None, loss)
        return counters["frames"]["total"]

    assert frames_compiled("always") == frames_compiled("off") > 0


def closure():
    scale = 3
    return lambda a, /, b=2, *rest, c, d=4, **named: (scale * a, b, rest, c, d, named)


def test_a_stand_in_passes_on_every_kind_of_parameter():
    class Echo(stand_in.StandIn):
        def call(self, /, *args, **kwargs):
            return "via", self.original(*args, **kwargs)

    function = closure()
    Echo(function)
    assert function(1, c=5) == ("via", closure()(1, c=5))
    arguments = {"c": 0, "a": 7, "self": 8}
    assert function(1, 2, 3, **arguments) == ("via", closure()(1, 2, 3, **arguments))


def test_copies_of_a_function_with_a_stand_in_use_their_own_globals_and_cells():
    first, second = 1, 10

    def function(a, *, b=100):
        return a + b + first - second + STEPS

    class Echo(stand_in.StandIn):
        def call(self, /, *args, **kwargs):
            return "via", self.original(*args, **kwargs)

    Echo(function)
    function.__kwdefaults__ = {"b": 200}
    assert function(0) == ("via", 191 + STEPS)
    code, cells = marshal.loads(marshal.dumps(function.__code__)), function.__closure__
    assert types.FunctionType(code, {"STEPS": 0}, closure=cells)(0, b=0) == -9
    assert types.FunctionType(code, globals(), closure=cells[::-1])(0, b=0) == 9 + STEPS


def test_a_function_that_names_its_caller_is_left_alone():
    def check(model, complains):
        if complains:
            warnings.warn("large", stacklevel=2)
        return sum(p.detach().square().sum() for p in model.parameters())

    with enabled(), pytest.warns(UserWarning, match="large") as caught:
        loop("cpu", lambda step, model, _: check(model, step == STEPS - 1))
    assert [each.filename for each in caught] == [__file__]


def by_inspect(model, looks):
    total = sum(p.detach().square().sum() for p in model.parameters())
    return inspect.stack()[1].function if looks else total


def by_outer_frames(model, looks):
    total = sum(p.detach().square().sum() for p in model.parameters())
    return inspect.getouterframes(inspect.currentframe())[1].function if looks else total


def by_debugger(model, looks):
    total = sum(p.detach().square().sum() for p in model.parameters())
    return breakpoint() if looks else total


@pytest.mark.parametrize("function", [by_inspect, by_outer_frames, by_debugger])
def test_a_function_that_only_later_looks_up_the_stack_finds_its_caller(function, monkeypatch):
    def caller(step, model, _):
        seen.append(function(model, step == STEPS - 1))

    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: inspect.stack()[2].function)
    with enabled():
        loop("cpu", caller)
    assert seen[-1] == "caller"


def test_a_model_that_later_calls_a_found_function_is_replayed():
    class Critic(nn.Linear):
        def forward(self, x):
            return focal(super().forward(x), target)

    def scenario(device):
        critic = Critic(4, 3)
        late = lambda step, *_: critic(batch(device)).detach() if step > 12 else None  # noqa: E731
        return loop(device, late, lambda out: focal(out, target), steps=40)

    target = torch.tensor([0, 1, 2, 1, 0])
    compare(scenario, "cpu", ["focal", "Critic"])


@pytest.mark.parametrize(
    "tidy", [lambda: gc.collect(), lambda: torch.cuda.empty_cache(), lambda: Net()(batch("cpu"))]
)
def test_a_model_that_only_a_found_function_knows_is_freed(tidy):
    with enabled():
        gone = weakref.ref(loop("cpu", lambda _, m, a: blend(a, m))[0])
        assert found() == {"blend"}
        tidy()
        callbacks, gc.callbacks[:] = gc.callbacks[:], []  # so that this collection is no hint
        gc.collect()
        gc.callbacks[:] = callbacks
        assert gone() is None


def test_collections_that_the_script_did_not_ask_for_cost_no_recording():
    def __after(step, model, average):  # a name that is never nominated
        blend(average, model)
        FINDER._on_collection("start", {"generation": 2})
        with budget.spending():
            torch.cuda.empty_cache()

    with enabled():
        loop("cpu", __after)
    assert entry("blend").replayed >= STEPS // 2


def test_a_function_that_only_asks_about_the_gpu_is_not_tried():
    def waits():
        return torch.cuda.is_available()

    with enabled():
        loop("cpu", lambda *_: waits())
    assert not any("waits" in e.name for e in ledger.entries())


def test_the_scripts_own_profiler_is_left_in_place():
    def profiler(*event):
        pass

    with enabled():
        sys.setprofile(profiler)
        try:
            loop("cpu", lambda _, m, a: blend(a, m))
            assert sys.getprofile() is profiler
        finally:
            sys.setprofile(None)
    assert entry("Net").replayed and not found()


def test_no_profile_function_outlasts_a_survey():
    with enabled():
        loop("cpu", lambda *_: None, steps=2)
        assert sys.getprofile() is not None
        loop("cpu", lambda *_: None, steps=30)
        assert sys.getprofile() is None
