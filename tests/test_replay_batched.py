"""Backward passes under `vmap`, through calls that were made outside it."""

import pytest
import torch
from replaying import STEPS, Net, batch, compare, enabled, on_each_device, repeated
from torch.autograd import forward_ad, functional, grad

pytestmark = on_each_device
LAST_BITS = 1e-12


def seeds(out, *counts):
    return torch.randn(*counts, *out.shape).to(out.device)


def slope_of(out, x):
    return lambda seed: grad(out, x, seed, create_graph=True)[0]


def by_vmap(model, x):
    out = model(x)
    return torch.vmap(slope_of(out, x), in_dims=2)(seeds(out, 7).movedim(0, 2))


def by_two_vmaps(model, x):
    out = model(x)
    return torch.vmap(torch.vmap(slope_of(out, x)))(seeds(out, 2, 3))


def per_sample(model, x):
    losses, weights = model(x).square().sum(1), list(model.parameters())
    eye = torch.eye(len(x), device=x.device)
    found = grad(losses, weights, eye, is_grads_batched=True, create_graph=True)
    return torch.cat([each.flatten() for each in found])


def beside_a_plain_gradient(model, x):
    out = model(x)
    learned = seeds(out, 3) * model.last.bias
    return torch.vmap(lambda seed: slope_of(out, x)(seed) * slope_of(out, x)(learned[0]))(learned)


WAYS = {
    "jacobian": lambda m, x: functional.jacobian(m, x, create_graph=True, vectorize=True),
    "hessian": lambda m, x: functional.hessian(
        lambda x: m(x).square().sum(), x, create_graph=True, vectorize=True
    ),
    **{way.__name__: way for way in (by_vmap, by_two_vmaps, per_sample, beside_a_plain_gradient)},
}


def test_a_vectorized_jacobian(device):
    def step(model, x):
        return functional.jacobian(model, x, vectorize=True)

    compare(repeated(step, lambda: Net().eval()), device, "Net", LAST_BITS)


@pytest.mark.parametrize("first", [0, STEPS - 3])
@pytest.mark.parametrize("way", WAYS)
def test_a_penalty_on_batched_gradients(device, way, first):
    def scenario(device):
        model, seen = Net(lambda self, h: h * h.sigmoid()).to(device), []
        model.norm = torch.nn.Softplus()
        for step in range(STEPS):
            x = batch(device).requires_grad_()
            found = WAYS[way](model, x) if step >= first else model(x)
            found.square().sum().backward()
            seen.append((found, x.grad))
        return seen, model

    compare(scenario, device, "Net", LAST_BITS)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_derivative_that_would_be_lost_is_an_error(device, mode):
    with enabled():
        model = Net().eval().to(device)
        for _ in range(STEPS):
            x = batch(device).requires_grad_()
            out = model(x)
        with pytest.raises(RuntimeError, match="Name the module in --skip"):
            if mode == "reverse":
                torch.func.vjp(slope_of(out, x), seeds(out))
            else:
                with forward_ad.dual_level():
                    slope_of(out, x)(forward_ad.make_dual(seeds(out), seeds(out)))
