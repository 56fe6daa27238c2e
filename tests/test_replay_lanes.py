"""Kernels side by side: every plan keeps the order that matters, and changes no bit."""

import collections
import dataclasses
import itertools

import programs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import compare, enabled, entry, fresh
from torch import nn

from paceline.replay import compat
from paceline.replay.backends import loop, pools, streams, trial
from paceline.replay.lanes import branches, choice, plan

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
BRANCHY = [(2, 0, 0), (1, 0, 1), (2, 1, 0), (0, 2, 0), (1, 3, 1), (0, 4, 0)] * 4


def elements(tensor):
    numbers = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    covered = numbers.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return set(covered.flatten().tolist())


def accesses(planned):
    """Run the tape for real, with an allocator like torch's, which reuses a lane's freed memory.

    Gives each access as an operation, a buffer, the elements of it, and whether it writes them.
    """
    tape, found = planned.tape, []
    env = tape.environment(programs.inputs())
    fresh_buffers, free = itertools.count(), collections.defaultdict(list)
    buffers = {compat.storage_id(env[slot]): (next(fresh_buffers), 0) for slot in tape.inputs}
    for index, (op, step) in enumerate(zip(tape.ops, planned.steps, strict=True)):
        op.run(env)
        if step is None:
            assert op.is_view
            continue
        for block in step.frees:
            buffer, home = buffers.pop(compat.storage_id(env[block]))
            free[home].append(buffer)
        for slot in (slot for slot in op.outs if slot is not None):
            spare = free[step.lane]
            buffer = spare.pop() if spare else next(fresh_buffers)
            buffers[compat.storage_id(env[slot])] = buffer, step.lane
            found.append((index, buffer, None, True))
        for slot in op.reads:  # a KeyError here is a use after its memory was freed
            buffer, _ = buffers[compat.storage_id(env[slot])]
            found.append((index, buffer, elements(env[slot]), slot in op.writes))
    assert all(compat.storage_id(env[slot]) in buffers for slot in tape.outputs)
    return found


def ancestors(planned):
    before, last = {}, {}
    for index, step in enumerate(planned.steps):
        if step is not None:
            direct = [*step.waits, *([last[step.lane]] if step.lane in last else [])]
            before[index] = set(direct).union(*(before[earlier] for earlier in direct))
            last[step.lane] = index
    return before


def races(planned):
    before = ancestors(planned)
    pairs = itertools.combinations(programs.run(accesses, planned), 2)
    return [
        (first, second)
        for (first, buffer, some, writes), (second, other, more, also_writes) in pairs
        if buffer == other and first != second and (writes or also_writes)
        if (some is None or more is None or some & more) and first not in before[second]
    ]


@seeded
@given(programs.programs, st.integers(2, 8), st.sampled_from([0, 3000, 1 << 30]))
def test_every_plan_keeps_all_dependencies_with_buffers_reused(program, width, held_back):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_HELD_BACK", held_back)
        assert races(plan.side_by_side(branches.parted(programs.recorded(program)), width)) == []


@seeded
@given(programs.programs, st.lists(st.integers(0, 5000), min_size=1, max_size=8))
def test_a_plan_in_series_is_one_chain_whatever_room_it_fills(program, room):
    planned = plan.in_series(programs.recorded(program), room)
    before = ancestors(planned)
    assert all(earlier == set(before).intersection(range(i)) for i, earlier in before.items())
    assert races(planned) == []


def test_the_search_for_races_finds_a_missing_wait_and_an_early_reuse():
    planned = plan.side_by_side(programs.recorded(BRANCHY), 4)
    assert any(step and step.frees for step in planned.steps)
    impatient = [step and step._replace(waits=()) for step in planned.steps]
    assert races(dataclasses.replace(planned, steps=impatient))

    with pytest.MonkeyPatch.context() as patch:
        free = plan._Planner._free
        patch.setattr(plan._Planner, "_free", lambda self, lane, _: free(self, lane, [1 << 30] * 4))
        assert races(plan.side_by_side(programs.recorded(BRANCHY), 4))


def test_branches_overlap_and_a_chain_does_not():
    assert plan.side_by_side(programs.recorded(BRANCHY), 8).overlap > 2
    steps = plan.side_by_side(programs.recorded([(2, i + 1, 0) for i in range(12)]), 8).steps
    assert {step.lane for step in steps if step} == {0}


def test_a_lane_that_holds_too_much_waits_and_frees_it(monkeypatch):
    tape = branches.parted(programs.recorded([(16, i + 1, 1) for i in range(40)]))
    lavish = sum(plan.side_by_side(tape, 8).peaks)
    monkeypatch.setattr(plan, "_HELD_BACK", 0)
    assert sum(plan.side_by_side(tape, 8).peaks) < lavish


