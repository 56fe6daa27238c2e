"""A call's results lie on the same autograd paths as in plain Python, as hooks on them show."""

import random

import pytest
import torch
from replaying import STEPS, batch, compare, on_each_device, repeated
from torch import nn

from paceline.replay.autograd import backward

pytestmark = on_each_device
LAST_BITS = 1e-10


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.function(self, x)


def with_input_gradient(function, step):
    return repeated(lambda model, x: step(model, x.requires_grad_()), lambda: Layers(function))


def two_heads(self, x):
    hidden = self.a(x)
    return self.b(hidden), self.c(hidden)


def test_a_pass_for_one_head_does_not_visit_the_other(device):
    def step(model, x):
        left, right = model(x)
        beyond = left.exp()
        left.retain_grad(), beyond.retain_grad()
        torch.autograd.grad(beyond.sum() + right.sum(), model.c.weight)
        assert left.grad is None and beyond.grad is None
        beyond.sum().backward()
        return left.grad

    compare(with_input_gradient(two_heads, step), device, "Layers")


def test_many_stored_weights_share_a_segment_unless_hooked(device, monkeypatch):
    passes, run = [], backward.run
    monkeypatch.setattr(backward, "run", lambda *args: passes.append(1) or run(*args))

    def scenario(device):
        layers = (nn.utils.spectral_norm(nn.Linear(4, 4)) for _ in range(20))
        model = nn.Sequential(*layers).to(device)
        model[3].weight_orig.register_hook(lambda grad: grad / 2)
        for _ in range(STEPS):
            passes.clear()
            out = model(batch(device))
            model[0].weight.square().sum().backward(retain_graph=True)
            out.sum().backward()
        return model

    compare(scenario, device, "Sequential", LAST_BITS)
    assert len(passes) == 4  # the weights twice, the hooked weight, and the layers


def partly_hidden(self, x):
    q, r = torch.linalg.qr(self.a(x))
    return r, q.pow(4)


OWN_RESULT = {
    "only result": lambda self, x: [self.a(x).sigmoid()],
    "feeds another": lambda self, x: [hidden := self.a(x).tanh(), self.b(hidden)],
    "one of two alike": lambda self, x: [(hidden := self.a(x)).tanh(), hidden.exp()],
    "in place": lambda self, x: [self.a(x).tanh_()],
    "in place on a view": lambda self, x: [y := self.a(x) * 2, y[:, :2].tanh_().sum()],
    "its node has a hidden result": partly_hidden,
}


@pytest.mark.parametrize("name", OWN_RESULT)
def test_a_penalty_reaches_a_result_that_its_own_gradient_uses(device, name):
    if OWN_RESULT[name] is partly_hidden and device == "cuda":
        pytest.skip("a graph may not hold qr's solver")

    def step(model, x):
        results = model(x)
        results[0].register_hook(lambda grad: grad / 2)
        results[0].retain_grad()
        (slope,) = torch.autograd.grad(sum(r.sum() for r in results), x, create_graph=True)
        penalty = slope.square().sum()
        direct = torch.autograd.grad(penalty, results[0], retain_graph=True, allow_unused=True)
        penalty.backward()
        return direct, results[0].grad

    compare(with_input_gradient(OWN_RESULT[name], step), device, "Layers", LAST_BITS)


def test_that_holds_when_the_first_pass_frees_the_graph(device):
    def step(model, x):
        first, second = model(x)
        (slope,) = torch.autograd.grad(first.sum() + second.sum(), x, None, False, True)
        return torch.autograd.grad(slope.square().sum(), [first, second])

    compare(with_input_gradient(OWN_RESULT["one of two alike"], step), device, "Layers", LAST_BITS)


def masked(self, x):
    mask = x.detach().sign()
    return mask, self.a(x) * mask


@pytest.mark.parametrize("function", [OWN_RESULT["feeds another"], masked])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_operand_whose_data_is_rebound_after_it_was_returned(device, function, transposed):
    """A replay keeps the recorded layout, and a product's order of sums can depend on layout."""

    def scenario(device):
        model = Layers(function).to(device)
        for step in range(STEPS):
            early, late = model(batch(device))
            if step % 3:
                early.data = (early.data.T.contiguous().T if transposed else early.data) / 2
            late.sum().backward()
        return model

    compare(scenario, device, "Layers", 1e-13 if transposed else 0)


JOINS = [torch.add, torch.mul, lambda a, b: a, lambda a, b: a * b.detach()]
ENDS = [torch.tanh, torch.sigmoid, torch.sin, torch.neg, lambda t: t.softmax(1)]


def random_function(choices):
    plan = [
        (choices.randrange(n), choices.randrange(n), choices.choice(JOINS), choices.choice(ENDS))
        for n in range(1, 8)
    ]
    layers = choices.choices(["a", "b", "c", None, None], k=len(plan))
    shown = choices.sample(range(1, 8), choices.randint(2, 4))

    def function(self, x):
        values = [x]
        for (left, right, join, end), layer in zip(plan, layers, strict=True):
            joined = join(values[left], values[right])
            values.append(end(getattr(self, layer)(joined) if layer else joined))
        return [values[index] for index in shown]

    return function


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_run_the_same_hooks_in_random_passes(device, seed):
    def step(model, x, choices):
        results, seen = model(x), []
        watched = [*results, x, *model.parameters()]

        def hook(index):
            def note(grad):
                seen[-1].setdefault(index, []).append(grad)
                return None if grad is None else grad * 0.75

            return watched[index].register_hook(note)

        handles = [hook(index) for index in range(len(watched))]
        losses = [result.square().mean() for result in results]
        for _ in range(3):
            seen.append({})
            loss, wanted = sum(choices.sample(losses, 2)), choices.sample(watched, 2)
            grads = torch.autograd.grad(loss, wanted, None, True, True, allow_unused=True)
            losses[-1] = loss + sum(grad.square().sum() for grad in grads if grad is not None)
        seen.append({})
        losses[-1].backward()
        for handle in handles:
            handle.remove()
        return [sorted(calls.items()) for calls in seen]

    def scenario(device):
        model = Layers(random_function(random.Random(seed))).to(device)
        # Each series of passes comes twice, so that it is recorded and then replayed.
        series = (random.Random(seed + 100 * (n % 4)) for n in range(10))
        return [step(model, batch(device).requires_grad_(), choices) for choices in series], model

    compare(scenario, device, "Layers", LAST_BITS)
