"""`paceline.DataParallel` as a drop-in, its threads, its errors, and what it leaves to PyTorch."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from replaying import STEPS, Net, enabled, entry, on_each_device
from spreading import compare, on_replicas, replicas_entry, sequential, spread, train, training
from torch import nn

import paceline
from paceline.parallel import devices, figures
from paceline.replay.backends.runner import Runner
from paceline.replay.refusal import Refusal

CPUS = ["cpu"] * 4


class Forwarding(paceline.DataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


@pytest.fixture
def alone():
    """Nothing is enabled; the class sets up what it needs."""
    with enabled("off"):
        paceline.disable()
        yield


@pytest.mark.parametrize("cls", [paceline.DataParallel, Forwarding])
def test_it_is_a_drop_in_that_can_be_copied_and_pickled(alone, cls):
    wrapper, x = cls(Net(lambda self, h: h).eval(), CPUS), torch.randn(8, 4)
    wrapper.module.extra = max_one
    train(wrapper, "cpu")
    assert isinstance(wrapper, nn.DataParallel) and replicas_entry().calls == STEPS
    assert list(wrapper.state_dict()) == [f"module.{key}" for key in wrapper.module.state_dict()]
    for twin in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
        assert type(twin) is cls
        torch.testing.assert_close(twin(x), wrapper(x))
        twin.module.last.bias.data.add_(1)
        torch.testing.assert_close(twin(x), wrapper(x) + 1)


def max_one(module, hidden):
    return hidden.clamp(max=1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_calls_the_module_as_pytorchs_does(alone):
    wrapper, x = paceline.DataParallel(Net(), [0, 1]), torch.randn(8, 4)
    assert wrapper.device_ids == []
    assert torch.equal(wrapper(x), wrapper.module(x))


def test_pytorchs_class_holds_no_trace_and_is_restored():
    def patched():
        parallel = nn.parallel
        functions = (parallel.replicate, parallel.parallel_apply, parallel.data_parallel)
        return *functions, dict(vars(nn.DataParallel)), "apply" in vars(parallel._functions.Gather)

    before = patched()
    with enabled(replicas=2):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        wrapper = nn.DataParallel(Net(max_one).to(device))
        train(wrapper, device)
        assert b"paceline" not in pickle.dumps(wrapper) and patched() != before
    assert patched() == before


@pytest.mark.parametrize(
    ("gpus", "wanted", "count", "expected"),
    [
        (0, [], 3, (-1, -1, -1)),
        (1, [0], 3, (0, 0, 0)),
        (4, [2, 3], 3, (2, 3, 0)),
        (2, [1, 0], 5, (1, 0, 1, 0, 1)),
        (4, [0, 1, 2, 3], 2, (0, 1)),
        (4, [3, 3], None, (3, 3)),
    ],
)
def test_where_replicas_go(monkeypatch, gpus, wanted, count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(devices, "replicas", count)
    assert devices.place(wanted) == expected


@pytest.mark.parametrize("lone", ["cpu", 2, torch.device("cpu")])
def test_a_lone_device_is_no_list_of_them(lone):
    with pytest.raises(TypeError, match="device_ids must be a list of devices"):
        paceline.DataParallel(nn.Linear(2, 2), lone)


def test_a_missing_gpu_beside_the_cpu_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="names 0 beside the CPU, but there is no GPU"):
        paceline.DataParallel(nn.Linear(2, 2), [0, "cpu"])


@pytest.mark.parametrize("count", [0, -1, 65, 2.0, "2", True])
def test_a_bad_number_of_replicas(count):
    with pytest.raises(ValueError, match="replicas must be a number from 1 to 64"):
        paceline.enable(replicas=count)


@on_each_device
def test_what_cannot_be_replayed_keeps_its_modules_and_threads(device):
    seen = []

    def telling(self, hidden):
        seen.append((id(self), threading.get_ident(), self.first.weight.data_ptr()))
        return hidden

    with spread(device):
        train(on_replicas(device)(Net(telling).to(device)), device, sizes=[8] * 40)
    assert replicas_entry().replayed == 0
    last, before = seen[-4:], seen[-8:-4]
    assert [len(set(column)) for column in zip(*last, strict=True)] == [4, 4, 4]
    assert [row[:2] for row in last] == [row[:2] for row in before]


@on_each_device
def test_replicas_may_wait_for_one_another(device):
    barrier = threading.Barrier(2, timeout=60)

    def meeting(self, hidden):
        barrier.wait()
        return hidden

    with spread(device, ids=[0, 0]):
        losses, _ = train(on_replicas(device, [0, 0])(Net(meeting).to(device)), device, [8] * 3)
    assert len(losses) == 3 and not barrier.broken


@on_each_device
@pytest.mark.parametrize("when", [0, 1, 9])
def test_an_exception_names_its_replica_and_keeps_its_traceback(device, when):
    def picky(self, hidden):
        if len(hidden) < 3 and self.is_picky:
            raise ValueError("too small a share")
        return hidden

    with spread(device):
        wrapper = on_replicas(device)(Net(picky).to(device))
        wrapper.module.is_picky = False
        train(wrapper, device, [11] * when)
        wrapper.module.is_picky = True
        with pytest.raises(ValueError, match="in replica 3 on device") as caught:
            wrapper(torch.ones(11, 4).to(device))
        assert "in picky" in str(caught.value) and "paceline" + "/" not in str(caught.value)
        assert wrapper(torch.ones(12, 4).to(device)).shape == (12, 3)


@pytest.mark.parametrize("position", [0, 5])
def test_bad_data_in_a_replay_names_its_replica(position):
    with spread("cpu"):
        wrapper, indices = on_replicas("cpu")(nn.Embedding(9, 3)), torch.arange(8)
        for _ in range(6):
            wrapper(indices)
        assert replicas_entry().replayed
        indices[position] = 9
        with pytest.raises(IndexError, match=f"in replica {position // 2} on device cpu"):
            wrapper(indices)


@on_each_device
def test_a_replica_that_cannot_be_captured_runs_as_written_with_the_buffers_as_sent(
    device, monkeypatch
):
    run, calls = Runner.run, []

    def failing(runner, *args, **named):
        calls.append(runner._owner is not None and len(runner.tape.inputs) > 8)
        if calls[-1] and sum(calls) == 15:
            raise Refusal("is out of luck")
        return run(runner, *args, **named)

    def make():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 6)), Net().norm, nn.Linear(6, 3))

    def scenario(wrap, device):
        wrapper = wrap(make().to(device))
        return [wrapper(torch.randn(8, 4).to(device)) for _ in range(8)], wrapper.module

    monkeypatch.setattr(Runner, "run", failing)
    compare(scenario, device, share=0.3, reference=sequential.DataParallel)
    assert replicas_entry().reason == "is out of luck"


@on_each_device
def test_a_replication_callback_is_left_to_pytorch(device):
    class Synced(nn.Identity):
        def __data_parallel_replicate__(self, index):
            self.index = index

        def forward(self, x):
            return x * 0 + self.index

    def with_callbacks(wrapper):
        replicate = wrapper.replicate

        def calling_back(module, ids):
            replicas = replicate(module, ids)
            for index, replica in enumerate(replicas):
                replica[1].__data_parallel_replicate__(index)
            return replicas

        wrapper.replicate = calling_back
        return wrapper

    with spread(device):
        model = nn.Sequential(nn.Linear(4, 1), Synced()).to(device)
        wrapper = with_callbacks(on_replicas(device)(model))
        for _ in range(5):
            assert wrapper(torch.ones(4, 4).to(device)).flatten().tolist() == [0, 1, 2, 3]
    if device == "cuda" or not torch.cuda.is_available():
        assert "replication callback, so it is left to PyTorch" in replicas_entry().reason


@on_each_device
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_left_to_pytorch(device):
    with spread(device):
        model = torch.jit.script(nn.Linear(4, 3)).to(device)
        x = torch.randn(8, 4).to(device)
        torch.testing.assert_close(on_replicas(device)(model)(x), model(x))
    assert "TorchScript" in replicas_entry().reason


@on_each_device
@pytest.mark.parametrize(("name", "reason"), [("Net", "is skipped"), ("Linear", "calls Linear")])
def test_skip(device, name, reason):
    compare(training(Net), device, share=0, skip=[name])
    assert replicas_entry().replayed == 0 and reason in replicas_entry().reason


@on_each_device
def test_a_subclass_may_scatter_and_gather_in_its_own_way(device):
    class Listing(type(on_replicas(device)(nn.Identity()))):
        def scatter(self, inputs, kwargs, device_ids):
            return [(x,) for x in inputs[0]], [{}] * len(inputs[0])

        def gather(self, outputs, output_device):
            return outputs

    with spread(device):
        wrapper = on_replicas(device)(Net().to(device).eval())
        wrapper.__class__ = Listing
        for _ in range(STEPS):
            shares = [torch.randn(size, 4).to(device) for size in (1, 5, 2)]
            with torch.no_grad():
                torch.testing.assert_close(wrapper(shares), [wrapper.module(x) for x in shares])
    assert replicas_entry().replayed > STEPS / 2


@on_each_device
def test_a_module_around_the_wrapper_is_not_recorded(device):
    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.module = inner

        def forward(self, x):
            x[x > 0].sum()  # a lesser reason
            return self.module(x.sin()).tanh()

    compare(lambda wrap, device: train(Outer(wrap(Net().to(device))), device)[0], device)
    assert entry("Outer").reason == "spreads its work over replicas"


@on_each_device
def test_a_call_from_another_thread(device):
    def scenario(wrap, device):
        wrapper, seen = wrap(Net().to(device)), []
        thread = threading.Thread(target=lambda: seen.append(train(wrapper, device)))
        thread.start(), thread.join()
        return seen[0]

    compare(scenario, device, share=0)
    assert "another thread" in replicas_entry().reason


@pytest.mark.gpu
def test_a_module_on_the_wrong_device_gets_pytorchs_error():
    with spread("cuda"):
        wrapper = on_replicas("cuda")(Net().cuda())
        train(wrapper, "cuda")
        wrapper.module.last.cpu()
        with pytest.raises(RuntimeError, match="module must have its parameters and buffers on"):
            wrapper(torch.ones(8, 4).cuda())


@on_each_device
def test_a_deleted_model_is_freed(device):
    with spread(device):
        wrapper = on_replicas(device)(Net().to(device))
        train(wrapper, device)
        alive = [weakref.ref(wrapper.module), weakref.ref(wrapper.module.first)]
        del wrapper
        gc.collect()
        assert [ref() for ref in alive] == [None, None]


@on_each_device
def test_only_the_weights_that_are_used_are_moved(device):
    with spread(device):
        model = Net().eval()
        used = sum(t.nbytes for t in (*model.parameters(), *model.parameters(), *model.buffers()))
        model.unused = nn.Linear(100, 100)
        train(on_replicas(device)(model.to(device)), device)
        (measured,) = figures.collect()
    assert 3 * 0.9 * used < measured.bytes_moved < 3 * 1.5 * used  # with padding
    assert measured.batch == [2, 2, 2, 2] and measured.replayed and measured.trains
    assert min(measured.samples_per_s, measured.moving_ms, measured.replica_ms) > 0
    assert list(measured.memory) == (["cuda:0"] if device == "cuda" else [])


def test_patching_does_not_ask_for_gpus(monkeypatch):
    """That would fix CUDA_VISIBLE_DEVICES before a script could set it."""
    asked = []
    for name in ("is_available", "device_count"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: asked.append(name))
    with enabled(replicas=2):
        assert asked == []


@on_each_device
def test_a_subclass_with_its_own_forward_gets_the_replicas_asked_for(device):
    class Own(nn.DataParallel):
        def forward(self, x):
            shares, named = self.scatter((x,), {}, self.device_ids)
            replicas = self.replicate(self.module, self.device_ids[: len(shares)])
            return self.parallel_apply(replicas, shares, named)

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("`--replicas` would use the GPU")
    with enabled(replicas=3):
        wrapper = Own(Net().to(device), [0])
        for _ in range(STEPS):
            assert [len(out) for out in wrapper(torch.randn(8, 4).to(device))] == [3, 3, 2]
    assert replicas_entry().replayed > STEPS / 2 and len(wrapper.device_ids) <= 1


def test_cpu_replicas_that_go_pytorchs_way_draw_in_order():
    make = lambda: Net(lambda self, hidden: nn.functional.dropout(hidden))  # noqa: E731
    compare(training(make), "cpu", share=0, skip=["Net"])
