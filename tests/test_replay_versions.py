"""A write raises a tensor's version as in plain Python, so autograd rejects a stale graph."""

import pytest
import torch
from replaying import STEPS, Net, batch, compare, on_each_device

import paceline

pytestmark = on_each_device

WRITES = {
    "one tensor": lambda kept, new: kept[0].add_(new[0]),
    "foreach": lambda kept, new: torch._foreach_lerp_(kept, new, 0.1),
    "foreach of a view": lambda kept, new: torch._foreach_copy_([kept[0][::2]], [new[0][::2]]),
    "foreach of data": lambda kept, new: torch._foreach_add_([t.data for t in kept], new),
    "a list as out": lambda kept, new: torch.unbind_copy(torch.stack(new), out=kept),
    "statistics": lambda kept, new: torch.nn.functional.batch_norm(
        torch.stack(new), *kept, training=True
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_function_raises_the_versions_that_it_does_as_written(device, name):
    def scenario(device):
        kept, write, risen = [torch.ones(4, device=device) for _ in range(2)], WRITES[name], []

        @paceline.replay
        def update(new):
            write(kept, new)

        for _ in range(STEPS):
            before = [tensor._version for tensor in kept]
            update([torch.randn(4, device=device) for _ in kept])
            risen.append([t._version > version for t, version in zip(kept, before, strict=True)])
        return risen, kept

    compare(scenario, device, "update")


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_a_graph_from_before_an_optimizers_step_is_rejected(device, name, foreach):
    def scenario(device):
        model = Net().to(device)
        optimizer = getattr(torch.optim, name)(model.parameters(), 0.01, foreach=foreach)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = model(batch(device)).square().mean()
            loss.backward(retain_graph=True)
            optimizer.step()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        return model.state_dict()

    compare(scenario, device, ["Net", name])