@seeded
@given(programs.programs)
def test_parting_a_convolutions_gradients_changes_no_bit(program):
    tape = programs.recorded(program)
    whole, parted = (
        programs.run(loop.run, each, programs.inputs()) for each in (tape, branches.parted(tape))
    )
    assert all(map(torch.equal, whole, parted))


def test_a_tape_adapts_to_the_lanes_that_its_pools_memory_is_on(monkeypatch):
    monkeypatch.setattr(pools, "_SPARE", 0)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    tape = programs.recorded([(2, i + 1, 0) for i in range(16)])
    tape = dataclasses.replace(tape, outputs=tuple(op.outs[0] for op in tape.ops))
    monkeypatch.setattr(type(tape), "peak_bytes", lambda self: 16 * 1024)
    chosen, pool = choice.Choice(tape, is_timed=False), pools.Pool(0)
    chosen.decide([], [])
    assert chosen.plan_for(pool) is None
    pool.room = [4096] * 4
    assert chosen.plan_for(pool).peaks == [4096] * 4


class Branches(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.paths = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1, groups=groups),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
                nn.Dropout(0.1),
                nn.Conv2d(width, width, 1),
            )
            for groups in (1, 2, 4, width) * 3
        )
        self.gates = nn.ModuleList(nn.Linear(width, width) for _ in self.paths)

    def forward(self, x):
        for _ in range(2):
            pooled = x.mean((2, 3))
            pairs = zip(self.paths, self.gates, strict=True)
            x = sum(path(x) * gate(pooled).sigmoid()[..., None, None] for path, gate in pairs) / 6
        return x


@pytest.fixture
def widths(monkeypatch):
    """How many lanes each capture with a plan has used."""
    used, close = [], streams.Streams.close

    def noted(self):
        used.append(len({step.lane for step in self._plan.steps if step}))
        close(self)

    monkeypatch.setattr(streams.Streams, "close", noted)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return used


@pytest.mark.gpu
def test_a_thousand_replays_on_lanes_give_plain_pythons_bits(widths):
    def step(model, x):
        torch.manual_seed(1)
        model.zero_grad()
        out = model(x)
        out.square().mean().backward()
        return torch.cat([out.detach().flatten(), *(p.grad.flatten() for p in model.parameters())])

    with fresh(torch.float32):
        model, x = Branches().cuda(), torch.randn(32, 16, 32, 32, device="cuda")
        expected = step(model, x)
        with enabled():
            results = (step(model, x) for _ in range(1010))
            first = next(result for result in results if entry("Branches").replayed > 1)
            assert all(torch.equal(result, first) for result in results)
    assert entry("Branches").replayed >= 1000 and entry("Branches").backend == "cuda-graph"
    assert torch.equal(first, expected)
    assert len(widths) >= 2 and min(widths) > 2


def training(device):
    model = Branches(4).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(24):
        optimizer.zero_grad()
        model(torch.randn(8, 4, 8, 8, device=device)).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("together, is_kept", [(1.0, True), (2.0, False)])
def test_lanes_are_kept_only_if_a_trial_that_leaves_no_trace_is_faster(
    widths, monkeypatch, together, is_kept
):
    timed, captures = trial.timed, []

    def rigged(tape, inputs, resident, planned=None):
        before = len(widths)
        timing = timed(tape, inputs, resident, planned)
        del widths[before:]
        captures.append(planned)
        return timing._replace(seconds=2.0 if planned is None else together)

    monkeypatch.setattr(trial, "timed", rigged)
    compare(training, "cuda", mode="auto", dtype=torch.float32)
    assert any(captures) and bool(widths) == is_kept


@pytest.mark.gpu
def test_a_capture_that_leaves_its_plan_is_made_again_in_series(widths, monkeypatch):
    hold = streams.Streams._hold_results

    def astray(self, reads, outs, env):
        if len(self._forked) > 2:
            raise streams.OffPlan
        hold(self, reads, outs, env)

    monkeypatch.setattr(streams.Streams, "_hold_results", astray)
    compare(training, "cuda", "Branches", dtype=torch.float32)
    assert widths


@pytest.mark.gpu
def test_replicas_get_lanes(widths):
    def scenario(device):
        model = nn.DataParallel(Branches(4).to(device), [0, 0])
        for _ in range(12):
            model(torch.randn(8, 4, 8, 8, device=device)).square().mean().backward()
        return model

    compare(scenario, "cuda", "Branches", tolerance=1e-12, replicas=2)
    assert len(widths) >= 4 and min(widths) > 2
