"""SyncBatchNorm on two real ranks. On the CPU, plain formulas stand in for its CUDA kernels."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from ranking import own_batch
from replaying import STEPS, enabled
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.replay.backends.runner import Runner


def others(x):
    return [0, *range(2, x.dim())]


def wide(values, x):
    return values.view(1, -1, *[1] * (x.dim() - 2))


def batch_norm_stats(x, eps):
    return x.mean(others(x)), (x.var(others(x), correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, mean, var, momentum, eps, counts):
    shares = counts[:, None] / counts.sum()
    whole = (shares * means).sum(0)
    spread = (shares * (invstds**-2 - eps + (means - whole) ** 2)).sum(0)
    if mean is not None:
        mean.data.lerp_(whole, momentum)
        var.data.lerp_(spread * counts.sum() / (counts.sum() - 1), momentum)
    return whole, (spread + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    x = (x - wide(mean, x)) * wide(invstd, x)
    return x if weight is None else x * wide(weight, x) + wide(bias, x)


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *wanted):
    products = (grad * (x - wide(mean, x))).sum(others(x))
    return grad.sum(others(x)), products, products * invstd, grad.sum(others(x))


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, sums, products, counts):
    pull = wide(sums, x) + (x - wide(mean, x)) * wide(products * invstd**2, x)
    return (grad - pull / counts.sum()) * wide(invstd if weight is None else invstd * weight, x)


@contextlib.contextmanager
def allowed_on(device):
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            for name in [name for name in globals() if name.startswith("batch_norm_")]:
                library.impl(name, globals()[name], "CPU")
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "cpu")
            patch.setattr(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: 0)
        yield


class Normed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))
        self.norms = nn.ModuleList(nn.SyncBatchNorm(4, **options) for _ in range(4))
        self.log = None

    def forward(self, x):
        if self.log is not None:
            self.log.append(len(x))
        layers = list(zip(self.convolutions, self.norms, strict=True))
        for convolution, norm in layers[:2]:
            x = norm(convolution(x)).relu_()
        left, right = (norm(convolution(x)) for convolution, norm in layers[2:])
        return left + x, right


def training(device, change=None, options=None):
    """`change(step, model, x)` gives the input to use."""
    with allowed_on(device):
        model = DistributedDataParallel(Normed(**options or {}).to(device), bucket_cap_mb=0.001)
        optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.05), []
        for step in range(2 * STEPS):
            x = own_batch(device, 3, 4, 5, 5)
            outputs.append(model(change(step, model.module, x) if change else x))
            optimizer.zero_grad()
            sum(out.sin().sum() for out in outputs[-1]).div(100).backward()
            optimizer.step()
        return outputs, model.module


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
def test_it_is_replayed_with_the_same_statistics_and_gradients(ranks, options):
    ranks.compare(training, None, options, replayed="Normed")


def uneven(step, model, x):
    return x[: 1 + step % 2] if dist.get_rank() == 1 else x


def channels_last(step, model, x):
    return x.contiguous(memory_format=torch.channels_last)


def falling_back(step, model, x):
    model.log = [] if dist.get_rank() == 1 and step >= 20 else None
    return x


def evaluating_alone(step, model, x):
    if dist.get_rank() == 0 and step % 3 == 0:
        with torch.no_grad():
            x = x + model.eval()(x)[0]
        model.train()
    return x


def with_a_pass_without_gradients(step, model, x):
    with torch.no_grad():
        return model(x)[0]


def sometimes_empty(step, model, x):
    return x[:0] if step > 10 and step % 4 == dist.get_rank() else x


@pytest.mark.parametrize(
    "change", [uneven, channels_last, falling_back, evaluating_alone, with_a_pass_without_gradients]
)
def test_ranks_need_not_replay_alike(ranks, change):
    ranks.compare(training, change, replayed="Normed")


def test_a_rank_may_have_no_samples(ranks):
    ranks.compare(training, sometimes_empty, replayed="Normed", tolerance=1e-12)


def with_one_result(device):
    with allowed_on(device):
        model, grads = Normed().to(device), []
        for step in range(2 * STEPS):
            model.log = [] if dist.get_rank() == 1 and step >= 20 else None
            x = own_batch(device, 3, 4, 5, 5).requires_grad_()
            loss = model(x)[step % 2].sin().sum()
            if step % 3:
                loss.backward()
            else:
                grads.append(torch.autograd.grad(loss, model.norms[1].weight))
            grads.append(x.grad)
        return grads, model


def test_a_partial_pass_makes_only_the_collectives_that_it_would_as_written(ranks):
    ranks.compare(with_one_result, replayed="Normed")


def in_mixed_precision(device):
    with allowed_on(device):
        model = DistributedDataParallel(Normed().to(device))
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler(device)
        for _ in range(STEPS):
            with torch.autocast(device, torch.float16):
                loss = sum(out.float().sin().mean() for out in model(own_batch(device, 3, 4, 5, 5)))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.module


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["cuda"], indirect=True)
def test_it_is_replayed_in_mixed_precision(ranks):
    ranks.compare(in_mixed_precision, replayed="Normed", dtype=torch.float32)


def operations_replayed(device):
    tapes, run = [], Runner.run
    with enabled(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "run", lambda r, *a, **k: tapes.append(r.tape) or run(r, *a, **k))
        training(device)
    return {op.func.__name__.partition(".")[0] for tape in tapes for op in tape.ops}


def test_its_tapes_hold_the_collectives_and_never_read_the_counts_on_the_host(ranks):
    for names in ranks.call(operations_replayed):
        assert {"all_gather_", "all_reduce_"} <= names
        assert names.isdisjoint({"index", "nonzero", "_local_scalar_dense"})


class Conditioned(nn.Module):
    """One condition feeds several layers between each collective and the next."""

    def __init__(self):
        super().__init__()
        self.condition = nn.Linear(4, 4)
        self.norms = nn.ModuleList(nn.SyncBatchNorm(4, affine=False) for _ in range(3))
        self.gains = nn.Parameter(torch.randn(3, 2, 4))

    def forward(self, x):
        condition = self.condition(x)
        for norm, (scale, shift) in zip(self.norms, self.gains, strict=True):
            x = norm(x * (scale * condition) + shift * condition)
        return x


def conditioned(device):
    with allowed_on(device):
        model = Conditioned().to(device)
        for _ in range(STEPS):
            model(own_batch(device, 5, 4)).sin().sum().backward()
        return model


def test_collectives_do_not_change_the_order_of_a_sum(ranks):
    ranks.compare(conditioned, replayed="Conditioned")
