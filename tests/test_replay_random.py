"""Random models, with random changes to their state at random steps, match plain Python."""

import types

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from replaying import compare, entry, on_each_device
from torch import nn

WIDTH, STEPS, QUIET_STEPS = 4, 24, 5


class Scale(nn.Module):
    shift = 0

    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        for name in self.config.functions:
            x = getattr(torch, name)(x)
        return x * self.config.table["gain"] + self.shift


class Gate(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.register_buffer("open", torch.ones(()))

    def forward(self, x):
        self.seen = x.detach().mean()
        return x.cos() if self.open > 0 else x


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Twice(nn.Sequential):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


class Model(nn.Sequential):
    def forward(self, x, alpha):
        hidden = super().forward(x)
        return {"out": alpha * hidden + (1 - alpha) * x, "hidden": hidden}


LAYERS = {
    "linear": lambda config: nn.Linear(WIDTH, WIDTH),
    "spectral": lambda config: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "norm": lambda config: nn.BatchNorm1d(WIDTH, eps=0.1),
    "dropout": lambda config: nn.Dropout(0.2),
    "tanh": lambda config: nn.Tanh(),
    "scale": Scale,
    "gate": Gate,
}
TREES = st.recursive(
    st.sampled_from(list(LAYERS)),
    lambda inner: st.tuples(
        st.sampled_from([Residual, Twice]), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)


def build(tree, config):
    if isinstance(tree, str):
        return LAYERS[tree](config)
    return tree[0](*(build(part, config) for part in tree[1]))


def each_tensor(change):
    return lambda run, module: [change(t) for t in (*module.parameters(), *module.buffers())]


def swap(run, module):
    if isinstance(module, nn.Sequential):
        module[-1] = nn.Softsign()


CHANGES = {
    "mode": lambda run, module: module.train(not module.training),
    "freeze": lambda run, module: [
        p.requires_grad_(not p.requires_grad) for p in module.parameters()
    ],
    "gain": lambda run, module: run.config.table.update(gain=run.config.table["gain"] * 0.9),
    "function": lambda run, module: run.config.functions.append("sin"),
    "class": lambda run, module: setattr(Scale, "shift", Scale.shift + 0.125),
    "attribute": lambda run, module: vars(module).update(p=0.5, eps=0.3, momentum=0.5, shift=1),
    "hook": lambda run, module: run.hooks.append(module.register_forward_pre_hook(halve)),
    "unhook": lambda run, module: [hook.remove() for hook in run.hooks],
    "swap": swap,
    "in place": each_tensor(lambda t: t.is_floating_point() and t.data.mul_(0.9)),
    "rebind": each_tensor(lambda t: setattr(t, "data", t.data.clone())),
    "close": lambda run, module: [m.open.data.neg_() for m in module.modules() if type(m) is Gate],
    "batch": lambda run, module: setattr(run, "rows", 8 - run.rows),
    "rate": lambda run, module: run.optimizer.param_groups[0].update(lr=run.step / 2000),
    "calls": lambda run, module: setattr(run, "calls", 3 - run.calls),
    "penalty": lambda run, module: setattr(run, "penalty", not run.penalty),
    "fade": lambda run, module: setattr(run, "fades", not run.fades),
}


def halve(module, args):
    return args[0] / 2, *args[1:]


EVENTS = st.lists(
    st.tuples(
        st.integers(QUIET_STEPS, STEPS - 1), st.sampled_from(list(CHANGES)), st.integers(0, 20)
    ),
    max_size=8,
)


def training(trees, events, optimizer, device):
    Scale.shift = 0
    config = types.SimpleNamespace(functions=[], table={"gain": 1.0})
    model = Model(nn.Linear(WIDTH, WIDTH), *(build(tree, config) for tree in trees)).to(device)
    run = types.SimpleNamespace(
        config=config, hooks=[], rows=5, calls=1, penalty=False, fades=False
    )
    run.optimizer = optimizer(model.parameters(), lr=0.003, weight_decay=0.1)
    seen = []
    for run.step in range(STEPS):
        for _, name, index in (event for event in events if event[0] == run.step):
            modules = list(model.modules())
            CHANGES[name](run, modules[index % len(modules)])
        x = torch.randn(run.rows, WIDTH).to(device).requires_grad_()
        results = [model(x + n, run.step / 31 if run.fades else 0.5) for n in range(run.calls)]
        loss = sum(r["out"].square().mean() + r["hidden"].sin().mean() for r in results)
        if run.penalty:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()
        seen.append((results, x.grad, [vars(m).get("seen") for m in model.modules()]))
    return seen, model


@on_each_device
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(trees=st.lists(TREES, min_size=1, max_size=3), events=EVENTS)
def test_random_models_under_random_changes(device, optimizer, trees, events):
    compare(lambda device: training(trees, events, optimizer, device), device, tolerance=1e-8)
    assert entry("Model").replayed >= QUIET_STEPS - 3
