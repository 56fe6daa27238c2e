"""The rewrites of `--tune` keep a tape's meaning, and its results' layouts."""

import dataclasses
import math
from types import SimpleNamespace

import programs
import pytest
import torch
from hypothesis import given, settings

from paceline.replay.backends import loop, pools
from paceline.replay.tuning import accuracy, groups, layouts, pieces

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def outcome(tape):
    given = programs.inputs()
    return [*programs.run(loop.run, tape, given), *given]


def assert_alike(tape, original):
    for actual, expected in zip(outcome(tape), outcome(original), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, check_stride=True)


def relaid(tape, results=2, given=None):
    return programs.run(layouts.channels_last, tape, results, given or programs.inputs(), True)


def by_loop(parts):
    """In place of compiled kernels, the groups' own operations on inputs of their own."""
    found = {part.name: part.piece.tape for part in parts if isinstance(part, groups.Group)}
    return {name: lambda *x, tape=tape: loop.run(tape, x) for name, tape in found.items()}


@seeded
@given(programs.programs)
def test_channels_last_keeps_results_writes_draws_and_visible_layouts(program):
    tape = programs.recorded(program)
    moved = relaid(tape)
    assert_alike(moved.tape, tape)
    assert all(error.is_within(2) for error in moved.errors)


@seeded
@given(programs.programs)
def test_groups_stand_for_their_operations_in_either_layout(program):
    original = programs.recorded(program)
    for tape in (original, relaid(original).tape):
        parts = groups.grouped(tape)
        assert_alike(groups.fused(tape, parts, by_loop(parts)), original)


def test_a_chain_of_convolutions_is_converted_only_at_its_ends():
    tape = relaid(programs.recorded([(3, 1, 0), (4, 2, 0), (3, 3, 0), (3, 4, 0)]), 0).tape
    assert [op.name for op in tape.ops].count("clone") == 1
    kept = programs.run(loop.run, tape, programs.inputs())
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in kept)


def test_inputs_that_arrive_channels_last_are_put_back_for_any_operation():
    tape = programs.recorded([(10, 0, 0), (5, 1, 0), (14, 0, 1), (0, 3, 0)])
    arrived = [x.contiguous(memory_format=torch.channels_last) for x in programs.inputs()]
    results = programs.run(layouts.as_recorded, tape, 2, arrived).results
    assert all(map(torch.equal, results, outcome(tape)))


def test_repeated_blocks_come_to_one_group():
    block = lambda start: [(2, start, 0), (4, start + 1, 0), (1, start + 2, 0)]  # noqa: E731
    tape = programs.recorded(
        [move for i in range(6) for move in block(1 + 3 * i)] + [(2, 19, 0)] * 2
    )
    names = [part.name for part in groups.grouped(tape) if isinstance(part, groups.Group)]
    assert len(names) == 6 and len(set(names)) == 1


def test_a_name_tells_shapes_and_constants_apart():
    tape = programs.recorded([(9, 0, 0)] * 3)
    assert pieces.name_of(tape) == pieces.name_of(programs.recorded([(9, 0, 0)] * 3))
    scaling = next(i for i, op in enumerate(tape.ops) if op.name == "mul_")
    ops = list(tape.ops)
    ops[scaling] = dataclasses.replace(ops[scaling], args=(ops[scaling].args[0], 0.8))
    assert pieces.name_of(dataclasses.replace(tape, ops=tuple(ops))) != pieces.name_of(tape)
    values = (tape.values[0]._replace(shape=(4, 2, 4, 4)), *tape.values[1:])
    assert pieces.name_of(dataclasses.replace(tape, values=values)) != pieces.name_of(tape)


@pytest.mark.parametrize(
    "change, agrees",
    [
        (lambda x: x, True),
        (lambda x: torch.nextafter(x, x + 1), True),
        (lambda x: x.half().float(), False),
        (lambda x: x.index_fill(0, torch.tensor([3]), math.nan), False),
        (lambda x: x.double(), False),
    ],
)
def test_an_error_counts_against_float64(change, agrees):
    exact = torch.randn(1000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    exact[7] = math.inf
    assert accuracy.error(exact.float(), change(exact.float()), exact).is_within(4) == agrees


@pytest.mark.parametrize(
    ("mib", "below_peak", "device"),
    [(200, 0, "cuda"), (900, 1000, "cuda"), (900, 800, "cpu"), (300, 100, "cpu")],
)
def test_a_large_check_in_float64_does_not_raise_the_peak(monkeypatch, mib, below_peak, device):
    monkeypatch.setattr(pools, "below_peak", lambda index: below_peak << 20)
    values = [None, SimpleNamespace(shape=(mib, (1 << 20) // 8))]
    piece = SimpleNamespace(values=values, gpu=torch.device("cuda", 0))
    assert accuracy._reference_device(piece).type == device
