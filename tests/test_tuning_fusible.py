"""What `--tune` compiles is right for data that its check never saw."""

import math

import pytest
import torch
import torch.nn.functional as F
from replaying import compare, entry, on_each_device
from torch import nn

from paceline.replay import compat
from paceline.replay.backends import loop
from paceline.replay.recorder import Recorder
from paceline.replay.tuning import fusible, fusing, kernels

aten = torch.ops.aten
UNARY = """abs neg sgn reciprocal sqrt rsqrt exp log log1p sin cos tanh sigmoid floor ceil isnan
    relu leaky_relu hardtanh silu"""
BINARY = "add sub rsub mul div minimum maximum clamp_min clamp_max eq ne lt le gt ge"
# Their terms cancel, so an error counts against the size of the terms.
CANCELLING = {
    "gelu": lambda x, y: aten.gelu(x),
    "lerp": lambda x, y: aten.lerp(x, y, 0.3),
    "addcmul": lambda x, y: aten.addcmul(x, y, y.sgn(), value=0.3),
    "addcdiv": lambda x, y: aten.addcdiv(x, y, y.sgn(), value=0.3),
    "tanh_backward": lambda x, y: aten.tanh_backward(x, y.tanh()),
    "gelu_backward": aten.gelu_backward,
    "silu_backward": aten.silu_backward,
}
FORMULAS = {
    **{name: lambda x, y, name=name: getattr(aten, name)(x) for name in UNARY.split()},
    **{name: getattr(aten, name) for name in BINARY.split()},
    **{f"pow {n}": lambda x, y, n=n: x**n for n in (2, 3, -1, 1.5)},
    "clamp": lambda x, y: x.clamp(-0.5, 3),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -math.inf),
    "logical": lambda x, y: x.logical_not().logical_or((x > 1).logical_and(y)),
    "bitwise": lambda x, y: ~(x > 0) | (x > 1) & (y > 0),
    "sigmoid_backward": lambda x, y: aten.sigmoid_backward(x, y.clamp(0, 1)),
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y, 0),
    "leaky_relu_backward": lambda x, y: aten.leaky_relu_backward(x, y, 0.2, False),
    # For an input of NaN, PyTorch's own kernels disagree with each other.
    "hardtanh_backward": lambda x, y: aten.hardtanh_backward(x, y.where(y == y, y.sgn()), -1, 1),
    **CANCELLING,
}


def recorded(formulas, *inputs):
    recorder = Recorder()
    for tensor in inputs:
        recorder.add_input(tensor)
    with torch.no_grad(), recorder:
        results = [formula(*inputs) for formula in formulas]
    return recorder.tape([recorder.slot_of(result) for result in results])


def all_pairs(device):
    sizes = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0.1, 20, 61)])
    numbers = torch.cat([sizes, -sizes, torch.tensor([0, math.inf, -math.inf, math.nan])])
    return [each.flatten().to(device) for each in torch.meshgrid(numbers, numbers, indexing="ij")]


@on_each_device
def test_each_elementwise_operation_is_accurate_for_numbers_of_any_size(device):
    x, y = all_pairs(device)
    tape = recorded(FORMULAS.values(), x, y)
    assert {op.name for op in tape.ops} == fusible.ELEMENTWISE
    with compat.as_recorded(), compat.below_autograd():
        pairs = zip(loop.run(tape, [x, y]), kernels.Kernel(tape)(x, y), strict=True)
    wrong = {}
    for name, (usual, compiled) in zip(FORMULAS, pairs, strict=True):
        usual, compiled = usual.double(), compiled.double()
        terms = x.abs() if name.startswith(("gelu", "silu", "tanh")) else x.abs() + y.abs()
        size = terms if name in CANCELLING else usual.abs()
        is_near = (usual - compiled).abs() <= 2e-5 * size.nan_to_num(posinf=0) + 1e-35
        is_right = is_near | (usual == compiled) | ~(usual.isfinite() | compiled.isfinite())
        if not is_right.all():
            wrong[name] = [each[~is_right][0].item() for each in (x, y, usual, compiled)]
    assert not wrong


@pytest.mark.parametrize(
    "formula",
    [torch.expm1, torch.erf, F.elu, lambda x: x % 7, lambda x: x.div(7, rounding_mode="floor")],
)
def test_an_operation_with_a_worse_formula_keeps_its_kernel(formula):
    tape = recorded([formula], torch.rand(4))
    assert not fusible.is_fusible(tape, tape.ops[-1])


def remember(last, peak, x):
    old = peak.clone()
    peak.copy_(torch.maximum(peak, x))
    last.copy_(old)


def transpose(last, peak, x):
    peak.copy_(peak.clone().t())


def average(last, peak, x):
    peak.copy_(0.9 * peak + 0.1 * x)
    last.mul_(0.5).add_(x)


def normalise(last, peak, x):
    last.add_(x)
    aten.native_batch_norm(last, None, None, peak.new_zeros(4), peak.new_ones(4), True, 0.1, 1e-5)


@pytest.mark.parametrize("update", [remember, transpose, average, normalise])
def test_only_state_that_stays_in_its_place_is_compiled(update):
    inputs = [torch.rand(4, 4) for _ in range(3)]
    tape = recorded([lambda *given: update(*given) or given[0] * 2], *inputs)
    assert fusible.moves_what_it_overwrites(tape) == (update in (remember, transpose))


class Peaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.peak = (nn.Buffer(torch.full((64,), 8.0)) for _ in range(2))

    def forward(self, x):
        remember(self.last, self.peak, x)
        return x / self.peak + self.last


@on_each_device
def test_a_value_that_is_saved_before_a_rare_change_is_the_old_one(device, monkeypatch):
    def scenario(device):
        model = Peaks().to(device)
        return [model(torch.full((64,), step / 1.5, device=device)) for step in range(16)], model

    monkeypatch.setattr(fusing, "_GROSS", math.inf)  # random inputs need not make the change either
    compare(scenario, device, "Peaks", 1e-9, tune=600)
    assert not entry("Peaks").tuned
