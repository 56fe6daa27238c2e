"""A region that reads its data on the host is split there, and still does what the code would."""

import contextlib
import math
import types

import pytest
import torch
from replaying import Net, compare, entry, on_each_device, train
from torch import nn

import paceline
from paceline.replay import guesses

pytestmark = on_each_device


def trained(extra, steps=40):
    return lambda device: train(Net(extra).to(device), device, steps=steps)


def test_a_float_that_is_read_and_computed_with(device):
    def scaled(self, hidden):
        return hidden * (1 / math.sqrt(hidden.abs().max().item()))

    compare(trained(scaled), device, "Net", share=0.8)


def test_a_float_that_is_read_and_stored(device):
    def noting(self, hidden):
        self.largest = hidden.max().item()
        return hidden

    def scenario(device):
        model, seen = Net(noting).to(device), []
        train(model, device, before=lambda step: seen.append(getattr(model, "largest", None)))
        return seen

    compare(scenario, device, "Net")


def test_a_branch_that_is_rarely_taken(device):
    def rescued(self, hidden):
        hidden = nn.functional.dropout(hidden, 0.2)
        return hidden * 0.5 if hidden[0, 0] > 1.1 else hidden

    compare(trained(rescued, 60), device, "Net", share=0.6)


def test_both_sides_of_a_branch_are_replayed_with_statistics_and_draws_intact(device):
    def either(self, hidden):
        hidden = hidden + torch.randn_like(hidden)
        return hidden.sin() if hidden[0, 0].item() > 0 else hidden.cos() * torch.rand_like(hidden)

    compare(trained(either, 150), device, "Net", share=0.5)


def test_a_count_that_keeps_changing_runs_as_written_around_its_children(device):
    def counted(self, hidden):
        return hidden * int((hidden * 1000).abs().sum())

    compare(lambda d: train(Net(lambda s, h: counted(s, h) / 1e4).to(d), d, steps=60), device)
    assert "reads a tensor's value" in entry("Net").reason and entry("Net").line
    assert entry("Linear").replayed


def test_an_index_that_a_branch_protects_is_never_used_out_of_range(device):
    def scenario(device):
        table = torch.randn(5, 3).to(device)

        @paceline.replay
        def look_up(indices):
            doubled = indices * 2
            if doubled.max() < 5:
                return table[doubled].sum(0).tanh()
            return table.sum(0)

        rows = ([0, 1, 9 if step in (9, 15) else 2] for step in range(20))
        return [look_up(torch.tensor(row, device=device)) for row in rows]

    compare(scenario, device, "look_up")


def test_a_division_by_a_value_that_becomes_zero_is_handled_where_the_script_handles_it(device):
    def scenario(device):
        total = torch.zeros(3, device=device)

        @paceline.replay
        def normalised(x):
            total.add_(1)
            try:
                return x * (1 / x.sum().item())
            except ZeroDivisionError:
                return x

        sizes = (float(step not in (8, 9)) * (step + 1) for step in range(20))
        return [normalised(torch.full((3,), size, device=device)) for size in sizes], total

    compare(scenario, device, "normalised")


def perplexity(number):
    try:
        return math.exp(number)
    except OverflowError:
        return math.inf


def perplexity_or_zero(number):
    with contextlib.suppress(OverflowError):
        return math.exp(number)
    return 0.0


@pytest.mark.parametrize("handled", [perplexity, perplexity_or_zero])
@pytest.mark.parametrize("source", ["argument", "state", "float"])
@pytest.mark.parametrize("use", ["returned", "fed", "dropped"])
def test_arithmetic_that_fails_after_a_write_meets_its_handler(device, handled, source, use):
    def scenario(device):
        total, state = torch.zeros(3, device=device), torch.zeros((), device=device)

        @paceline.replay
        def report(x, loss):
            total.add_(1)
            read = x if source == "argument" else state
            number = handled(loss if source == "float" else read.item())
            return number if use == "returned" else total * (number if use == "fed" else 2)

        losses = (1000.0 if step in (9, 14) else step / 7 for step in range(24))
        return [report(state.fill_(loss).clone(), loss) for loss in losses], total

    compare(scenario, device, "report")


