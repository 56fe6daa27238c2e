"""Every way of asking for a gradient gives plain Python's answer, or its error."""

import pytest
import torch
from replaying import STEPS, Net, batch, compare, entry, on_each_device, repeated, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline.replay.autograd import backward
from paceline.replay.backends.runner import Runner

pytestmark = on_each_device
LAST_BITS = 1e-12  # a shared tensor's gradients may be added in another order


class Deep(nn.Sequential):
    """Saves enough tensors for its calls to lease GPU memory."""

    def __init__(self):
        super().__init__(*(layer for _ in range(40) for layer in (nn.Linear(4, 4), nn.Tanh())))
        self.insert(3, nn.Dropout(0.1))


each_size = pytest.mark.parametrize("make", [Net, Deep])


@each_size
def test_several_calls_before_one_backward(device, make):
    def step(model, x):
        (model(x).sum() + model(x * 2).square().sum() - model(x.sin()).exp().sum()).backward()

    compare(repeated(step, make), device, make.__name__, LAST_BITS)


@each_size
def test_backward_passes_out_of_order_and_retained(device, make):
    def step(model, x):
        first, _, second = model(x), model(x + 1), model(-x)
        first.sum().backward(retain_graph=True)
        model(x * 3)
        second.square().sum().backward()
        first.exp().sum().backward()
        return [p.grad.clone() for p in model.parameters()]

    compare(repeated(step, make), device, make.__name__, LAST_BITS)


def test_kept_gradients_are_never_overwritten(device):
    def step(model, x):
        model.zero_grad()
        model(x).square().sum().backward()
        return [p.grad for p in model.parameters()]

    compare(repeated(step), device, "Net")


def test_a_recurrent_cell_unrolled(device):
    def step(cell, x):
        hidden = x
        for _ in range(6):
            hidden = cell(x, hidden)
        hidden.sum().backward()

    compare(repeated(step, lambda: nn.GRUCell(4, 4)), device, "GRUCell", LAST_BITS)


@each_size
def test_autograd_grad_of_some_inputs(device, make):
    def step(model, x):
        x.requires_grad_()
        weights = list(model.parameters())
        return [torch.autograd.grad(model(x).square().sum(), of) for of in (x, weights, weights[2])]

    compare(repeated(step, make), device, make.__name__)


@pytest.mark.parametrize("of", ["input", "all weights", "last weight"])
def test_a_pass_computes_only_the_gradients_that_are_wanted(device, of, monkeypatch):
    tapes = []
    spy = lambda tape, *args, **named: tapes.append(tape) or Runner(tape, *args, **named)  # noqa: E731
    monkeypatch.setattr(backward, "Runner", spy)

    def step(model, x):
        weights = list(model.parameters())
        wanted = {"input": x, "all weights": weights, "last weight": weights[-2]}[of]
        return torch.autograd.grad(model(x.requires_grad_()).sum(), wanted)

    compare(repeated(step, Deep), device, "Deep")
    products = [sum(op.func is torch.ops.aten.mm.default for op in t.ops) for t in tapes]
    assert products == [{"input": 40, "all weights": 79, "last weight": 1}[of]]


@each_size
def test_gradient_penalty(device, make):
    def step(model, x):
        mixed = (x.requires_grad_() * 0.5).sin()
        score = model(mixed).sum()
        (slope,) = torch.autograd.grad(score, mixed, create_graph=True)
        (score + model(x).mean() + slope.square().sum()).backward()
        return slope, x.grad

    compare(repeated(step, make), device, make.__name__, LAST_BITS)


def test_third_order_and_gradients_of_weight_gradients(device):
    def step(model, x):
        value = model(x).square().sum()
        for _ in range(2):
            grads = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
            value = sum(grad.square().sum() for grad in grads) / 100
        value.backward()

    compare(repeated(step, Deep), device, "Deep", 1e-10)


