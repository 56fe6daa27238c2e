"""A call with a backward pass of its own leaves its results as usable as in plain Python."""

import functools
import itertools
import random

import pytest
import torch
from replaying import STEPS, compare, enabled, entry, on_each_device

import paceline

pytestmark = on_each_device
LAST_BITS = 1e-12


class Reversal(torch.autograd.Function):
    """It saves nothing, so it can run twice."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def gradient(loss, weight):
    """None where PyTorch raises, which for a freed graph it may do in other words."""
    try:
        return torch.autograd.grad(loss, weight, retain_graph=True)[0]
    except RuntimeError:
        return None


def later_passes(body):
    def scenario(device):
        weights = [torch.randn(3, device=device, requires_grad=True) for _ in range(3)]

        @paceline.replay
        def call(x):
            return body(x, *weights)

        losses = [call(torch.randn(3, device=device)) for _ in range(STEPS)]
        return [[loss, *(gradient(loss, weight) for weight in weights)] for loss in losses]

    return scenario


def learned_rate(x, weight, rate, _):
    for _ in range(2):
        weight = weight - rate * torch.autograd.grad((weight * x).sin().sum(), weight)[0]
    return (weight * x).cos().sum()


def perturbed_features(x, body, head, _):
    features = (body * x).tanh()
    (slope,) = torch.autograd.grad((features * head).sin().sum(), features)
    return ((features + slope.sign()) * head).sum()


def through_a_selection(x, first, second, _):
    features = first[torch.arange(3, device=x.device)] * x
    torch.autograd.grad((features * second).sum(), second)
    return features.exp().sum()


def whole_step(x, first, second, _):
    loss = ((first * x).tanh() * second).sum() + first.sum()
    torch.autograd.grad(loss, [first, second])
    return loss


def with_a_later_term(x, first, second, third):
    return whole_step(x, first, second, third) + third.exp().sum()


def for_one_weight(x, first, second, _):
    loss = (first * x).exp().sum() + (second * x).exp().sum()
    torch.autograd.grad(loss, first)
    return loss


def through_a_custom_function(x, first, second, _):
    features = Reversal.apply(first + x)
    torch.autograd.grad((features * second).sum(), first)
    return features.exp().sum()


def through_a_write_to_a_slice(x, first, second, _):
    features = first + x
    features[:2] += second[:2]
    torch.autograd.grad(features.sum(), first)
    return features.exp().sum()


@pytest.mark.parametrize("body", [learned_rate, perturbed_features, through_a_selection])
def test_what_the_inner_pass_did_not_run_still_gives_gradients(device, body):
    found = compare(later_passes(body), device, "call", LAST_BITS)
    assert found[-1][1] is not None


def test_a_result_that_no_pass_can_get_through_is_replayed(device):
    found = compare(later_passes(whole_step), device, "call")
    assert found[-1][1:] == [None] * 3


@pytest.mark.parametrize(
    "body",
    [with_a_later_term, for_one_weight, through_a_custom_function, through_a_write_to_a_slice],
)
def test_a_result_that_may_be_partly_freed_runs_as_written(device, body):
    compare(later_passes(body), device)
    assert "still needs a gradient" in entry("call").reason


@pytest.mark.parametrize("seed", range(30))
def test_any_inner_pass(device, seed):
    draw = random.Random(seed)
    operations = [torch.add, torch.sub, torch.mul, lambda a, b: a.sin() + b.flip(0)]
    steps = [(draw.choice(operations), draw.randrange(n), n - 1) for n in range(3, 9)]
    wanted, returned = draw.sample(range(8), 2), draw.randrange(3, 9)

    def body(x, *weights):
        values = list(weights)
        for operation, first, second in steps:
            values.append(operation(values[first], values[second]))
        ends = [values[index] for index in wanted]
        torch.autograd.grad((values[-1] * x).sum(), ends, allow_unused=True)
        return (values[returned] * x).sum()

    compare(later_passes(body), device, tolerance=LAST_BITS)
    assert entry("call").replayed or "still needs a gradient" in entry("call").reason


def score_and_features(device, inner_pass):
    weight = torch.randn(3, device=device, requires_grad=True)

    @paceline.replay
    def call(x):
        features = (weight * x).tanh()
        score = features.mean()  # whose node saves nothing
        inner_pass(score, weight, features)
        return score, features

    return (call(torch.randn(3, device=device)) for _ in range(STEPS))


def test_one_result_still_leads_to_another(device):
    def scenario(device):
        calls = score_and_features(device, lambda score, w, _: torch.autograd.grad(score, w))
        return [torch.autograd.grad(*results, allow_unused=True) for results in calls]

    assert compare(scenario, device)[-1][0] is not None


def test_a_pass_between_a_whole_steps_results_raises_rather_than_give_none(device):
    with enabled():
        calls = score_and_features(device, lambda score, *_: score.backward())
        *_, (score, features) = itertools.islice(calls, 6)
    assert entry("call").replayed == 4
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(score, features, allow_unused=True)


def test_freed_results_that_are_apart_stay_apart(device):
    def scenario(device):
        weight = torch.randn(3, device=device, requires_grad=True)

        @paceline.replay
        def call(x):
            first, second = (weight * x).sum(), (weight + x).exp().sum()
            torch.autograd.grad(first + second, weight)
            return second, first

        calls = (call(torch.randn(3, device=device)) for _ in range(STEPS))
        return [torch.autograd.grad(*results, allow_unused=True) for results in calls]

    assert compare(scenario, device, "call")[-1] == (None,)


def retained(x, weight):
    features = (weight * x).tanh()
    features.square().sum().backward(inputs=[features], retain_graph=True)
    return features


def attacked(x, weight):
    x = x.clone().requires_grad_()
    (weight * x).tanh().sum().backward(inputs=[x])
    return x.requires_grad_(False)


def assigned(x, weight, needs_gradient=False):
    made = x.sin()
    made.grad = x.cos()
    return made.mul_(weight) if needs_gradient else made


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    "make", [retained, attacked, assigned, functools.partial(assigned, needs_gradient=True)]
)
def test_a_new_tensor_keeps_its_grad(device, make, is_stored):
    def scenario(device):
        weight, kept = torch.randn(3, device=device, requires_grad=True), {}

        @paceline.replay
        def call(x):
            if not is_stored:
                return make(x, weight)
            kept["made"] = make(x, weight)

        found = [(call(torch.randn(3, device=device)), *kept.values())[-1] for _ in range(STEPS)]
        return [(tensor.grad, tensor.retains_grad) for tensor in found]

    assert compare(scenario, device)[-1][0] is not None
    assert "has a `.grad`" in entry("call").reason


def test_a_grad_that_is_gone_by_the_end_does_not_stand_in_the_way(device):
    def scenario(device):
        weight = torch.randn(3, device=device, requires_grad=True)

        @paceline.replay
        def call(x):
            x = attacked(assigned(x, weight).grad, weight)
            x.add_(x.grad.sign())
            x.grad = None
            return x

        return [call(torch.randn(3, device=device)) for _ in range(STEPS)]

    compare(scenario, device, "call")
