"""Replicas give nn.DataParallel's results."""

import collections

import pytest
import torch
from replaying import STEPS, Net, on_each_device
from spreading import (
    compare,
    in_each_mode,
    on_replicas,
    replicas_entry,
    sequential,
    spread,
    train,
    training,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [on_each_device, pytest.mark.filterwarnings("ignore:Was asked to gather")]
SEQUENTIAL = {"reference": sequential.DataParallel}


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


@in_each_mode
def test_batch_norm_keeps_the_first_replicas_statistics(device, mode):
    compare(training(Net), device, mode)


@in_each_mode
@pytest.mark.parametrize("size", [1, 2, 5, 9, 10])
def test_uneven_and_tiny_batches(device, mode, size):
    def centred():  # its results tell how the batch was split
        return Net(lambda self, h: h - h.mean(0) / 2).eval()

    compare(training(centred, sizes=[size] * STEPS), device, mode)


def test_batch_sizes_that_alternate(device):
    compare(training(Net, sizes=[8, 11, 6] * 8), device)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, pair, extra, *, scale, named, nothing=None):
        out = self.body(pair[0] + pair[1][0]) * scale + extra["shift"] + named
        return {"out": [out, (out.sum(1), None)], "loss": out.square().mean()}


@in_each_mode
def test_nested_cpu_and_keyword_arguments_and_scalar_results(device, mode):
    def call(wrapper, x, step):
        host = torch.randn(8, 3)
        out = wrapper((x, [x * 2]), {"shift": host}, scale=1 + step / 10, named=host.to(device))
        assert out["loss"].shape == (4,) and out["out"][1][1] is None
        return out["loss"].mean() + out["out"][0].mean() + out["out"][1][0].square().mean()

    compare(training(Nested, call=call), device, mode)


def test_another_dimension(device):
    def scenario(wrap, device):
        call = lambda wrapper, x, step: wrapper(x.expand(3, 8, 4).contiguous()).square().mean()  # noqa: E731
        return train(wrap(mlp().to(device)), device, call=call)

    compare(scenario, device, dim=1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(3, 5)
        self.second.weight = self.first.weight
        self.again = self.first
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)

    def forward(self, x):
        return self.again(self.second(self.first(x).tanh()).tanh()) * self.frozen


@in_each_mode
def test_tied_frozen_and_unused_weights(device, mode):
    _, model = compare(training(Tied), device, mode)
    assert not model.unused.weight.grad.any() and model.frozen.grad is None


def test_a_result_that_uses_no_weight_gives_no_gradients(device):
    class Heads(Net):
        def forward(self, x):
            return x.sin(), self.first(x)

    def scenario(wrap, device):
        wrapper, seen = wrap(Heads().to(device)), []
        for _ in range(STEPS):
            x = torch.randn(8, 4).to(device).requires_grad_()
            wrapper(x)[0].sum().backward()
            seen.append(x.grad)
        return seen, wrapper.module

    assert compare(scenario, device)[1].first.weight.grad is None


@in_each_mode
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_called_twice_before_one_backward(device, mode, norm):
    def make():
        return nn.Sequential(norm(nn.Linear(4, 6)), nn.Tanh(), norm(nn.Linear(6, 3)))

    def call(wrapper, x, step):
        return wrapper(x).square().mean() + wrapper(x + 1).mean()

    compare(training(make, call=call), device, mode, **SEQUENTIAL)