def test_a_changing_float_in_a_gradient_penalty(device):
    def scenario(device):
        model = Net(lambda self, h, a: a * h.square() + (1 - a) * h).to(device)
        for step in range(STEPS):
            x = batch(device).requires_grad_()
            (slope,) = torch.autograd.grad(model(x, step / 19).sum(), x, create_graph=True)
            slope.square().sum().backward()
        return model

    compare(scenario, device, "Net", LAST_BITS)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right, self.unused = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        early = self.trunk(x).tanh()
        feature = early.sin()
        return self.left(feature) + early, self.right(feature), feature


def test_unused_outputs_and_parameters_get_no_gradient(device):
    def step(model, x):
        model.zero_grad()
        model(x)[0].sum().backward()
        return [p.grad for p in model.parameters()]

    compare(repeated(step, Heads), device, "Heads", LAST_BITS)


def test_an_output_that_feeds_another_sees_its_whole_gradient(device):
    def step(model, x):
        left, right, feature = model(x)
        seen = []
        feature.register_hook(lambda grad: seen.append(grad) or grad * 2)
        loss = left.square().sum() + right.sum() + feature.sum()
        (slope,) = torch.autograd.grad(loss, feature, create_graph=True)
        (loss + slope.square().sum()).backward()
        return seen, slope

    compare(repeated(step, Heads), device, "Heads", LAST_BITS)


def test_an_activation_stored_by_a_hook_has_its_gradient(device):
    def scenario(device):
        model, store = Net().to(device), {}
        model.norm.register_forward_hook(lambda module, args, out: store.update(hidden=out))
        return [
            torch.autograd.grad(model(batch(device)).square().sum(), store["hidden"])
            for _ in range(STEPS)
        ]

    compare(scenario, device, "Net", LAST_BITS)


class Sides(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Net(), Net()

    def forward(self, a, b):
        return self.left(a), self.right(b)


def test_independent_outputs_have_independent_backward_passes(device):
    def step(model, x):
        x.requires_grad_()
        for inputs in ((x.sin(), x.cos()), (x.detach(), x.detach() + 1)):
            for out in model(*inputs):
                out.square().sum().backward()
        return x.grad

    compare(repeated(step, Sides), device, "Sides", LAST_BITS)


def test_parameter_hooks_fire_once_and_only_with_a_gradient(device):
    def scenario(device):
        model, seen = Heads().to(device), []
        for step in range(2 * STEPS):
            if step == 8:
                for p in model.parameters():
                    p.register_hook(lambda grad: seen.append(round(grad.sum().item(), 9)))
            model(batch(device))[0].sum().backward()
        return model, sorted(seen)

    compare(scenario, device, "Heads", LAST_BITS)


def error_of(action):
    with pytest.raises(RuntimeError) as caught:
        action()
    return str(caught.value)[:50]


def test_a_second_backward_raises(device):
    def step(model, x):
        loss = model(x).sum()
        loss.backward()
        return error_of(loss.backward)

    compare(repeated(step), device, "Net")


@pytest.mark.parametrize("victim", ["weight", "input", "output"])
def test_changing_a_saved_tensor_raises(device, victim):
    def step(model, x):
        model(x).sum().backward()
        out = model(x)
        with torch.no_grad():
            {"weight": model[1].weight, "input": x, "output": out}[victim].mul_(1.01)
        message = error_of(out.sum().backward)
        model.zero_grad()
        return message

    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Sigmoid())

    compare(repeated(step, make), device, "Sequential")


def test_changing_an_unsaved_tensor_is_fine(device):
    def step(model, x):
        hidden = x.requires_grad_() * 2
        hidden += model(hidden).relu_().sum()
        (slope,) = torch.autograd.grad(hidden.square().sum(), x, create_graph=True)
        slope.sum().backward()
        return x.grad

    compare(repeated(step, lambda: nn.Sequential(nn.Tanh(), Net())), device, "Sequential", 1e-10)


