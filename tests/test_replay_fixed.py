"""Stamps of many tensors give the answer that torch gives, whatever is done to those tensors."""

import copy
import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import compare, on_each_device, train
from torch import nn

from paceline.replay import fixed, stamps, tensor_stamps

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


class Marked(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def always_stamped(monkeypatch):
    monkeypatch.setattr(fixed, "_FEW", 0)


def weight(device="cpu"):
    return torch.ones((), device=device, requires_grad=True)


def rebind(make):
    return lambda tensor: setattr(tensor, "data", make(tensor.data))


def free_and_refill(tensor):
    storage = tensor.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0)
    taken = torch.empty(nbytes, dtype=torch.uint8, device=tensor.device)
    storage.resize_(nbytes)
    return taken


def accumulate(tensor):
    if tensor.requires_grad:
        tensor.sum().backward()


def swap(tensor):
    other = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    other.__class__ = type(tensor)
    torch.utils.swap_tensors(tensor, other)


KINDS = {
    "weight": lambda device: nn.Parameter(torch.ones(3, 3, device=device)),
    "frozen": lambda device: nn.Parameter(torch.ones(3, 3, device=device)).requires_grad_(False),
    "buffer": lambda device: torch.ones(3, 3, device=device),
    # With gaps, or the flags for contiguity would give a change of strides away.
    "five dimensions": lambda device: torch.ones([4] * 5, device=device)[..., ::2].detach(),
    "six dimensions": lambda device: torch.ones([4] * 6, device=device)[..., ::2].detach(),
    "view": lambda device: torch.ones(9, device=device).view(3, 3),
}
CHANGES = {
    "other data": rebind(torch.clone),
    "other type": rebind(torch.Tensor.double),
    "other shape": rebind(lambda data: data.narrow(-1, 0, 1)),
    "other strides": rebind(lambda data: data.transpose(-1, -2)),
    "transposed in place": torch.no_grad()(lambda tensor: tensor.transpose_(-1, -2)),
    "negated lazily": lambda tensor: torch._C._set_neg(tensor, not tensor.is_neg()),
    "other class": lambda tensor: setattr(tensor, "__class__", Marked),
    "flipped": lambda tensor: tensor.requires_grad_(not tensor.requires_grad),
    "freed and refilled": free_and_refill,
    "copied on write": lambda tensor: tensor.detach()._lazy_clone(),
}
AT_TIMES = {
    "given a history": lambda tensor: tensor.add_(weight(tensor.device)),
    "its base given a history": lambda tensor: tensor._base.add_(weight(tensor.device)),
    "its base flipped": lambda tensor: tensor._base.requires_grad_(),
    "other grad_dtype": lambda tensor: setattr(tensor, "grad_dtype", torch.float64),
    "any grad_dtype": lambda tensor: setattr(tensor, "grad_dtype", None),
    "other offset": rebind(lambda data: data[1:]),
    "shared": torch.Tensor.share_memory_,
    "swapped": swap,
}
HARMLESS = {
    "written": torch.no_grad()(lambda tensor: tensor.mul_(2)),
    "written through data": lambda tensor: tensor.data.mul_(2),
    "given a gradient": accumulate,
    "gradient dropped": lambda tensor: setattr(tensor, "grad", None),
    "saved for backward": lambda tensor: tensor * weight(tensor.device),
    "viewed": lambda tensor: tensor[0],
    "hooked": lambda tensor: tensor.requires_grad and tensor.register_hook(print) and None,
    "copied": copy.deepcopy,
    "collected": lambda tensor: gc.collect(0),
}
ACTIONS = CHANGES | AT_TIMES | HARMLESS


def stamped(kind, device):
    """The last tensor of a kind is always left to torch."""
    tensors = [KINDS[kind](device) for _ in range(3)]
    storages = [tensor.untyped_storage() for tensor in tensors]  # as the guards keep them
    check = fixed.Fixed(tensors)
    assert check.moved() == []
    return check, tensors[0], storages


def identities(moved):
    return None if moved is None else list(map(id, moved))


def test_this_torch_has_stamps():
    assert tensor_stamps.layout() is not None


@on_each_device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(device, kind, name):
    check, tensor, _storages = stamped(kind, device)
    _kept = CHANGES[name](tensor)
    assert check.moved() != []


