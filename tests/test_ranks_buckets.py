"""Buckets filled in bulk on rank 0, beside ranks that keep PyTorch's reducer."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from ranking import Ranks, own_batch
from replaying import STEPS, enabled
from test_ranks_ddp import Deep, loss_of, train, wrap
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from paceline.parallel import patch
from paceline.parallel.ranks import buckets


def late_change(device, change):
    model = wrap(Deep(), device)
    return train(model, device, lambda step: step == 9 and change(model))


def nothing(model):
    pass


def add_communication_hook(model):
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)


def add_built_in_hook(model):
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)


def add_hook_that_edits_another_gradient(model):
    layers = model.module.layers

    def clear(parameter):
        layers[3].bias.grad.zero_()

    layers[3].weight.register_post_accumulate_grad_hook(clear)


def change_a_layout(model):
    weight = model.module.layers[1].weight
    weight.data = weight.data.T.contiguous().T


CHANGES = [
    add_communication_hook,
    add_built_in_hook,
    add_hook_that_edits_another_gradient,
    change_a_layout,
]


@pytest.mark.parametrize("change", CHANGES)
def test_pytorchs_reducer_takes_over_when_more_is_asked_of_it(ranks, change):
    ranks.compare(late_change, change, replayed="Deep")


def remove_ddps_hooks(model):
    model._remove_autograd_hooks()


def add_hook_past_ddp(model):
    dist._register_comm_hook(model.reducer, None, default_hooks.fp16_compress_hook)


def delete(model):
    pass


def change_before_backward(device, change):
    model = wrap(Deep(), device)
    train(model, device)
    model.zero_grad()
    inner, loss = model.module, loss_of(model, device)
    change(model)
    if change is delete:
        del model
        gc.collect()
    loss.backward()
    first = [p.grad.clone() for p in inner.parameters()]
    loss_of(inner if change is delete else model, device).backward()
    return first, inner


@pytest.mark.parametrize("change", [*CHANGES[:3], remove_ddps_hooks, add_hook_past_ddp, delete])
def test_it_also_takes_over_between_a_forward_pass_and_its_backward_pass(ranks, change):
    ranks.compare(change_before_backward, change, replayed="Deep")


def sent_in_bulk(device, change):
    sent, send = [], buckets._Bucket.send
    with enabled(), pytest.MonkeyPatch.context() as spy:
        spy.setattr(buckets._Bucket, "send", lambda *args: sent.append(1) or send(*args))
        late_change(device, change)
    return len(sent)


def test_the_tests_here_do_meet_both_reducers(ranks):
    (always, never), (at_first, _) = (ranks.call(sent_in_bulk, c) for c in (nothing, CHANGES[0]))
    assert always > at_first > never == 0


def with_early_layout_change(device):
    model = wrap(Deep(), device)
    return train(model, device, lambda step: step == 2 and change_a_layout(model))


def test_a_bucket_keeps_the_layout_that_it_was_sorted_with(ranks):
    ranks.compare(with_early_layout_change, replayed="Deep")


def with_channels_last(device):
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())]
    model = wrap(nn.Sequential(*layers).to(memory_format=torch.channels_last), device)
    return train(model, device, loss=lambda m, d: m(own_batch(d, 2, 4, 5, 5)).square().mean())


def test_channels_last_gradients_meet_their_twins(ranks):
    ranks.compare(with_channels_last, replayed="Sequential")


def with_curvature(device):
    model = DistributedDataParallel(Deep().to(device))
    train(model, device)
    model.zero_grad()
    try:
        loss_of(model, device).backward(create_graph=True)
    except RuntimeError as error:  # some versions of PyTorch cannot do it
        return str(error)
    weight = model.module.head.weight
    return weight.grad.detach(), torch.autograd.grad(weight.grad.sum(), weight)


def test_a_pass_that_creates_a_graph_goes_to_pytorchs_reducer(ranks):
    ranks.compare(with_curvature, replayed="Deep", tolerance=1e-12)


def without_backward(device):
    model = wrap(Deep(), device)

    def waste(step):
        if step % 3 == 0:
            loss_of(model, device)

    return train(model, device, waste, steps=2 * STEPS)


def test_a_forward_pass_needs_no_backward_pass(ranks):
    ranks.compare(without_backward, replayed="Deep")


def with_second_pass(device):
    model = wrap(Deep(), device)

    def loss(model, device):
        found = loss_of(model, device)
        found.backward(retain_graph=True)
        return found

    return train(model, device, loss=loss)


def test_only_the_first_pass_after_a_forward_pass_is_reduced(ranks):
    ranks.compare(with_second_pass, replayed="Deep")


def with_partial_passes(device, then, message):
    model = wrap(Deep(), device)
    train(model, device)
    loss, bias = loss_of(model, device), model.module.layers[0].bias
    loss.backward(inputs=[bias], retain_graph=True)
    with pytest.raises(RuntimeError, match=message):
        loss.backward(inputs=[bias]) if then == "backward" else loss_of(model.eval(), device)


@pytest.mark.parametrize(
    ("then", "message"),
    [("backward", "mark a variable ready only once"), ("forward", "have finished reduction")],
)
def test_misuse_is_an_error_as_in_pytorch(ranks, then, message):
    ranks.compare(with_partial_passes, then, message, replayed="Deep")


def disabled_midway(device):
    model = wrap(Deep(), device)
    train(model, device)
    model.zero_grad()
    loss = loss_of(model, device)
    patch.uninstall()
    loss.backward()
    return [p.grad.clone() for p in model.parameters()], train(model, device)


def test_a_pass_is_still_reduced_if_paceline_is_disabled_before_it(ranks):
    ranks.compare(disabled_midway, replayed="Deep")


def is_freed(device):
    with enabled():
        model = wrap(Deep(), device)
        train(model, device)
        loss_of(model, device)  # whose backward pass never comes
        alive = [weakref.ref(item) for item in (model, model.reducer, model.module)]
        del model
        gc.collect()
        return [ref() is None for ref in alive]


def test_a_deleted_model_is_freed(ranks):
    assert ranks.call(is_freed) == [[True] * 3] * 2


def test_a_third_of_a_gradient_is_rounded_as_pytorch_rounds_it():
    three = Ranks("cpu", 3)
    try:
        three.compare(late_change, nothing, replayed="Deep", dtype=torch.float32)
    finally:
        three.close()
