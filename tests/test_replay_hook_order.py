"""Gradient hooks can share state or a random stream, so they must run in plain Python's order."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from replaying import STEPS, Net, batch, compare, entry, on_each_device, train
from test_replay_paths import LAST_BITS, Layers, random_function
from torch import nn

pytestmark = on_each_device


def noisy(grad):
    return grad + 0.1 * torch.randn_like(grad)


def add_noise(model):
    return [parameter.register_hook(noisy) for parameter in model.parameters()]


def convolutions():
    return nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.PReLU(),
        nn.Conv1d(3, 2, 1), nn.LayerNorm(2),
    )  # fmt: skip


@pytest.mark.parametrize("make", [Net, convolutions])
@pytest.mark.parametrize("start", [0, 8])
def test_gradient_noise(device, make, start):
    def scenario(device):
        model = make().to(device)
        return train(model, device, lambda step: step == start and add_noise(model))

    compare(scenario, device, type(make()).__name__, LAST_BITS)


def test_clipping_to_a_norm_that_all_parameters_share(device):
    def scenario(device):
        model, norms = Net().to(device), [0.01]

        def clip(grad):
            norms.append(0.9 * norms[-1] + 0.1 * grad.norm().item())
            return grad.clamp(-norms[-1], norms[-1])

        for parameter in model.parameters():
            parameter.register_hook(clip)
        return train(model, device), norms

    compare(scenario, device, "Net", LAST_BITS)


def test_a_hook_finds_the_gradients_of_later_layers_and_no_others(device):
    def scenario(device):
        model, seen = Net().to(device), []
        model.norm.bias.register_post_accumulate_grad_hook(
            lambda _: seen.append([p.grad is not None for p in model.parameters()])
        )
        return train(model, device), seen

    _, seen = compare(scenario, device, "Net")
    assert seen[-1] == [False, False, True, True, True, True]


def test_hooks_that_are_added_after_the_call(device):
    def scenario(device):
        model = Net().to(device)
        for step in range(STEPS):
            loss = model(batch(device)).square().sum() + model(batch(device)).sum()
            handles = add_noise(model) if step > 8 else []
            grads = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            loss.backward()
            for handle in handles:
                handle.remove()
        return model, grads

    compare(scenario, device, "Net", LAST_BITS)


def test_a_pass_leaves_the_order_of_later_passes_alone(device):
    def scenario(device):
        model, other = Net().to(device), nn.Parameter(torch.ones(3, device=device))
        add_noise(model)
        other.register_hook(noisy)
        for _ in range(STEPS):
            scale, out = other * 2, model(batch(device))
            out.sum().backward(retain_graph=True)
            ((other * 3).sum() + out.sum()).backward(retain_graph=True)
            (scale.sum() + out.sum()).backward(retain_graph=True)
            late = nn.Parameter(torch.ones(3, device=device))
            late.register_hook(noisy)
            ((late * 2).sum() + out.sum()).backward()
        return model, other.grad, late.grad

    compare(scenario, device, "Net", LAST_BITS)


def slope_of(model, device):
    """Take a gradient on a thread that numbers its own nodes, as a GPU's does."""
    x = batch(device).requires_grad_()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.autograd.grad, model(x).sum(), x, create_graph=True).result()[0]


def get_ahead_of_other_threads(device):
    """Plain Python's own order changes when one thread's numbers overtake another's."""
    x = torch.ones(1, device=device, requires_grad=True)
    theirs = slope_of(torch.sin, device).grad_fn._sequence_nr()
    while (x * 2).grad_fn._sequence_nr() < theirs + 10_000:
        pass


def penalized(model, device, before=lambda step: None, is_due=lambda step: True):
    get_ahead_of_other_threads(device)
    for step in range(STEPS):
        before(step)
        loss = model(batch(device)).mean() - model(batch(device)).mean()
        if is_due(step):
            loss = loss + slope_of(model, device).square().sum()
        loss.backward()
    return model


