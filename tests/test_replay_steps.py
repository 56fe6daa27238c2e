"""Optimizer steps and decorated functions."""

import functools
import inspect

import pytest
import torch
from replaying import STEPS, Net, batch, compare, entry, on_each_device, train
from torch import nn

import paceline
from paceline.replay import closures

pytestmark = on_each_device

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    **{name: {} for name in "Adadelta Adagrad Adamax ASGD NAdam RAdam RMSprop".split()},
}


def scheduled(name, **options):
    def scenario(device):
        model = Net().to(device)
        groups = [{"params": model.first.parameters()}, {"params": model.last.parameters()}]
        optimizer = getattr(torch.optim, name)(groups, lr=0.01, weight_decay=0.01, **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)

        def before(step):
            if step:
                schedule.step()

        return train(model, device, before, steps=24, optimizer=optimizer), optimizer.state_dict()

    return scenario


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rate_that_changes_every_step_changes_no_bit(device, name, foreach):
    compare(scheduled(name, foreach=foreach, **OPTIMIZERS[name]), device, name, dtype=torch.float32)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_fused_optimizers(device, name):
    compare(scheduled(name, fused=True), device, name, dtype=torch.float32)


@pytest.mark.parametrize("scale", [None, 4.0])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_fused_optimizer_writes_its_gradients_only_to_unscale_them(device, name, scale):
    def scenario(device):
        weights = [torch.nn.Parameter(torch.randn(size).to(device)) for size in (3, 64)]
        options = OPTIMIZERS[name] | {"weight_decay": 0.1, "maximize": True, "fused": True}
        optimizer, gradients = getattr(torch.optim, name)(weights, **options), []
        optimizer.grad_scale = scale and torch.tensor(scale, device=device)
        for _ in range(14):
            for weight in weights:
                weight.grad = torch.ones_like(weight)
                gradients.append(weight.grad)
            optimizer.step()
        return weights, gradients

    _, gradients = compare(scenario, device, name, dtype=torch.float32)
    assert torch.cat(gradients).unique().tolist() == [1 / (scale or 1)]


def test_an_optimizer_follows_its_gradients_state_and_hooks(device):
    def scenario(device):
        model, calls = Net().to(device), []
        optimizer = torch.optim.Adam([*model.first.parameters(), model.last.weight])
        optimizer.register_step_post_hook(lambda *args: calls.append(len(calls)))
        for step in range(60):
            optimizer.zero_grad(set_to_none=step < 30)
            model(batch(device)).square().sum().backward()
            if step % 10 == 9:
                model.last.weight.grad = None
            if step == 15:
                optimizer.add_param_group({"params": [model.last.bias], "lr": 0.1})
            if step == 35:
                optimizer.load_state_dict(optimizer.state_dict())
            if step == 45:
                optimizer.state.clear()
            optimizer.step()
        return model, optimizer.state_dict(), calls

    compare(scenario, device, "Adam")


def test_a_closure_runs_as_written_with_its_model_replayed(device):
    def scenario(device):
        model, x = Net().to(device), batch(device)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(5)], model

    compare(scenario, device, "Net")


def whole_step(finish, zero_first=True, set_to_none=True):
    def scenario(device):
        model = Net(lambda self, h, a: torch.dropout(h, 0.2, True) * a + (1 - a)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())

        @paceline.replay
        def step(x, alpha):
            if zero_first:
                optimizer.zero_grad(set_to_none)
            loss = model(x, alpha).square().mean()
            (loss / alpha).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad(set_to_none)
            return finish(loss)

        seen = []
        for number in range(24):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + number)
            seen.append((step(batch(device), 0.3 + number / 50), model.last.weight.grad))
        return seen, model, optimizer.state_dict()

    return scenario


@pytest.mark.parametrize(
    "finish", [lambda loss: loss, torch.Tensor.detach, torch.Tensor.item], ids=["loss", "0", "item"]
)
@pytest.mark.parametrize("zero_first, set_to_none", [(True, True), (False, True), (True, False)])
def test_a_whole_training_step(device, finish, zero_first, set_to_none):
    compare(whole_step(finish, zero_first, set_to_none), device, "step", share=0.7)


