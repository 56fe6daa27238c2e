"""Ordinary module calls are replayed, with plain Python's results."""

import collections
import copy
import dataclasses
import gc
import io
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from replaying import STEPS, Net, batch, compare, enabled, entry, on_each_device, train
from torch import nn

pytestmark = on_each_device


def test_replay_starts_by_the_fourth_call_and_audits_are_few(device):
    with enabled():
        model = Net().to(device)
        train(model, device, steps=4)
        assert entry("Net").replayed >= 1
        train(model, device, steps=60)
    assert 64 - 3 - 5 <= entry("Net").replayed < 64 - 2


def sequential(*layers):
    return lambda: nn.Sequential(*(layer() for layer in layers))


LAYERS = {
    "dropout": sequential(
        lambda: nn.Linear(4, 8), lambda: nn.Dropout(0.3), lambda: nn.Linear(8, 2)
    ),
    "in place": sequential(lambda: nn.Linear(4, 8), lambda: nn.ReLU(True), nn.Hardtanh, nn.SiLU),
    "saves a copy": sequential(lambda: nn.Linear(4, 8), lambda: nn.SiLU(inplace=True)),
    "spectral hook": sequential(lambda: nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Tanh),
    "spectral": sequential(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))),
    "weight norm": sequential(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 8))),
    "lazy": sequential(lambda: nn.LazyLinear(8), nn.LazyBatchNorm1d),
    "transformer": sequential(lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.1)),
    "convolution": sequential(
        lambda: nn.Unflatten(1, (1, 2, 2)),
        lambda: nn.Conv2d(1, 4, 3, padding=1),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.InstanceNorm2d(4, track_running_stats=True),
        lambda: nn.MaxPool2d(2),
        nn.Flatten,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_layers(device, name, dtype):
    def scenario(device):
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            return train(LAYERS[name]().to(device), device)

    compare(scenario, device, ["Sequential", "SGD"], dtype=dtype)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_inference_keeps_its_outputs(device, mode):
    def scenario(device):
        model = nn.Sequential(Net(), nn.TransformerEncoderLayer(3, 1, 8)).to(device).eval()
        with mode():
            return [model(batch(device)) for _ in range(STEPS)]

    compare(scenario, device, "Sequential")


def test_fused_attention_with_dropout(device):
    def scenario(device):
        model = nn.TransformerEncoderLayer(32, 2, 16, 0.1, batch_first=True).to(device)
        for _ in range(STEPS):
            model(torch.randn(2, 8, 32).to(device)).square().sum().backward()
        return model

    compare(scenario, device, "TransformerEncoderLayer", 1e-4, torch.float32)


def test_autocast_with_a_scaler(device):
    def scenario(device):
        model = Net().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler(device, init_scale=2.0**17, growth_interval=3)
        for _ in range(2 * STEPS):
            with torch.autocast(device, torch.float16):
                loss = model(batch(device)).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, scaler.get_scale()

    compare(scenario, device, ["Net", "Adam"], dtype=torch.float32)


def test_weights_that_change_inside_one_autocast_block_keep_their_stale_casts(device):
    def scenario(device):
        with torch.autocast(device, torch.bfloat16):
            return train(Net().to(device), device)

    compare(scenario, device, dtype=torch.float32)
    assert "autocast" in entry("Net").reason


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    items: dict
    note: object = None


class Nested(Net):
    def forward(self, box, *, scale):
        pair = box.items["pair"]
        out = super().forward(pair.left + pair.right[0]) * scale
        normal = torch.distributions.Normal(out, 1.0, validate_args=False)
        return {"box": Box({"out": out}), "top": out.max(1), "given": box, "normal": normal}


def test_nested_arguments_and_results(device):
    def scenario(device):
        model, seen = Nested().to(device), []
        for _ in range(STEPS):
            box = Box({"pair": Pair(batch(device), [batch(device)])})
            result = model(box, scale=2)
            assert result["given"] is box and result["normal"].loc is not None
            (result["box"].items["out"].sum() + result["top"].values.sum()).backward()
            seen.append((result["top"].indices, result["normal"].mean, result["box"].note))
        return model, seen

    compare(scenario, device, "Nested", 1e-12)


def test_results_share_memory_as_written(device):
    class Views(Net):
        def forward(self, x):
            out = super().forward(x)
            return out[:, :1], out[:, :2], x, x.t(), out.detach(), out.sum().expand(3)

    def scenario(device):
        model, seen = Views().to(device), []
        for _ in range(STEPS):
            x = batch(device)
            narrow, wide, same, turned, detached, spread = model(x)
            assert same is x and turned.data_ptr() == x.data_ptr()
            narrow.mul_(2)
            (wide.sum() + spread.sum()).backward()
            seen.append((wide, detached, spread))
        return model, seen

    compare(scenario, device, "Views", 1e-12)


def test_results_that_are_chunks_of_one_tensor(device):
    class Encoder(Net):
        def forward(self, x):
            return super().forward(x).chunk(2, 1)

    def scenario(device):
        model = Encoder().to(device)
        for _ in range(STEPS):
            mean, spread = model(batch(device))
            (mean.square().sum() + spread.exp().sum()).backward()
        return model

    compare(scenario, device, "Encoder")


def test_an_argument_changed_in_place(device):
    def scenario(device):
        model = nn.Sequential(nn.ReLU(inplace=True), Net()).to(device)
        data = [batch(device) for _ in range(STEPS)]
        for x in data:
            model(x).sum().backward()
        return model, data, [x._version for x in data]

    compare(scenario, device, "Sequential")


def test_slices_of_one_data_tensor(device):
    def scenario(device):
        model, data = Net().to(device), torch.randn(8 * STEPS, 8).to(device)
        return [model(data[4 * i : 4 * i + 5, ::2]) for i in range(STEPS)]

    compare(scenario, device, "Net")


def test_modes_flips_and_a_short_last_batch(device):
    def scenario(device):
        model, seen = Net().to(device), []
        for step in range(12 * 6):
            model.train(step % 6 < 4)
            model.first.requires_grad_(step % 2 == 0)
            out = model(batch(device, 3 if step % 6 == 3 else 5))
            out.sum().backward()
            seen.append(out)
        return model, seen

    compare(scenario, device, "Net", share=0.7)


FLOATS = {
    "blend": lambda self, h, a: a * h + (1 - a) * h.sin(),
    "divide": lambda self, h, a: h / a + a / (h.square() + 1),
    "math": lambda self, h, a: h * math.sqrt(a) - max(a, 0.01) + float(np.cos(a)),
    "branch": lambda self, h, a: h * a if a < 0.7 else h,
    "lerp": lambda self, h, a: torch.lerp(h, h.sin(), a),
    "alpha": lambda self, h, a: torch.add(h, h.sin(), alpha=a),
    "power": lambda self, h, a: (h.square() + 1) ** a,
    "in place": lambda self, h, a: h.sin().mul_(a).masked_fill(h > 0.5, a),
    "tensor": lambda self, h, a: h * torch.tensor(a, device=h.device) * (h.mean() * a),
    "noise": lambda self, h, a: h + torch.randn_like(h) * a,
}


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("kind", [float, np.float64])
def test_a_float_argument_that_changes_every_step(device, name, kind):
    def scenario(device):
        model = Net(FLOATS[name]).to(device)
        return train(model, device, args=lambda step: [kind(0.1 + step / 25)], steps=24)

    if name == "tensor" and hasattr(kind, "__dlpack__"):
        compare(scenario, device)
        assert "pass float(x)" in entry("Net").reason
    else:
        compare(scenario, device, "Net", 1e-13, share=0.6)


def test_a_changing_factor_changes_no_bit(device):
    def scenario(device):
        return train(Net(FLOATS["blend"]).to(device), device, args=lambda step: [step / 17])

    compare(scenario, device, "Net", dtype=torch.float32)


def test_host_reads_of_a_buffer_follow_its_contents(device):
    def staged(self, hidden):
        return hidden * 2 if int(self.stage[0]) == 0 else hidden * self.stage.item()

    def scenario(device):
        model = Net(staged)
        model.register_buffer("stage", torch.zeros(1))

        def before(step):
            if step in (8, 16):
                model.stage.data.add_(1.5)

        return train(model.to(device), device, before, steps=24)

    compare(scenario, device, "Net")


def test_a_padding_mask_that_python_counts(device):
    def padded(self, hidden, mask):
        return hidden if mask.sum() == mask.numel() else hidden.cos() * mask[:, None]

    def scenario(device):
        masks = [torch.arange(5, device=device) < length for length in (5, 3, 5, 4)]
        return train(Net(padded).to(device), device, None, lambda n: [masks[n % 4]], 2 * STEPS)

    compare(scenario, device, "Net")


def test_a_mask_argument_that_python_tests(device):
    def scenario(device):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model, seen = nn.TransformerEncoder(layer, 2).to(device), []
        for step in range(24):
            mask = nn.Transformer.generate_square_subsequent_mask(5, device, torch.float64)
            seen.append(model(batch(device), mask.t().contiguous() if step % 8 == 7 else mask))
            seen[-1].sin().sum().backward()
        return model, seen

    compare(scenario, device, "TransformerEncoder", 1e-12)


def test_weights_edited_between_calls(device):
    def scenario(device):
        model = Net().to(device)

        def before(step):
            model.first.weight.data.clamp_(-0.3, 0.3)
            model.last.weight.data = model.last.weight.data * 0.9
            if step == 9:
                model.load_state_dict(Net().state_dict())

        return train(model, device, before, steps=20)

    compare(scenario, device, "Net")


def test_state_carried_in_an_attribute(device):
    def remember(self, hidden):
        mixed = hidden + self.memory
        self.memory, self.clock = mixed.detach() / 2, self.clock + 0.25
        return mixed * self.clock

    def scenario(device):
        model = Net(remember).to(device)
        model.memory, model.clock = torch.zeros(5, 6, device=device), 0.5
        return train(model, device), model.memory, model.clock

    compare(scenario, device, "Net")


def test_state_carried_in_a_tuple(device):
    def remember(self, hidden):
        state = self.cell(hidden, self.state)
        self.state = tuple(part.detach() for part in state)
        return state[0]

    def scenario(device):
        model = Net(remember)
        model.cell, model.state = nn.LSTMCell(6, 6), None
        return train(model.to(device), device), model.state

    compare(scenario, device, "Net")


def test_constants_and_host_tensors(device):
    def mix(self, hidden):
        hidden = hidden[:, [0, 2, 1, 3, 5, 4]] * torch.tensor([2.0]).to(hidden.device)
        hidden[:, 0] = 0.5
        return hidden + torch.randn(6).to(hidden.device) + torch.rand(6, generator=self.rng)[0]

    def scenario(device):
        model = Net(mix).to(device)
        model.rng = torch.Generator().manual_seed(3)
        return train(model, device)

    compare(scenario, device, "Net", 1e-13)


def test_a_default_device(device):
    def scenario(device):
        with torch.device(device):
            model = Net(lambda self, h, a: h * a + torch.ones(6))
            return train(model, device, args=lambda step: [step / 7])

    compare(scenario, device, "Net")


def test_copies_and_pickles_hold_no_trace(device):
    def saved(model, optimizer):
        buffer = io.BytesIO()
        torch.save((model, optimizer, copy.deepcopy(model), model.state_dict()), buffer)
        assert b"paceline" not in buffer.getvalue() + pickle.dumps(model)
        return [sorted(vars(item)) for item in (optimizer, *model.modules(), *model.parameters())]

    def scenario(device):
        model = LAYERS["dropout"]().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        train(model, device, optimizer=optimizer)
        return saved(model, optimizer), train(copy.deepcopy(model), device), model

    compare(scenario, device, ["Sequential", "Adam"])


def test_a_deleted_model_and_its_batches_are_freed(device):
    with enabled():
        model = Net().to(device)
        gc.disable()
        try:
            for _ in range(STEPS):
                x = batch(device)
                model(x).sum().backward()
                given = weakref.ref(x)
                del x
                assert given() is None
        finally:
            gc.enable()
        weight = weakref.ref(model.first.weight)
        del model
        gc.collect()
        assert entry("Net").replayed and weight() is None
