"""Weighing a step at one batch size must give its peak at another."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline.observe.sizing.record import Footprint, Sizing
from paceline.observe.sizing.weighing import Weighing
from paceline.plan import memory
from paceline.replay import compat

BATCH = 16


def square_perceptron():
    """Its activations have the shape of its weights."""
    model = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(BATCH, BATCH), nn.Tanh())))
    return model, lambda n: model(torch.randn(n, BATCH)).square().mean()


def gated_convolutions():
    """As many channels as samples, a bias for each channel, and a factor for each sample."""
    model = nn.ModuleList([nn.Conv2d(3, BATCH, 3, padding=1), nn.BatchNorm2d(BATCH)])

    def loss(n):
        x = model[0](torch.randn(n, 3, 16, 16)) + model[0].bias.view(1, -1, 1, 1)
        x = model[1](x * torch.rand(n).view(-1, 1, 1, 1))
        return (x * x.mean((2, 3), keepdim=True).sigmoid()).mean()

    return model, loss


def large_vocabulary():
    """The loss outside the model holds most of the memory, and the sequence comes first."""
    model = nn.ModuleList([nn.Embedding(500, 24), nn.LSTM(24, 24), nn.Linear(24, 500)])

    def loss(n):
        words = torch.randint(500, (10, n))
        logits = model[2](model[1](model[0](words))[0])
        return F.cross_entropy(logits.view(-1, 500), words.view(-1))

    return model, loss


def gradient_penalty():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh())

    def loss(n):
        x = torch.randn(n, 3, 16, 16, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1).square().mean()

    return model, loss


def all_pairs():
    model = nn.Linear(20, 40)

    def loss(n):
        codes = model(torch.randn(n, 20))
        return F.cosine_similarity(codes[:, None], codes[None], dim=-1).exp().sum(1).log().mean()

    return model, loss


def checkpointed():
    model = nn.ModuleList(
        nn.Sequential(nn.Linear(48, 300), nn.GELU(), nn.Linear(300, 48)) for _ in "abc"
    )

    def loss(n):
        x = torch.randn(n, 5, 48)
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    return model, loss


def weighed(make, batch):
    model, loss = make()
    optimizer, in_backward = torch.optim.Adam(model.parameters()), []

    def step():
        value = loss(batch)
        optimizer.zero_grad()
        in_backward.append(True)
        value.backward()
        in_backward.clear()
        optimizer.step()

    step()
    weighing = Weighing([*model.parameters(), *model.buffers()], {batch}, lambda: bool(in_backward))
    model.register_forward_pre_hook(lambda _, inputs: weighing.note_input(inputs[0]))
    compat.push_mode(weighing)
    try:
        step()
        step()
    finally:
        assert compat.remove_mode(weighing)
    assert weighing.failure is None
    weighing.describe(sizing := Sizing())
    return sizing


@pytest.mark.parametrize(
    "make",
    [
        square_perceptron,
        gated_convolutions,
        large_vocabulary,
        gradient_penalty,
        all_pairs,
        checkpointed,
    ],
)
def test_the_peak_is_predicted_at_25_times_the_batch(make):
    predicted = weighed(make, BATCH).peak_bytes(25)
    assert predicted == pytest.approx(weighed(make, 25 * BATCH).peak_bytes(1), rel=0.05)


def test_the_peak_is_the_tensors_that_are_alive_together():
    """The input, the product and its square, with the weights, their gradients and Adam's two."""

    def make():
        model = nn.Linear(256, 256, bias=False)
        return model, lambda n: model(torch.randn(n, 256)).square().sum()

    sizing = weighed(make, 4096)
    activation, weight = 4096 * 256 * 4, 256 * 256 * 4
    assert 3 * activation + 3 * weight <= sizing.peak_bytes(1) <= 5 * activation + 5 * weight


def test_the_largest_batch_fits_and_a_few_more_do_not():
    needs = memory.Memory(Sizing(footprints=[Footprint(2**30, 2**28, 2**22)]), is_weighed=True)
    card = memory.parse("11GB")
    largest = needs.largest_batch(320, 5, card)
    assert largest % 5 == 0
    assert needs.needed(largest / 320) <= card < needs.needed(1.03 * largest / 320)
    assert needs.largest_batch(320, 5, memory.parse("1GB")) == 0


@pytest.mark.parametrize("text", ["11GB", "11", "11 GiB", "11g", "11264MB", "11.0gb"])
def test_a_card_is_sized_in_binary_gigabytes(text):
    assert memory.parse(text) == 11 * 2**30
