"""Which graphs give way to a call that runs as written. The pools are real, their memory is not."""

import types

import pytest
import torch
from replaying import DEVICES, compare, enabled, entry
from torch import nn

from paceline.replay import tracks
from paceline.replay.backends import eviction, pools, runner
from paceline.replay.backends.program import Program
from paceline.replay.engine import ENGINE
from paceline.replay.footprint import Footprint

MIB = 1 << 20


class Owner:
    pass


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    card = types.SimpleNamespace(stream=pools.Stream(0), owner=Owner(), has_room=True)
    monkeypatch.setattr(pools, "_streams", {(0, 0): card.stream})
    monkeypatch.setattr(pools, "has_room", lambda *args: card.has_room)
    monkeypatch.setattr(pools, "empty_cache", lambda: None)
    monkeypatch.setattr(eviction, "_recapture_seconds", 0.0)
    monkeypatch.setattr(eviction, "_earned_seconds", 0.0)
    monkeypatch.setattr(eviction, "_RECAPTURE_SHARE", 0)
    return card


def captured(card, seconds=0.1):
    pool = pools.Pool(0)
    pool.anchor, pool.reserved = object(), 1600 * MIB
    pool.programs[card.owner] = {"key": types.SimpleNamespace(seconds=seconds)}
    card.stream.leasable.append(pool)
    return pool


def calls_in(pool, count=20):
    for _ in range(count):
        pools.count_call()
        pools.Lease(pool)


@pytest.mark.parametrize(
    ("mib", "is_rare", "left"),
    [
        (100, True, ["training", "validation"]),
        (400, True, ["training"]),
        (400, False, ["training", "validation"]),
        (1600, True, []),
        (1600, False, ["training", "validation"]),
    ],
)
def test_a_rare_call_frees_more_the_larger_it_is(card, mib, is_rare, left):
    named = {"training": captured(card), "validation": captured(card)}
    calls_in(named["training"])
    eviction.make_room(mib * MIB, None, is_rare)
    assert card.stream.leasable == [named[name] for name in left]


def test_a_pool_that_a_backward_pass_needs_is_never_freed(card):
    needed, other = captured(card), captured(card)
    lease = pools.Lease(needed)
    calls_in(other)
    card.has_room = False
    eviction.make_room(1600 * MIB, None, is_rare=True)
    assert card.stream.leasable == [lease.pool]


def test_only_a_full_card_frees_graphs_beyond_the_budget(card):
    costly = captured(card, seconds=eviction._RECAPTURE_SECONDS + 1)
    eviction.make_room(1600 * MIB, None, is_rare=True)
    eviction.make_way(1600 * MIB)
    assert card.stream.leasable == [costly] and not eviction.is_thrashing()
    card.has_room = False
    eviction.make_room(1600 * MIB, None, is_rare=False)
    assert not card.stream.leasable and eviction.is_thrashing()


def test_only_set_up_spends_what_replay_has_saved_and_spends_it_once(card):
    seconds = eviction._RECAPTURE_SECONDS + 1
    costly = captured(card, seconds)
    eviction.credit((seconds + 0.5) / eviction._SET_UP_SHARE)
    eviction.make_room(1600 * MIB, None, is_rare=True)
    assert card.stream.leasable == [costly]
    eviction.make_room(1600 * MIB, None, is_rare=True, sets_up=True)
    assert not card.stream.leasable and not eviction.is_thrashing()
    again = captured(card, seconds)
    eviction.make_room(1600 * MIB, None, is_rare=True, sets_up=True)
    assert card.stream.leasable == [again]


@pytest.mark.parametrize(("earned", "stays"), [(3, True), (5, False)])
@pytest.mark.parametrize(
    "set_up",
    [
        lambda: eviction.make_room(1600 * MIB, None, is_rare=True, sets_up=True),
        lambda: eviction.make_way(1600 * MIB),
    ],
    ids=["a recording", "an audit"],
)
def test_savings_and_the_budget_pay_for_set_up_together(card, set_up, earned, stays):
    costly = captured(card, eviction._RECAPTURE_SECONDS + 4)
    eviction.credit(earned / eviction._SET_UP_SHARE)
    set_up()
    assert card.stream.leasable == [costly] * stays and not eviction.is_thrashing()


def test_savings_make_room_for_the_first_call_of_only_a_few_shapes(card, clock, monkeypatch):
    monkeypatch.setattr(Footprint, "_expected", lambda self, arguments: 1600 * MIB)
    eviction.credit(1e6)
    freed = []
    with enabled("auto"), torch.no_grad():
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
        for size in range(2, 20):
            card.stream.leasable.clear()
            captured(card, eviction._RECAPTURE_SECONDS + 1)
            model(torch.ones(size, 4))
            freed.append(not card.stream.leasable)
            card.stream.leasable.clear()
            for _ in range(20):  # so that the shapes never count as too many
                model(torch.ones(2, 4))
    assert freed == [True] * tracks._FEW_SIGNATURES + [False] * (18 - tracks._FEW_SIGNATURES)


