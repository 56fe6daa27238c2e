"""A backward pass frees what it would in plain Python, and keeps what a later pass may need."""

import gc
import random
import types
import weakref

import pytest
import torch
from replaying import STEPS, batch, compare, enabled, entry, on_each_device, repeated
from torch import nn

from paceline.replay import compat
from paceline.replay.backends import pools, runner

LAST_BITS = 1e-12


def stack(layers):
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(4, 4), nn.Tanh())))


class Outputs(nn.Module):
    """Two heads on a trunk, a branch of its own, and a head on top of another output."""

    def __init__(self, *omitted):
        super().__init__()
        self.omitted = omitted
        self.trunk, self.left, self.right, self.top = stack(40), stack(3), stack(3), stack(1)
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x):
        feature = self.trunk(x)
        left = self.left(feature)
        out = {
            "left": left,
            "right": self.right(feature),
            "apart": self.scale.exp().sin(),
            "top": self.top(left),
        }
        return {name: value for name, value in out.items() if name not in self.omitted}


@pytest.fixture
def leases(monkeypatch):
    """Make the loop lend its memory as a graph does: what it kept is spoilt when the lease ends."""
    made, loop = weakref.WeakSet(), runner.Runner._loop

    def lending(self, inputs, is_steady):
        ran = loop(self, inputs, is_steady)
        if not self._leases or self.tape.gpu is not None:
            return ran
        given = {x.untyped_storage().data_ptr() for x in inputs if torch.is_tensor(x)}
        lent = {
            index: tensor.clone()
            for index, tensor in enumerate(ran.kept.values)
            if tensor.untyped_storage().data_ptr() not in given
        }
        lease = pools.Lease(types.SimpleNamespace())
        weakref.finalize(lease, lambda: [t.detach().fill_(torch.nan) for t in lent.values()])
        made.add(lease)
        values = [lent.get(index, tensor) for index, tensor in enumerate(ran.kept.values)]
        loan = runner.Loan(lease, set(lent), self._kept_bytes)
        return ran._replace(kept=runner.Kept(values, [False] * len(values), loan))

    monkeypatch.setattr(runner.Runner, "_loop", lending)
    return made


def outcome(action):
    try:
        return action()
    except RuntimeError as error:
        return str(error)[:50]


def on_outputs(step, *omitted):
    return repeated(lambda model, x: step(model, model(x)), lambda: Outputs(*omitted))


@on_each_device
@pytest.mark.parametrize("head", ["right", "top"])
def test_an_unused_head_still_has_gradients_after_the_trunk_is_freed(device, head, leases):
    def step(model, out):
        out["left"].square().sum().backward()
        return torch.autograd.grad(out[head].sum(), list(getattr(model, head).parameters()))

    compare(on_outputs(step, "apart", {"right": "top", "top": "right"}[head]), device, "Outputs")


class PartlyInPlace(nn.Linear):
    def forward(self, x):
        out = super().forward(x).clone()
        out[:, :2].sigmoid_()
        return out


@on_each_device
def test_an_unused_head_whose_node_hides_its_tensors(device, leases):
    def scenario(device):
        model, seen = Outputs("apart", "top"), []
        model.right = PartlyInPlace(4, 4)
        for _ in range(STEPS):
            out = model.to(device)(batch(device))
            out["left"].sum().backward()
            seen.append(torch.autograd.grad(out["right"].sum(), model.right.weight))
        return seen

    compare(scenario, device, "Outputs")


@on_each_device
def test_a_pass_that_stops_at_one_head_spares_the_trunk(device, leases):
    def step(model, out):
        out["right"].sum().backward(inputs=list(model.right.parameters()))
        out["left"].square().sum().backward()

    compare(on_outputs(step, "apart", "top"), device, "Outputs")


@on_each_device
def test_what_was_freed_or_changed_raises(device, leases):
    def step(model, out):
        out["left"].sum().backward()
        freed = outcome(out["right"].sum().backward)
        with torch.no_grad():
            model.top[0].weight.mul_(1.01)
        model.zero_grad()
        return freed, outcome(lambda: torch.autograd.grad(out["top"].sum(), model.top[0].bias))

    errors, _ = compare(on_outputs(step), device, "Outputs")
    assert "second time" in errors[-1][0] and "variables needed" in errors[-1][1]


@on_each_device
@pytest.mark.parametrize("seed", [2, 6, 7, 16])
def test_random_passes_give_the_same_gradients_while_plain_python_allows_them(device, seed, leases):
    allowed = []  # filled by the plain run, which comes first

    def scenario(device):
        model, choices, seen = Outputs().to(device), random.Random(seed), []
        parts = [
            ([model.scale], ["apart"]),
            (list(model.trunk.parameters()), ["left", "right", "top"]),
            (list(model.left.parameters()), ["left", "top"]),
            (list(model.right.parameters()), ["right"]),
            (list(model.top.parameters()), ["top"]),
            (list(model.parameters()), ["left", "right", "top", "apart"]),
        ]
        for step in range(40):
            out = model(batch(device))
            passes = [
                (choices.choices(users, k=2), wanted, choices.random() < 0.25)
                for wanted, users in choices.choices(parts, k=4)
            ]
            if step == len(allowed):
                allowed.append(len(passes))
            for number, (names, wanted, keep) in enumerate(passes):
                if number == allowed[step]:
                    break
                loss = sum(out[name].sum() for name in names)
                try:
                    seen.append(torch.autograd.grad(loss, wanted, None, keep, allow_unused=True))
                except RuntimeError:
                    allowed[step] = number
                    break
        return seen

    compare(scenario, device, "Outputs", LAST_BITS)
    assert sum(allowed) > 60


@on_each_device
def test_unused_outputs_do_not_hold_a_pool(device, leases):
    with enabled():
        model, kept = Outputs().to(device), []
        for _ in range(STEPS):
            kept.append(model(batch(device)))
            kept[-1]["left"].sum().backward()
        assert entry("Outputs").replayed and not leases
        if device == "cuda":
            assert [pool.is_idle() for pool in pools.of(0).leasable if pool.programs] == [True]


def test_a_kept_loss_holds_nothing_of_the_outputs_that_were_dropped():
    def storages():
        gc.collect()
        tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor)
        return len({compat.storage_id(tensor) for tensor in filter(compat.is_ordinary, tensors)})

    with enabled():
        model, total, counts = Outputs("top"), 0, []
        for step in range(30):
            loss = model(batch("cpu"))["left"].sum()
            loss.backward()
            total = total + loss
            if step in (19, 29):
                counts.append(storages())
        assert entry("Outputs").replayed and counts[1] == counts[0]