@pytest.mark.parametrize("start", [0, 8])
@pytest.mark.parametrize("every", [1, 4])
def test_noise_under_a_gradient_penalty_runs_as_written(device, start, every):
    def scenario(device):
        model = Net().to(device)
        return penalized(
            model,
            device,
            lambda step: step == start and add_noise(model),
            lambda step: step % every == 0,
        )

    compare(scenario, device, (), LAST_BITS)
    assert "create_graph=True" in entry("Net").reason
    assert bool(entry("Net").replayed) == bool(start)


@pytest.mark.parametrize("earlier_calls", [1, STEPS], ids=["recorded", "replayed"])
def test_noise_under_a_gradient_penalty_that_begins_late(device, earlier_calls):
    def scenario(device):
        model = Net().to(device)
        for _ in range(earlier_calls):
            model(batch(device).requires_grad_()).sum().backward()
        return penalized(model, device, lambda step: step == 1 and add_noise(model))

    compare(scenario, device, (), LAST_BITS)
    assert "create_graph=True" in entry("Net").reason


def test_a_gradient_penalty_leaves_models_without_hooks_replayed(device):
    def scenario(device):
        model, other = Net().to(device), convolutions().to(device)
        add_noise(other)
        return penalized(model, device, lambda _: other(batch(device)).square().sum().backward())

    compare(scenario, device, "Net", LAST_BITS)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.ParameterList(torch.randn(1, 4) for _ in range(6))
        self.net = Net()

    def forward(self, x):
        return self.net(x @ torch.cat(list(self.rows)).T[:, 1:5])


@pytest.mark.parametrize("start", [0, 8])
def test_hooked_parameters_that_get_ready_together_run_as_written(device, start):
    def scenario(device):
        model = Joined().to(device)
        return train(model, device, lambda step: step == start and add_noise(model), steps=30)

    compare(scenario, device, "Net", LAST_BITS)
    assert "three or more parameters" in entry("Joined").reason


def two_streams(self, x):
    left, right = self.a(x), self.b(x)
    return self.c(left).tanh(), right.sin()


SEVERAL_RESULTS = {
    "returned in another order": lambda self, x: [self.a(x).sin(), self.b(x).cos()][::-1],
    "two alike": lambda self, x: [(hidden := self.a(x)).sin(), hidden.cos()][::-1],
    "interleaved": two_streams,
    "of one operation": lambda self, x: torch.var_mean(self.a(x), dim=1),
}


@pytest.mark.parametrize("name", SEVERAL_RESULTS)
@pytest.mark.parametrize("on_parameters", [False, True])
def test_noise_on_several_results(device, name, on_parameters):
    def scenario(device):
        model = Layers(SEVERAL_RESULTS[name]).to(device)
        if on_parameters:
            add_noise(model)
        for _ in range(STEPS):
            results = model(batch(device))
            for result in results:
                result.register_hook(noisy)
            sum(result.square().sum() for result in results).backward()
        return model

    compare(scenario, device, "Layers", LAST_BITS)


@pytest.mark.parametrize("seed", [*range(24), 83, 487])  # those use one of two results alike
def test_random_graphs_run_hooks_in_the_same_order(device, seed):
    def step(model, x, choices):
        results, seen = model(x), []
        watched = [*results, x, *model.parameters()]
        handles = [
            tensor.register_hook(lambda grad, index=index: seen.append(index))
            for index, tensor in enumerate(watched)
        ]
        for _ in range(3):
            some = choices.sample(results, choices.randint(1, len(results)))
            loss = sum(result.square().mean() for result in some)
            loss.backward(retain_graph=True, inputs=choices.choice([None, watched[-4:]]))
        for handle in handles:
            handle.remove()
        return seen

    def scenario(device):
        model, choices = Layers(random_function(random.Random(seed))).to(device), random.Random(0)
        return [step(model, batch(device).requires_grad_(), choices) for _ in range(8)]

    compare(scenario, device, "Layers")