def test_a_step_that_accumulates_sees_gradients_cleared_outside(device):
    def scenario(device):
        model = Net().to(device)
        accumulate = paceline.replay(lambda x: model(x).square().sum().backward())
        seen = []
        for number in range(48):
            accumulate(batch(device))
            seen.append(model.first.weight.grad.clone())
            if number % 3 == 2:
                model.zero_grad()
            if number == 40:
                model.first.weight.register_hook(lambda grad: grad * 0)
        return seen

    compare(scenario, device, "<lambda>")


def test_a_step_with_a_gradient_penalty(device):
    def scenario(device):
        model = Net(lambda self, h, a: h.square() * a).to(device)

        @paceline.replay
        def step(x, alpha):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(x, alpha).sum(), x, create_graph=True)
            model.zero_grad()
            slope.square().sum().backward()
            return x.grad

        return [step(batch(device), 1 + n / 9) for n in range(STEPS)], model

    compare(scenario, device, "step")


def test_a_step_that_checks_its_loss_is_split_there(device):
    def scenario(device):
        model = Net().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @paceline.replay
        def step(x):
            loss = model(x).square().mean()
            if loss > 0.2:
                loss.backward()
            optimizer.step()

        for _ in range(2 * STEPS):
            step(batch(device))
        return model

    compare(scenario, device, "step", share=0.25)


def test_a_function_with_a_gradient_and_a_method(device):
    class Average:
        def __init__(self, model):
            self.model, self.decay = model, 0.5
            self.shadow = [p.detach().clone() for p in model.parameters()]

        @paceline.replay
        @torch.no_grad()
        def update(self):
            for shadow, p in zip(self.shadow, self.model.parameters(), strict=True):
                shadow.lerp_(p, 1 - self.decay)

    @paceline.replay
    def penalty(out, weight):
        return out.logsumexp(1).mean() + weight.abs().sum()

    def scenario(device):
        model = Net().to(device)
        average = Average(model)
        for number in range(STEPS):
            penalty(model(batch(device)), model.last.weight).backward()
            model.last.weight.data.mul_(0.9)
            average.decay = 0.5 + number / 100
            average.update()
        return model, average.shadow

    compare(scenario, device, ["update", "penalty"], 1e-12)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_schedule_that_moves_momentum_too(device, name):
    def scenario(device):
        model = Net().to(device)
        optimizer = getattr(torch.optim, name)(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=30)
        return train(model, device, lambda s: s and schedule.step(), steps=24, optimizer=optimizer)

    compare(scenario, device, name, dtype=torch.float32)


def test_a_whole_step_says_that_its_parameters_were_replaced(device):
    @paceline.replay
    def whole(model, x):
        model.zero_grad()
        model(x).square().sum().backward()

    def scenario(device):
        model = Net().to(device)
        for number in range(30):
            if number == 8:
                doubled = {name: 2 * value for name, value in model.state_dict().items()}
                model.load_state_dict(doubled, assign=True)
            whole(model, batch(device))
        return model

    compare(scenario, device, "Net", share=0.3)
    assert "a tensor that has been replaced" in entry("whole").reason


@pytest.mark.parametrize("name", sorted(closures.OPTIMIZERS.intersection(vars(torch.optim))))
def test_a_closure_is_called_once_before_the_step_reads_anything(device, name):
    def scenario(device):
        model = nn.Embedding(9, 4, sparse=name == "SparseAdam").to(device)
        optimizer, seen = getattr(torch.optim, name)(model.parameters(), lr=0.01), []

        def closure():
            optimizer.param_groups[0]["lr"] *= 0.9
            optimizer.zero_grad()
            seen.append(model(torch.randint(9, (5,)).to(device)).square().mean())
            seen[-1].backward()
            return seen[-1]

        for step in range(2 * STEPS):
            with torch.set_grad_enabled(step % 2 == 0):
                loss = optimizer.step(closure) if step % 3 else optimizer.step(closure=closure)
            assert loss is seen[-1]
        return seen, model.weight

    compare(scenario, device, name if name in OPTIMIZERS else ())


def test_a_wrapper_that_poses_as_torchs_step_keeps_its_closure(device):
    class Twice(torch.optim.SGD):
        @functools.wraps(inspect.unwrap(torch.optim.SGD.step))
        def step(self, closure):
            closure()
            return super().step(closure)

    def scenario(device):
        model = Net().to(device)
        optimizer = Twice(model.parameters(), lr=0.1)
        for _ in range(STEPS):
            optimizer.zero_grad()
            optimizer.step(lambda: model(batch(device)).square().mean().backward())
        return model

    compare(scenario, device, "Net")