class Doubled:
    def __init__(self, tensor, swallows):
        self.tensor, self.swallows = tensor, swallows

    def __enter__(self):
        self.tensor.mul_(2)

    def __exit__(self, *error):
        self.tensor.div_(2)
        return self.swallows


@pytest.mark.parametrize("failing", [lambda x: 1 / x, lambda x: 3 % x, math.log, lambda x: x**-1])
@pytest.mark.parametrize("source", ["argument", "state", "float"])
@pytest.mark.parametrize("swallows", [False, True])
def test_arithmetic_that_fails_without_a_try_inside_leaves_what_python_leaves(
    device, failing, source, swallows
):
    def scenario(device):
        total, state = torch.ones(3, device=device), torch.zeros((), device=device)
        seen = types.SimpleNamespace(calls=0.0, last=total.clone())

        @paceline.replay
        def report(x, loss):
            seen.calls += 1.0
            seen.last = seen.last + 1
            with Doubled(total, swallows):
                total.add_(1)
                read = x if source == "argument" else state
                return failing(loss if source == "float" else read.item())

        results = []
        for step in range(30):
            loss = 0.0 if step in (15, 22) else (step + 1) / 7
            try:
                results.append(report(state.fill_(loss).clone(), loss))
            except (ZeroDivisionError, ValueError) as error:
                results.append(str(error))
        return results, total, seen.calls, seen.last

    compare(scenario, device, "report")


@pytest.mark.parametrize(
    ("shown", "is_replayed"),
    [(lambda x: round(float(x) / 8, 4) % 2, True), (math.exp, False), (lambda x: 8 / x, False)],
)
def test_only_arithmetic_that_can_fail_needs_the_writes_before_it_taken_back(
    device, monkeypatch, shown, is_replayed
):
    monkeypatch.setattr(guesses, "_MOST_UNDONE", 0)

    def scenario(device):
        total = torch.ones(3, device=device)

        @paceline.replay
        def report(x):
            total.add_(x)
            return shown(x.mean().item())

        return [report(torch.rand(3, device=device)) for _ in range(14)], total

    compare(scenario, device)
    assert (entry("report").replayed > 0) == is_replayed


def test_a_check_of_every_gradient_reads_once_and_stops_at_the_first_bad_one(device, monkeypatch):
    tapes, inserted = [], guesses.inserted
    monkeypatch.setattr(guesses, "inserted", lambda *a: tapes.append(inserted(*a)) or tapes[-1])

    def scenario(device):
        model, verdicts = Net().to(device), []

        @paceline.replay
        def first_bad():
            for name, parameter in model.named_parameters():
                if torch.isnan(parameter.grad).sum().item():
                    return name
            return None

        for step in range(20):
            model.zero_grad()
            model(torch.randn(5, 4).to(device)).sum().backward()
            if step in (10, 14):
                (model.last if step == 10 else model.norm).bias.grad[0] = math.nan
            verdicts.append(first_bad())
        return verdicts

    assert compare(scenario, device, "first_bad")[10] == "last.bias"
    assert [op.name for op in tapes[0].ops if op.name in ("tolist", "_local_scalar_dense")] == [
        "tolist"
    ]


def test_a_guess_that_would_have_too_much_to_take_back_is_refused(device, monkeypatch):
    monkeypatch.setattr(guesses, "_MOST_UNDONE", 8)
    compare(trained(lambda self, h: h if h.sum() > -99 else -h), device)
    assert entry("Net").replayed == 0 and "value" in entry("Net").reason


@pytest.mark.parametrize("flips_at", range(9, 13))
def test_an_audit_that_meets_the_other_branch_raises_no_alarm(device, flips_at, capsys):
    def scenario(device):
        @paceline.replay
        def signed(x):
            return x.exp() if x.tanh().sum() > 0 else x.sin()

        signs = (-1.0 if step == flips_at else 1.0 for step in range(20))
        return [signed(torch.full((3,), sign, device=device)) for sign in signs]

    compare(scenario, device, "signed")
    assert "WARNING" not in capsys.readouterr().err
