"""Replay beneath DDP, on two real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from ranking import own_batch
from replaying import STEPS, enabled, entry, fresh
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from paceline.replay import ledger
from paceline.replay.backends.runner import Runner

WIDTH = 16
SMALL_BUCKETS = 2.5 * WIDTH * WIDTH * 8 / 2**20


class Deep(nn.Module):
    """Its parameters are not declared in the order of their use, so DDP sorts its buckets anew."""

    def __init__(self):
        super().__init__()
        self.head, self.spare = nn.Linear(WIDTH, 3), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.1)
        self.uses_spare, self.log = True, None

    def forward(self, x):
        if self.log is not None:
            self.log.append(len(x))
        for layer in self.layers:
            x = x + layer(x).tanh()
        x = self.spare(x) if self.uses_spare else x
        return self.head(self.drop(self.norm(x))), x


def wrap(model, device, **options):
    return DistributedDataParallel(model.to(device), bucket_cap_mb=SMALL_BUCKETS, **options)


def loss_of(model, device):
    return model(own_batch(device, 6, WIDTH))[0].square().mean()


def train(model, device, before=lambda step: None, loss=loss_of, steps=STEPS, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for step in range(steps):
        before(step)
        optimizer.zero_grad()
        losses.append(loss(model, device))
        losses[-1].backward()
        optimizer.step()
    return losses, model.module


def with_options(device, options):
    return train(wrap(Deep(), device, **options), device)


@pytest.mark.parametrize(
    "option", ["", "gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
)
def test_weights_and_buffers_match_with_each_option(ranks, option):
    ranks.compare(with_options, {option: True} if option else {}, replayed=["Deep", "SGD"])


def accumulating(device):
    model = wrap(Deep(), device)

    def loss(model, device):
        with model.no_sync():
            for _ in range(2):
                loss_of(model, device).backward()
        return loss_of(model, device)

    return train(model, device, loss=loss)


def test_no_sync_accumulates(ranks):
    ranks.compare(accumulating, replayed="Deep")


def with_hook(device, name):
    model, seen = wrap(Deep(), device), []
    hook = getattr(default_hooks, f"{name}_hook")

    def noting(state, bucket):
        seen.append((bucket.index(), bucket.buffer().clone()))
        return hook(state, bucket)

    model.register_comm_hook(None, noting)
    return train(model, device), seen


@pytest.mark.parametrize("name", ["allreduce", "fp16_compress"])
def test_a_communication_hook_gets_the_same_buckets_in_the_same_order(ranks, name):
    ranks.compare(with_hook, name, replayed="Deep")


def with_unused(device):
    model = wrap(Deep(), device, find_unused_parameters=True)

    def choose(step):
        model.module.uses_spare = step % (2 + dist.get_rank()) == 0

    return train(model, device, choose, steps=3 * STEPS)


def test_ranks_may_leave_out_different_parameters(ranks):
    ranks.compare(with_unused, replayed="Deep")


def with_unused_result(device):
    model = wrap(Deep(), device, find_unused_parameters=True)
    return train(model, device, loss=lambda m, d: m(own_batch(d, 6, WIDTH))[1].square().mean())


def test_a_result_may_stay_out_of_the_loss(ranks):
    ranks.compare(with_unused_result, replayed="Deep")


def forgetting_a_parameter(device):
    model = wrap(Deep(), device)

    def forget(step):
        model.module.uses_spare = step < 10

    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        train(model, device, forget)


def test_ddp_still_reports_an_unused_parameter(ranks):
    ranks.compare(forgetting_a_parameter, replayed="Deep")


def one_falls_back(device):
    model = wrap(Deep(), device)

    def spoil(step):
        model.module.log = [] if dist.get_rank() == 1 and step >= 10 else None

    return train(model, device, spoil, steps=20)


def replays_of_deep(device):
    return entry("Deep").replayed


def test_one_rank_may_fall_back_alone(ranks):
    ranks.compare(one_falls_back, replayed="Deep", share=0.3)
    first, second = ranks.call(replays_of_deep)
    assert first >= second + 8


def validating_alone(device):
    model, scores = wrap(Deep(), device), []

    def validate(step):
        if dist.get_rank() == 0 and step % 5 == 4:
            with torch.no_grad():
                inner = model.module.eval()
                scores.extend(inner(torch.ones(4, WIDTH, device=device) * i) for i in range(6))
            inner.train()

    return train(model, device, validate), scores


def test_one_rank_may_validate_alone(ranks):
    ranks.compare(validating_alone, replayed="Deep")


def with_uneven_inputs(device):
    model = wrap(Deep(), device)
    with model.join():
        return train(model, device, steps=STEPS + 4 * dist.get_rank())


def test_a_rank_may_run_out_of_data_first(ranks):
    ranks.compare(with_uneven_inputs, replayed="Deep")


def with_changing_buffers(device):
    model = wrap(Deep(), device)
    norm, seen = model.module.norm, []

    def change(step):
        if step == 8:
            norm.running_mean = torch.full_like(norm.running_mean, 1 + dist.get_rank())
        if step == 13:
            model.module.head.register_buffer("late", torch.tensor(dist.get_rank(), device=device))
        if step == 18:
            model.module.norm = nn.BatchNorm1d(WIDTH, affine=False).to(device)
            model.module.norm.weight, model.module.norm.bias = norm.weight, norm.bias
        seen.append(copy.deepcopy(dict(model.named_buffers())))

    return train(model, device, change, steps=30), seen


def test_buffers_are_broadcast_even_if_they_are_replaced_or_added(ranks):
    ranks.compare(with_changing_buffers, replayed="Deep")


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        dist.all_reduce(grad)
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


class Contrastive(nn.Module):
    def __init__(self, gather):
        super().__init__()
        self.deep, self.gather = Deep(), gather

    def forward(self, x):
        own = self.deep(x)[0]
        return (own @ self.gather(own).T).log_softmax(1), None


def gathering(device, kind):
    gather = Gather.apply if kind == "own" else lambda x: torch.cat(differentiable.all_gather(x))
    return train(wrap(Contrastive(gather), device), device, steps=2 * STEPS)


@pytest.mark.parametrize("kind", ["own", "torch's"])
def test_a_differentiable_all_gather_runs_between_replays(ranks, kind):
    ranks.compare(gathering, kind, replayed="Deep")


def with_sharded_optimizer(device):
    model = wrap(Deep(), device)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    return train(model, device, optimizer=optimizer)


def test_an_optimizer_may_keep_its_state_on_one_rank_each(ranks):
    ranks.compare(with_sharded_optimizer, replayed="Deep")


def called_twice(device):
    def loss(model, device):
        return loss_of(model, device) * loss_of(model, device)

    model = Deep()
    model.norm = nn.LayerNorm(WIDTH)
    return train(wrap(model, device), device, loss=loss)


def test_two_calls_may_share_a_backward_pass(ranks):
    ranks.compare(called_twice, replayed="Deep")


def order_of_work(device):
    """How many buckets have left as each tape of a replayed backward pass begins, and in all."""
    model, counts = wrap(Deep().double(), device), []

    def count():
        counts.append(dist.group.WORLD._get_sequence_number_for_group())

    with enabled(), fresh(torch.float64), pytest.MonkeyPatch.context() as patch:
        run = Runner.run
        patch.setattr(Runner, "run", lambda *a, **k: count() or run(*a, **k))
        train(model, device)
        loss = loss_of(model, device)
        counts.clear()
        loss.backward()
        count()
    return [each - counts[0] for each in counts]


def test_buckets_leave_while_gradients_are_still_to_be_computed(ranks):
    for *_, before_the_last_tape, in_all in ranks.call(order_of_work):
        assert before_the_last_tape >= in_all / 2 > 1


class Around(nn.Module):
    """As Lightning Fabric wraps it."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.module = inner, inner.module

    def forward(self, x):
        return self.inner(x)


def inside_a_module(device):
    deep = Deep()
    deep.norm = nn.LayerNorm(WIDTH)  # without buffers, most calls make no collective
    model = Around(wrap(deep, device))

    def loss(model, device):
        with model.inner.no_sync():
            for _ in range(3):
                loss_of(model, device).backward()
        return loss_of(model, device)

    found = train(model, device, loss=loss)
    assert not any(each.replayed for each in ledger.entries() if each.name == "Around")
    return found


def test_a_module_around_ddp_leaves_its_bookkeeping_to_it(ranks):
    ranks.compare(inside_a_module, replayed="Deep")