@in_each_mode
def test_a_saved_buffer_outlasts_the_next_call(device, mode):
    def make():
        def scaled(self, hidden):
            self.scale.add_(hidden.detach().mean())
            return hidden * self.scale.clone() * self.mask

        model = Net(scaled)
        model.register_buffer("scale", torch.ones(6))
        model.register_buffer("mask", torch.rand(6))
        return model

    def call(wrapper, x, step):
        first = wrapper(x)
        wrapper.module.mask = torch.rand(6).to(device)
        return (first * wrapper(x + 1)).mean()

    compare(training(make, call=call), device, mode, **SEQUENTIAL)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(2, 5, 2, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.head(self.rnn(x.view(-1, 2, 2))[0])


@in_each_mode
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(device, mode, kind):
    compare(training(lambda: Recurrent(kind)), device, mode, share=0)


@in_each_mode
def test_autocast(device, mode):
    def call(wrapper, x, step):
        with torch.autocast(device, torch.bfloat16):
            out = wrapper(x)
        assert out.dtype == (torch.float16 if device == "cuda" else torch.bfloat16)
        return out.float().square().mean()

    compare(training(Net, call=call), device, mode, dtype=torch.float32, tolerance=1e-5)


@in_each_mode
def test_gradient_penalty(device, mode):
    def call(wrapper, x, step):
        mix = (x * 0.5).requires_grad_()
        (slope,) = torch.autograd.grad(wrapper(mix).sum(), mix, create_graph=True)
        return wrapper(x).mean() + (slope.norm(dim=1) - 1).square().mean()

    compare(training(Net, call=call), device, mode)


@in_each_mode
def test_gradients_of_the_weights_gradients(device, mode):
    def call(wrapper, x, step):
        weights = list(wrapper.parameters())
        grads = torch.autograd.grad(wrapper(x).square().mean(), weights, create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    compare(training(mlp, call=call), device, mode)


@in_each_mode
def test_autograd_grad_leaves_grad_alone_and_gradients_accumulate(device, mode):
    def scenario(wrap, device):
        wrapper, seen = wrap(Net().to(device)), []
        for _ in range(STEPS):
            loss = wrapper(torch.randn(8, 4).to(device)).square().mean()
            seen.append(torch.autograd.grad(loss, wrapper.module.last.weight, retain_graph=True))
            loss.backward()
        return seen, wrapper.module

    compare(scenario, device, mode)


@in_each_mode
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_inference_sees_weights_written_through_data(device, mode, context):
    def scenario(wrap, device):
        wrapper, seen = wrap(Net().to(device).eval()), []
        for _ in range(STEPS):
            wrapper.module.first.weight.data.mul_(1.1)
            wrapper.module.norm.running_mean.data.add_(0.1)
            with context():
                seen.append(wrapper(torch.randn(8, 4).to(device)))
        return seen

    compare(scenario, device, mode)


@in_each_mode
def test_dropout_on_a_shared_device_draws_in_order(device, mode):
    make = lambda: Net(lambda self, hidden: nn.functional.dropout(hidden))  # noqa: E731
    compare(training(make), device, mode, **SEQUENTIAL)


@in_each_mode
def test_sparse_gradients_stay_sparse(device, mode):
    def scenario(wrap, device):
        wrapper, seen = wrap(nn.Embedding(9, 3, sparse=True).to(device)), []
        for _ in range(STEPS):
            wrapper.zero_grad()
            wrapper(torch.randint(9, (8,)).to(device)).square().sum().backward()
            assert wrapper.module.weight.grad.is_sparse
            seen.append(wrapper.module.weight.grad.to_dense())
        return seen

    compare(scenario, device, mode, share=0)


def test_channels_last_mixed_types_and_odd_sizes(device):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Conv2d(3, 5, 1))
            self.convs.append(nn.Conv2d(5, 3, 2)).to(memory_format=torch.channels_last)
            self.gain = nn.Parameter(torch.tensor(0.5, dtype=torch.float32))
            self.turn = nn.Parameter(torch.randn(3, dtype=torch.complex128))
            self.register_buffer("keep", torch.tensor([True, False, True]))

        def forward(self, x):
            out = self.convs(x.view(-1, 1, 2, 2)).flatten(1) * self.gain * self.keep
            return out * torch.view_as_real(self.turn).sum(1)

    def scenario(wrap, device):
        losses, model = train(wrap(Mixed().to(device)), device)
        assert model.convs[2].weight.grad.stride() == model.convs[2].weight.stride()
        return losses, [weight.detach() for weight in model.parameters()]

    compare(scenario, device, tolerance=1e-6, **SEQUENTIAL)


def test_weights_in_several_pieces(device):
    def wide():
        return nn.Sequential(nn.Linear(4, 800), *(nn.Linear(800, 800) for _ in range(3)))

    compare(training(wide, sizes=[8] * 10), device)


def test_a_weight_or_buffer_as_a_result(device):
    class Telling(Net):
        def forward(self, x):
            return super().forward(x), self.last.bias, self.norm.running_mean

    def scenario(wrap, device):
        kept = []

        def call(wrapper, x, step):
            kept.append(wrapper(x))
            return kept[-1][0].mean() + kept[-1][1].square().sum()

        return train(wrap(Telling().to(device)), device, call=call), kept

    compare(scenario, device, **SEQUENTIAL)


@in_each_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_finds_its_replica_after_later_calls(device, mode, reentrant):
    class Saving(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Linear(4, 4), mlp()

        def forward(self, x):
            return checkpoint(self.rest, self.first(x), use_reentrant=reentrant)

    def call(wrapper, x, step):
        out = wrapper(x)
        with torch.no_grad():
            target = wrapper(x + 1)
        return (out - target).square().mean()

    # The reference undoes its swap of the weights, so a checkpoint then runs on the model's own.
    compare(training(Saving, call=call), device, mode, share=0)


def test_parameter_hooks_run_once_with_the_sum_in_pytorchs_order(device):
    def scenario(wrap, device):
        model, seen = Net().to(device), []
        for name, weight in model.named_parameters():
            weight.register_hook(lambda grad, name=name: seen.append((name, grad.clone())))
        return train(wrap(model), device), seen

    compare(scenario, device)


def test_a_weight_changed_before_backward_is_an_error(device):
    def scenario(wrap, device):
        wrapper = wrap(Net().to(device))
        train(wrapper, device)
        if not isinstance(wrapper, sequential.DataParallel):
            loss = wrapper(torch.ones(8, 4).to(device)).sum()
            with torch.no_grad():
                wrapper.module.last.weight.mul_(1)
            with pytest.raises(RuntimeError, match="modified"):
                loss.backward()

    compare(scenario, device)


def test_a_forward_pass_that_changes_a_parameter(device):
    def scenario(wrap, device):
        wrapper = wrap(nn.Embedding(9, 3, max_norm=0.5).to(device))
        with torch.no_grad():
            return [wrapper(torch.arange(8).to(device)) for _ in range(STEPS)]

    compare(scenario, device, tolerance=1e-6, **SEQUENTIAL)


def test_a_training_pass_that_changes_a_parameter_changes_the_modules_own(device):
    def clamping(self, hidden):
        self.last.weight.data.clamp_(-0.1, 0.1)
        return hidden

    with spread(device):
        wrapper = on_replicas(device)(Net(clamping).to(device))
        train(wrapper, device)
        wrapper.module.last.weight.data.fill_(1)
        wrapper(torch.ones(8, 4).to(device))
    assert wrapper.module.last.weight.max() < 0.11
    assert replicas_entry().reason == "changes a parameter in its forward pass"


def test_a_named_tuple_result(device):
    Pair = collections.namedtuple("Pair", "out total")

    class Paired(Net):
        def forward(self, x):
            out = super().forward(x)
            return Pair(out, out.sum())

    compare(training(Paired, call=lambda w, x, step: w(x).total.square().mean() / 50), device)


LAYOUTS = {
    "expanded": lambda: torch.randn(4).expand(3, 4),
    "expanded columns": lambda: torch.randn(3, 1).expand(3, 4),
    "constant": lambda: torch.randn(()).expand(3, 4),
    "transposed": lambda: torch.randn(4, 3).t(),
    "sliced": lambda: torch.randn(6, 8)[::2, 1:5],
    "sliced and transposed": lambda: torch.randn(8, 6)[::2, 1:4].t(),
    "overlapping": lambda: torch.randn(6).unfold(0, 4, 1),
    "with ones": lambda: torch.randn(4, 1, 3, 1).permute(3, 2, 1, 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["buffer", "frozen", "trained"])
def test_a_tensor_of_any_layout_reaches_every_replica(device, layout, kind):
    def scenario(wrap, device):
        model = Net(lambda self, h: h * (h[:, :4] @ self.table.reshape(3, 4).t()).sum(1, True))
        with torch.device(device):
            table = LAYOUTS[layout]()
        model.to(device).register_buffer("table", table)
        if kind != "buffer":
            del model.table
            model.table = nn.Parameter(table, kind == "trained")
        wrapper, seen = wrap(model), []
        for _ in range(6):
            out = wrapper(torch.randn(12, 4).to(device))
            grads = torch.autograd.grad(
                out.sum(), [p for p in model.parameters() if p.requires_grad]
            )
            seen.append((out, [grad.flatten().clone() for grad in grads]))
        return seen

    is_dense = layout in ("transposed", "with ones")
    compare(scenario, device, share=0.5 * (is_dense or kind == "buffer"), **SEQUENTIAL)


@in_each_mode
def test_without_gradients_the_first_replica_has_the_parameters_themselves(device, mode):
    def scenario(wrap, device):
        model = Net(lambda self, h: h.to(next(self.parameters()).dtype) * self.last.bias.factor)
        wrapper, seen = wrap(model.to(device).eval()), []
        for step in range(STEPS):
            model.last.bias.factor = 1 + step // 9
            with torch.no_grad():
                x = torch.randn(1, 4).to(device)
                seen.append((model if isinstance(wrapper, sequential.DataParallel) else wrapper)(x))
        return seen

    compare(scenario, device, mode)


@in_each_mode
def test_gradients_are_added_in_pytorchs_order(device, mode):
    class Scaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def forward(self, x):
            return x * self.weight

    def scenario(wrap, device):
        wrapper, x = wrap(Scaling().to(device)), torch.tensor([1e30, 1, 2, -1e30]).to(device)
        return [torch.autograd.grad(wrapper(x).sum(), wrapper.module.weight) for _ in range(STEPS)]

    assert {grad.item() for (grad,) in compare(scenario, device, mode)} == {3}