def test_the_graphs_of_a_replaced_recording_go_before_the_next_is_made(card):
    seen = []

    class Scaled(nn.Linear):
        def forward(self, x, rate):
            return super().forward(x) * rate

    with enabled("always"), torch.no_grad():
        model = Scaled(4, 4)
        for _ in range(4):
            model(torch.ones(2, 4), 0.5)
        region = ENGINE._slots[id(model)].region
        card.owner = region._tracks.variants()[0].runner
        captured(card, eviction._RECAPTURE_SECONDS + 1)
        record = region._record
        region._record = lambda call: (seen.append(list(card.stream.leasable)), record(call))[1]
        assert torch.equal(model(torch.ones(2, 4), 0.25), model.forward(torch.ones(2, 4), 0.25))
    assert seen == [[]]


@pytest.mark.parametrize("device", DEVICES)
def test_a_backward_pass_outlives_the_graphs_of_its_replaced_recording(device):
    class Deep(nn.Sequential):
        def forward(self, x, rate):
            return super().forward(x) * rate

    def scenario(device):
        model = Deep(*(m for _ in range(40) for m in (nn.Linear(4, 4), nn.Tanh()))).to(device)
        gradients = []
        for step in range(16):
            first, second = torch.randn(2, 3, 4, device=device)
            loss = model(first, 0.5).sum() + model(second, 0.5 if step < 8 else 1 / step).sum()
            gradients += torch.autograd.grad(loss, [model[0].weight, model[-2].weight])
        return gradients

    compare(scenario, device, "Deep")


def test_choosing_lanes_is_set_up_but_no_part_of_capturing_again(card, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def taking(seconds, result=None):
        def work(*args):
            clock.now += seconds
            return result

        return work

    with enabled("always"), torch.no_grad():
        model = nn.Linear(4, 4)
        for _ in range(4):
            model(torch.ones(2, 4))
        (variant,) = ENGINE._slots[id(model)].region._tracks.variants()
        monkeypatch.setattr(runner, "time", clock)
        monkeypatch.setattr(runner.Choice, "decide", taking(5))
        monkeypatch.setattr(runner.Runner, "_attempt", taking(2, Program()))
        ran = variant.runner._graph([], [], card.stream, key=())
        assert (ran.setup, card.stream.scratch.capture_seconds()) == (7, 2)


def test_a_shape_that_comes_once_an_epoch_is_never_set_up_on_top_of_graphs(
    card, clock, monkeypatch
):
    monkeypatch.setattr(Footprint, "_expected", lambda self, arguments: 1600 * MIB)
    monkeypatch.setattr(eviction, "_RECAPTURE_SECONDS", 1.5)  # pays for one eviction
    clock.plain, clock.replay = 0.4, 0.1
    seen = []
    with enabled("auto"):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
        for _ in range(6):
            for _ in range(25):
                model(torch.ones(8, 4)).sum().backward()
            card.stream.leasable.clear()
            captured(card, seconds=1.0)
            replayed = entry("Sequential").replayed
            model(torch.ones(5, 4)).sum().backward()
            seen.append((entry("Sequential").replayed > replayed, bool(card.stream.leasable)))
            card.stream.leasable.clear()
    first, recorded, timed, linked, *later = seen
    assert [first, recorded, timed, linked] == [(False, False)] * 3 + [(True, False)]
    assert later == [(True, True)] * 2


def test_a_habit_takes_three_recent_calls_and_does_not_cover_a_far_larger_one():
    habit, seen = eviction.Habit(), []
    for size in (400, 400, 400, 1600, 1600, 1600, 400, 1600):
        pools.count_call()
        seen.append(habit.is_rare(size))
    assert seen == [True, True, False, True, True, False, False, False]
    for _ in range(20):
        pools.count_call()
    assert habit.is_rare(400)


@pytest.mark.parametrize(
    ("mib", "below_peak", "seconds", "stays"),
    [(400, 500, 0.5, False), (100, 0, 0.5, True), (400, 900, 0.5, True), (400, 500, 5.0, True)],
)
def test_tuning_frees_quick_graphs_before_it_would_raise_the_peak(
    card, monkeypatch, mib, below_peak, seconds, stays
):
    monkeypatch.setattr(pools, "below_peak", lambda device: below_peak * MIB)
    idle, busy = captured(card, seconds), captured(card)
    lease = pools.Lease(busy)
    eviction.make_way_for_tuning(mib * MIB, 0)
    assert card.stream.leasable == [idle] * stays + [lease.pool]
