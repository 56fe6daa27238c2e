"""A NumPy array that a call makes may share memory with a tensor, or with an older array."""

import numpy as np
import pytest
import torch
from replaying import STEPS, Net, batch, compare, entry, on_each_device, train

from paceline.replay import kinds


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
    "new": lambda h, table: (h.cpu() * h.cpu().new(table)).sum(),
    "out of a function": lambda h, table: np.cumsum(np.arange(6.0), 0, None, table) is None,
    "out of a method": lambda h, table: np.arange(6.0).cumsum(0, None, table) is None,
    "out of a reduction": lambda h, table: np.add.accumulate([1.0] * 6, 0, None, table) is None,
    "flat": by_flat,
    "attribute": by_attribute,
    "buffer": by_buffer,
    "flags": lambda h, table: setattr(table.flags, "writeable", True),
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

    table = np.ones(6)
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


def overwritten(hidden, index):
    hidden = hidden.clone()
    hidden[:, index] = 0
    return hidden


INDEXING = {
    "columns": lambda h, index: h[:, index],
    "rows": lambda h, index: h[index[:2]],
    "assignment": overwritten,
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_backward_pass_sees_what_an_index_has_become(name):
    def scenario(device):
        index = np.arange(3)

        class Picking(torch.nn.Linear):
            def forward(self, x):
                return INDEXING[name](super().forward(x), index)

        model = Picking(4, 6)
        for _ in range(STEPS):
            index[:] = 0, 1, 2
            result = model(batch(device))
            index[:] = 4, 3, 0
            result.square().sum().backward()
        return model

    compare(scenario, "cpu")
    assert "NumPy array in its backward pass" in entry("Picking").reason


@on_each_device
def test_an_older_array_that_is_copied_at_once_is_replayed_as_it_changes(device):
    def scenario(device):
        table = np.ones(6, np.float32)

        def change(step):
            table[0] = 2 if step >= STEPS else 1

        model = Net(lambda self, h: h * torch.from_numpy(table).to(h)).to(device)
        return train(model, device, change, steps=2 * STEPS)

    compare(scenario, device, "Net", share=0.6)


def test_a_row_of_records_is_a_view():
    def scenario(device):
        rows = np.ones(2, [("x", float)])

        def extra(self, hidden):
            rows[0].setfield(5.0, float)
            return hidden

        return train(Net(extra), device, lambda step: rows.fill(1)), rows.tolist()

    compare(scenario, "cpu")
    assert "records" in entry("Net").reason


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.float32(0), np.float32(-0.0)),
        (np.complex64(-1), np.complex64(-1).conjugate()),
        (np.timedelta64(1, "m"), np.timedelta64(60, "s")),
    ],
)
def test_equal_numbers_that_code_can_tell_apart_are_not_the_same(first, second):
    assert first == second and not kinds.same(first, second)
    assert kinds.same(second, second.copy())


class Scaled(np.ndarray):
    scale = 1.0


class Slotted(np.ndarray):
    __slots__ = ("scale",)


BESIDE = {
    "an attribute": lambda view: view.scale,
    "a slot": lambda view: getattr(view, "scale", 1.0),
    "its base": lambda view: float(view.base[5]),
    "a view's base": lambda view: float(view[:1].base[5]),
}


@pytest.mark.parametrize("name", BESIDE)
def test_what_an_array_holds_beside_its_items_is_not_stale(name):
    subclass = {"an attribute": Scaled, "a slot": Slotted}.get(name)

    def scenario(device):
        whole = np.ones(6)
        view = whole[:2].view(subclass) if subclass else whole[:2]

        def change(step):
            if step == STEPS - 3:
                whole[5] = 2
                if subclass:
                    view.scale = 2.0

        return train(Net(lambda self, hidden: hidden * BESIDE[name](view)), device, change)

    compare(scenario, "cpu", "Net" if subclass else (), share=0.3)
