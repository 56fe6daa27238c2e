"""A NumPy array that a call makes may share memory with a tensor, or with an older array."""

import numpy as np
import pytest
import torch
from replaying import STEPS, Net, batch, compare, entry, on_each_device, train

ROWS = np.ones(6, [("x", float)])


def written(wrap, write):
    def read_back(hidden, table):
        array = np.zeros(1)
        write(wrap(array), hidden.detach().max().cpu().view(1))
        return float(array[0])

    return read_back


def between_two_tensors(hidden, table):
    array = np.zeros(6)
    first, second = torch.from_numpy(array), torch.from_numpy(array)
    first.copy_(hidden.detach()[0])
    return second.clone()


def returned_twice(hidden, table):
    array = np.zeros(6)
    return torch.from_numpy(array), torch.from_numpy(array)


def after_a_tensor_is_made(hidden, table):
    array = np.zeros(6)
    tensor = torch.from_numpy(array)
    np.cumsum(np.arange(6.0), 0, None, array)
    return tensor + 1


def by_flat(hidden, table):
    table.flat[1] = 5


def by_attribute(hidden, table):
    table[:2].real = 5


def by_buffer(hidden, table):
    table.data[1] = 5.0


def by_row(hidden, table):
    ROWS[0]["x"] = 5


SHARING = {
    "from_numpy": written(torch.from_numpy, torch.Tensor.add_),
    "as_tensor": written(torch.as_tensor, torch.Tensor.copy_),
    "asarray": written(torch.asarray, torch.Tensor.copy_),
    "out": written(torch.from_numpy, lambda out, x: torch.mul(x, 2, out=out)),
    "a view of the tensor": written(lambda a: torch.from_numpy(a)[:1].data, torch.Tensor.copy_),
    "two tensors": between_two_tensors,
    "returned twice": returned_twice,
    "the array changes": after_a_tensor_is_made,
    "a slice is written": lambda h, table: torch.from_numpy(table[:2]).add_(h.detach()[0, 0].cpu()),
    "a slice is returned": lambda h, table: torch.from_numpy(table[:2]),
    "a slice is saved": lambda h, table: (h.cpu() * torch.from_numpy(table.reshape(1, 6))).sum(),
    "by keyword": lambda h, table: (h.cpu() * torch.as_tensor(data=table)).sum(),
    "out of a function": lambda h, table: np.cumsum(np.arange(6.0), 0, None, table) is None,
    "out of a method": lambda h, table: np.arange(6.0).cumsum(0, None, table) is None,
    "out of a reduction": lambda h, table: np.add.accumulate([1.0] * 6, 0, None, table) is None,
    "flat": by_flat,
    "attribute": by_attribute,
    "buffer": by_buffer,
    "row": by_row,
    "a row's field": lambda h, table: ROWS[0].setfield(5.0, float),
}


@on_each_device
@pytest.mark.parametrize("name", SHARING)
def test_memory_that_is_shared_with_an_array_stays_shared(device, name):
    class Sharing(torch.nn.Linear):
        def forward(self, x):
            return SHARING[name](super().forward(x), table)

    def scenario(device):
        model, seen = Sharing(4, 6).to(device), []
        for _ in range(STEPS):
            table[:] = 1
            result = model(batch(device))
            seen.append(table.tolist())
            table[:] = 3
            if isinstance(result, tuple):
                result[0].add_(1)
            elif getattr(result, "requires_grad", False):
                result.backward()
            seen.append(result.clone() if isinstance(result, torch.Tensor) else result)
        return seen, model

    table = ROWS["x"]
    compare(scenario, device)
    assert "NumPy array" in entry("Sharing").reason


@on_each_device
def test_a_new_array_that_is_only_read_is_replayed(device):
    def extra(self, hidden):
        ramp = torch.from_numpy(np.arange(6.0).reshape(1, 6))
        copied = torch.tensor(table[:6]).add_(1)
        return hidden * ramp.to(device) + (ramp.clone().mul_(2) * copied).to(device)

    table = np.ones(8)
    compare(lambda device: train(Net(extra).to(device), device), device, "Net")


class Scaled(np.ndarray):
    scale = 1.0


BESIDE = {
    "an attribute": lambda view: view.scale,
    "its base": lambda view: float(view.base[5]),
    "a view's base": lambda view: float(view[:1].base[5]),
}


@pytest.mark.parametrize("name", BESIDE)
def test_what_an_array_holds_beside_its_items_is_not_stale(name):
    def scenario(device):
        whole = np.ones(6)
        view = whole[:2].view(Scaled) if name == "an attribute" else whole[:2]

        def change(step):
            if step == STEPS - 3:
                whole[5] = 2
                if isinstance(view, Scaled):
                    view.scale = 2.0

        return train(Net(lambda self, hidden: hidden * BESIDE[name](view)), device, change)

    compare(scenario, "cpu", "Net" if name == "an attribute" else (), share=0.3)