class Reverse(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -Reverse.strength * grad


def test_a_custom_function_keeps_its_python_backward(device):
    def scenario(device):
        model = Net(lambda self, h: Reverse.apply(h)).to(device)
        return train(model, device, lambda step: setattr(Reverse, "strength", 1 + step // 9))

    compare(scenario, device, "Linear")
    assert "Reverse" in entry("Net").reason


ODD = {
    "data": lambda self, h: h * h.data + (h.round() - h).detach(),
    "view in place": lambda self, h: (y := h * 2, y[:, 1:3].mul_(h[:, :2]))[0],
    "no grad": lambda self, h: h * torch.no_grad()(torch.sin)(h),
    "prod": lambda self, h: h * h.prod(1, keepdim=True),
    "learned fill": lambda self, h: h.masked_fill(h > 0, self.last.bias[0]),
    "singular values": lambda self, h: h * torch.linalg.svdvals(h).sum(),
    "complex": lambda self, h: torch.fft.irfft(torch.fft.rfft(h) * torch.fft.rfft(h.sin())),
    "hook": lambda self, h: (h.register_hook(lambda grad: grad * 0.5), h)[1],
    "inner gradient": lambda self, h: torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
    "checkpoint": lambda self, h: checkpoint(nn.Dropout(), h, use_reentrant=False),
    "reentrant": lambda self, h: checkpoint(self.norm, h, use_reentrant=True),
    "vmap": lambda self, h: torch.vmap(torch.sin)(h),
}


@pytest.mark.parametrize("name", ODD)
def test_unusual_graphs(device, name):
    compare(lambda device: train(Net(ODD[name]).to(device), device), device, "SGD", LAST_BITS)


def test_a_gradient_penalty_through_a_complex_product(device):
    def step(model, x):
        x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()

    compare(repeated(step, lambda: Net(ODD["complex"])), device, "Net", LAST_BITS)


def test_a_sparse_gradient_with_a_graph_of_its_own(device):
    class Shift(nn.Linear):
        def forward(self, x):
            return x + self.bias

    def step(model, x):
        rows = torch.tensor([0, 2], device=x.device)
        table = model(x.requires_grad_())
        loss = nn.functional.embedding(rows, table, sparse=True).pow(3).sum()
        return torch.autograd.grad(loss, x, create_graph=True)[0].to_dense()

    compare(repeated(step, lambda: Shift(4, 4)), device, "Shift", LAST_BITS)


def test_a_changing_float_whose_root_turns_complex(device):
    def scenario(device):
        model = Net(lambda self, h, a: (h * a**0.5).abs() + torch.full_like(h, a)).to(device)
        return train(model, device, args=lambda step: [10.5 - step])

    compare(scenario, device, "Net", LAST_BITS, share=0.4)


def test_a_sparse_gradient(device):
    def scenario(device):
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), Net()).to(device)
        for _ in range(STEPS):
            model(torch.randint(9, (5,)).to(device)).square().sum().backward()
        return model[0].weight.grad.to_dense(), model[1]

    compare(scenario, device, "Sequential", LAST_BITS)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(5, 4))

    def forward(self, x):
        return x + self.shift


def test_a_gradient_that_passes_straight_through_is_never_adopted(device):
    def step(model, x):
        model.zero_grad()
        one = torch.ones_like(x)
        (model[0](x.requires_grad_()) + model[1](x)).backward(one)
        model[0](x).backward(one * 3)
        model[1].shift.grad.mul_(5)
        return one, x.grad, [p.grad for p in model.parameters()]

    compare(repeated(step, lambda: nn.ModuleList([Shifted(), Shifted()])), device, "Shifted")


@each_size
def test_data_rebound_between_forward_and_backward(device, make):
    def step(model, x):
        out = model(x.requires_grad_())
        model[0].weight.data = model[0].weight.data * 1.1
        out.square().sum().backward()
        return x.grad

    compare(repeated(step, lambda: nn.Sequential(nn.LayerNorm(4), make())), device, "Sequential")


def test_a_backward_kernel_that_fails_raises_pytorchs_error(device):
    def scenario(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)).to(device)
        train(model, device)
        loss = model(batch(device)).square().sum()
        model[1].float()
        with pytest.raises(RuntimeError, match="expected scalar type") as raised:
            loss.backward()
        return type(raised.value)

    compare(scenario, device, "Sequential")
