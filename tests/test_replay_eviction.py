"""Which graphs give way to a call that runs as written. The pools are real, their memory is not."""

import types

import pytest
import torch

from paceline.replay.backends import eviction, pools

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


def test_a_habit_takes_three_recent_calls_and_does_not_cover_a_far_larger_one():
    habit, seen = eviction.Habit(), []
    for size in (400, 400, 400, 1600, 1600, 1600, 400, 1600):
        pools.count_call()
        seen.append(habit.is_rare(size))
    assert seen == [True, True, False, True, True, False, False, False]
    for _ in range(20):
        pools.count_call()
    assert habit.is_rare(400)