@on_each_device
@pytest.mark.parametrize("kind", ["weight", "frozen"])
@pytest.mark.parametrize("name", HARMLESS)
def test_training_leaves_the_stamps_as_they_are(device, kind, name):
    check, tensor, _storages = stamped(kind, device)
    _kept = HARMLESS[name](tensor)
    assert check._stamps.hold()


@seeded
@given(
    st.lists(st.sampled_from(list(KINDS)), min_size=2, max_size=6),
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from(list(ACTIONS))), max_size=6),
)
def test_the_answer_is_always_torchs(kinds, steps):
    tensors = [KINDS[kind]("cpu") for kind in kinds]
    kept = [tensor.untyped_storage() for tensor in tensors]
    check, torchs = fixed.Fixed(tensors), fixed._Asked(tensors)
    assert check.moved() == []
    for index, name in steps:
        try:
            kept.append(ACTIONS[name](tensors[index % len(tensors)]))
        except (RuntimeError, AttributeError):  # it does not apply to this tensor
            continue
        assert identities(check.moved()) == identities(torchs.moved())


def test_torch_is_not_asked_about_stamped_tensors_even_after_a_harmless_change(monkeypatch):
    check, tensor, _storages = stamped("buffer", "cpu")
    tensor.requires_grad_().requires_grad_(False)  # which leaves it an AutogradMeta
    asked, moved = [], fixed._Asked.moved
    monkeypatch.setattr(fixed._Asked, "moved", lambda s: asked.append(len(s.tensors)) or moved(s))
    assert all(check.moved() == [] for _ in range(fixed._PAUSE + 5))
    assert asked[0] == 3
    assert asked[-4:] == [1] * 4


def test_the_threads_dispatch_keys_count_as_they_do_for_torch():
    check, _, _storages = stamped("weight", "cpu")
    with torch._C._AutoDispatchBelowAutograd():
        assert check.moved() is None


def test_a_change_while_stamps_are_made_is_not_accepted(monkeypatch):
    tensors, suits = [KINDS["weight"]("cpu") for _ in range(3)], tensor_stamps.suits
    monkeypatch.setattr(tensor_stamps, "suits", lambda t: suits(t.requires_grad_(False)))
    check = fixed.Fixed(tensors)
    check.moved()
    assert check.moved() is None


def test_nothing_behind_a_swapped_tensor_is_read(monkeypatch):
    check, tensor, _storages = stamped("weight", "cpu")
    swap(tensor)
    reads, read = [], stamps.Words.read
    monkeypatch.setattr(stamps.Words, "read", lambda words: reads.append(words) or read(words))
    assert identities(check.moved()) == [id(tensor)]
    assert len(reads) == 1


@pytest.mark.parametrize("part", ["python", "impl", "storage", "autograd"])
def test_a_layout_that_misses_a_change_is_not_used(part, monkeypatch):
    found = tensor_stamps.layout()
    cut = found._replace(**{part: getattr(found, part)[-1:]})
    monkeypatch.setattr(tensor_stamps, "_search", lambda: cut)
    assert tensor_stamps.layout.__wrapped__() is None


def test_the_search_is_unmoved_by_the_scripts_modes_and_draws_nothing():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert tensor_stamps.layout.__wrapped__() == tensor_stamps.layout()
    assert torch.equal(before, torch.get_rng_state())


def test_torch_is_asked_where_there_are_no_stamps(monkeypatch):
    monkeypatch.setattr(tensor_stamps, "layout", lambda: None)
    check, tensor, _storages = stamped("weight", "cpu")
    tensor.data = tensor.data.clone()
    assert identities(check.moved()) == [id(tensor)]


@on_each_device
@pytest.mark.parametrize(
    "name", ["other data", "other strides", "flipped", "swapped", "copied on write"]
)
def test_training_equals_plain_pythons_after_a_late_change(device, name):
    def scenario(device):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).to(device)
        kept = []

        def before(step):
            if step == 6:
                model.zero_grad()
                kept.append(ACTIONS[name](model[1].weight))

        # On a GPU, PyTorch's foreach kernels write through a lazy clone without copying it.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, foreach=False)
        return train(model, device, before, optimizer=optimizer), [k for k in kept if k is not None]

    compare(scenario, device, "Sequential")
