"""`data_parallel`, and `scatter`, `replicate`, `parallel_apply` and `gather` called by hand."""

import pytest
import torch
from replaying import STEPS, Net, on_each_device
from spreading import IDS, compare, in_each_mode, replicas_entry, sequential, spread, train
from torch import nn

pytestmark = on_each_device


@pytest.fixture(autouse=True)
def only_on_the_machines_device(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("these functions take GPU ids")


class ByHand(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        shares = nn.parallel.scatter(x, IDS)
        replicas = nn.parallel.replicate(self.module, IDS)
        return nn.parallel.gather(nn.parallel.parallel_apply(replicas[: len(shares)], shares), 0)


class Functional(ByHand):
    def forward(self, x):
        return nn.parallel.data_parallel(self.module, x, IDS)


@in_each_mode
@pytest.mark.parametrize("cls", [ByHand, Functional])
@pytest.mark.parametrize("size", [8, 9])
def test_same_results(device, mode, cls, size):
    def scenario(wrap, device):
        wrapper = wrap(Net().to(device))
        if not isinstance(wrapper, sequential.DataParallel):
            wrapper = cls(wrapper.module)
        return train(wrapper, device, [size] * STEPS)

    compare(scenario, device, mode, reference=sequential.DataParallel)


def warm(device, make=Net):
    model = make().to(device).eval()
    train(ByHand(model), device)
    return model, torch.randn(8, 4).to(device)


def test_replicas_are_modules_when_the_script_uses_them(device):
    with spread(device):
        model, x = warm(device)
        assert replicas_entry().replayed
        replicas = nn.parallel.replicate(model, IDS)
        assert all(isinstance(replica, Net) for replica in replicas)
        model.zero_grad()
        sum(replica(x).sum() for replica in replicas).backward()
        (expected,) = torch.autograd.grad(4 * model(x).sum(), model.first.weight)
        torch.testing.assert_close(model.first.weight.grad, expected)
        assert type(nn.parallel.replicate(model, IDS)[0]) is Net
    assert "used outside `parallel_apply`" in replicas_entry().reason


def test_replicas_of_a_container_can_be_indexed(device):
    with spread(device):
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).to(device)
        assert len(nn.parallel.replicate(model, IDS)[1]) == 2


def test_replicas_keep_the_attributes_that_they_were_made_with(device):
    def scaled():
        model = Net(lambda self, hidden: hidden * self.factor)
        model.factor = 1.0
        return model

    with spread(device):
        model, x = warm(device, scaled)
        expected = model(x)
        for replicates_again in (False, True):
            model.factor = 1.0
            replicas = nn.parallel.replicate(model, IDS)
            model.factor = 2.0
            if replicates_again:
                assert not torch.allclose(ByHand(model)(x), expected)
            outputs = nn.parallel.parallel_apply(replicas, nn.parallel.scatter(x, IDS))
            torch.testing.assert_close(torch.cat(outputs), expected)


def test_what_a_replica_sets_can_be_read_late_in_a_run(device):
    def keeping(self, hidden):
        self.seen = hidden.detach()
        return hidden

    with spread(device):
        model, x = warm(device, lambda: Net(keeping))
        replicas = nn.parallel.replicate(model, IDS)
        nn.parallel.parallel_apply(replicas, nn.parallel.scatter(x, IDS))
        model(x)
        torch.testing.assert_close(torch.cat([replica.seen for replica in replicas]), model.seen)


def test_replicas_applied_twice_and_detached_ones(device):
    with spread(device):
        model, x = warm(device)
        replicas, shares = nn.parallel.replicate(model, IDS, True), nn.parallel.scatter(x, IDS)
        for _ in range(2):
            with torch.no_grad():
                outputs = nn.parallel.parallel_apply(replicas, shares, devices=IDS)
            torch.testing.assert_close(torch.cat(outputs), model(x))


@pytest.mark.parametrize("trains", [False, True])
def test_requires_grad_counts_as_it_was_at_replicate(device, trains):
    with spread(device):
        model, x = warm(device)
        replicas = nn.parallel.replicate(model.requires_grad_(trains), IDS)
        model.requires_grad_(not trains)
        outputs = nn.parallel.parallel_apply(replicas, nn.parallel.scatter(x, IDS))
    assert [out.requires_grad for out in outputs[1:]] == [trains] * 3  # the first has views
    assert model.first.weight.requires_grad != trains


def test_only_the_first_detached_replica_gives_gradients(device):
    with spread(device):
        model, x = Net().to(device).eval(), torch.randn(8, 4).to(device)
        (expected,) = torch.autograd.grad(model(x[:2]).sum(), model.first.weight)
        for _ in range(6):
            replicas = nn.parallel.replicate(model, IDS, detach=True)
            outputs = nn.parallel.parallel_apply(replicas, nn.parallel.scatter(x, IDS))
            (grad,) = torch.autograd.grad(torch.cat(outputs).sum(), model.first.weight)
            torch.testing.assert_close(grad, expected)
    assert replicas_entry().replayed == 4
