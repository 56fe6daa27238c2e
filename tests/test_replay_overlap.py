"""A write must be seen through every other name for the same memory."""

import itertools
import random
import sys

import numpy as np
import pytest
import torch
from replaying import STEPS, Net, compare, entry, on_each_device, train

from paceline.replay import overlap
from paceline.replay.overlap import Span


def exported(read):
    tensor = torch.ones(4)
    return tensor, read(tensor)


def imported(write, read):
    array = np.ones(4)
    return torch.from_numpy(write(array)), read(array)


SHARED = {
    "numpy": lambda: exported(torch.Tensor.numpy),
    "numpy by DLPack": lambda: exported(np.from_dlpack),
    "from_numpy": lambda: imported(lambda a: a, lambda a: a),
    "reversed array": lambda: imported(lambda a: a[:2], lambda a: a[::-1]),
    "two tensors": lambda: imported(lambda a: a[1:], torch.from_numpy),
}


def scaling(pair):
    written, alias = pair

    def extra(self, hidden):
        written.copy_(hidden.detach().abs().max())
        return hidden * (2 if alias[2] + alias[3] > 1.9 else 3)

    return Net(extra)


@pytest.mark.parametrize("name", SHARED)
def test_a_write_is_read_back_through_an_alias(name):
    compare(lambda device: train(scaling(SHARED[name]()), device), "cpu")
    assert "memory that it also reads" in entry("Net").reason


@on_each_device
def test_a_write_is_read_back_through_dlpack(device):
    def scenario(device):
        tensor = torch.ones(4, device=device)
        return train(scaling((tensor, torch.from_dlpack(tensor))).to(device), device)

    compare(scenario, device)
    assert "memory that it also reads" in entry("Net").reason


@pytest.mark.parametrize("read", [lambda a: a[4:], lambda a: torch.from_numpy(a[4:])])
def test_neighbours_in_one_array_are_replayed(read):
    def scenario(device):
        array = np.ones(8)
        return train(scaling((torch.from_numpy(array[:4]), read(array))), device)

    compare(scenario, "cpu", "Net")


def mapped_twice(file, mode, offset):
    np.ones(2048).tofile(file)
    written = np.memmap(file, np.float64, mode)[1024:1028]
    read = np.asarray(np.memmap(file, np.float64, "r", offset, 4))
    return scaling((torch.from_numpy(written), read))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_a_write_is_read_back_through_another_mapping(tmp_path):
    compare(lambda device: train(mapped_twice(tmp_path / "map", "r+", 8192), device), "cpu")
    assert "memory that it also reads" in entry("Net").reason


@pytest.mark.parametrize(("mode", "offset"), [("c", 8192), ("r+", 8224), ("r+", 0)])
def test_a_mapping_that_a_write_cannot_reach_is_replayed(tmp_path, mode, offset):
    files = iter([tmp_path / "first", tmp_path / "second"])
    compare(lambda device: train(mapped_twice(next(files), mode, offset), device), "cpu", "Net")


def test_an_argument_that_is_an_alias_only_later():
    def scenario(device):
        array = np.ones(4)

        def extra(self, hidden, written):
            written.copy_(hidden.detach().abs().max())
            return hidden / float(array[0])

        def given(step):
            return (torch.from_numpy(array) if step >= STEPS - 3 else torch.ones(4),)

        return train(Net(extra), device, args=given)

    compare(scenario, "cpu", "Net", share=0.4)


def test_spans_are_apart_unless_a_written_one_shares_a_byte():
    draw, answers = random.Random(0), set()
    for _ in range(2000):
        starts = [draw.randrange(24) for _ in range(draw.randrange(6))]
        spans = [Span(start, start + draw.randint(1, 9), draw.random() < 0.4) for start in starts]
        meets = any(
            (a.is_written or b.is_written) and set(range(*a[:2])) & set(range(*b[:2]))
            for a, b in itertools.combinations(spans, 2)
        )
        assert overlap.are_apart(spans) != meets, spans
        answers.add(meets)
    assert answers == {False, True}
