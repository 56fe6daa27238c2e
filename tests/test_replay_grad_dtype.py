"""Autograd casts each term of a leaf's gradient to its `grad_dtype`, which may change any time."""

import pytest
import torch
from replaying import STEPS, compare, entry, on_each_device
from torch import nn

import paceline
from paceline.replay import fixed

pytestmark = [
    on_each_device,
    pytest.mark.parametrize("dtype", [torch.float32, None]),
    pytest.mark.parametrize("since", [0, 9]),
]


@pytest.fixture(autouse=True, params=["asked", "stamped"])
def checking(request, monkeypatch):
    monkeypatch.setattr(fixed, "_FEW", 0 if request.param == "stamped" else 1000)


class Scales(nn.Module):
    """Type promotion gives these weights' gradients more bits than the weights have."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(4).bfloat16()) for _ in range(2))

    def forward(self, x, third):
        return ((x * self.first).tanh() * self.second).sin() * third


def changing(differentiate, which, dtype, since):
    def scenario(device):
        model, found = Scales().to(device), []
        third = torch.randn(4, device=device).bfloat16().requires_grad_()
        leaf, run = (third if which == "argument" else model.first), differentiate(model)
        for step in range(STEPS):
            if step == since:
                leaf.grad_dtype = dtype
            if which == "moving":
                leaf.data, _old = leaf.data.clone(), leaf.data
            found.append(run(torch.randn(5, 4, device=device), third, leaf))
        return found

    return scenario


@pytest.mark.parametrize("which", ["weight", "moving", "argument"])
def test_a_module_runs_as_written_once_a_leaf_has_its_own(device, dtype, since, which):
    def differentiate(model):
        return lambda x, third, leaf: torch.autograd.grad(model(x, third).sum(), leaf)

    compare(changing(differentiate, which, dtype, since), device, dtype=torch.float32)
    assert "`grad_dtype`" in entry("Scales").reason
    assert bool(entry("Scales").replayed) == bool(since)


@pytest.mark.parametrize("which", ["weight", "moving"])
def test_a_call_with_its_own_pass_is_recorded_again(device, dtype, since, which):
    def differentiate(model):
        @paceline.replay
        def gradient(x):
            return torch.autograd.grad(model(x, x).sum(), model.first)

        return lambda x, third, leaf: gradient(x)

    scenario = changing(differentiate, which, dtype, since)
    compare(scenario, device, "gradient", dtype=torch.float32, share=0.4)
