"""The links that a plan takes from a machine."""

import itertools

import pytest

from paceline.hardware.record import Adapter, AllReduce, Card, Link, Machine, Timing
from paceline.plan import links


def machine(count, way=lambda a, b: "PHB", access="OK", slot=None, **card):
    cards = [Card(index, slot=slot or Link(16, 4), **card) for index in range(count)]
    wiring, peers = {}, {}
    for a, b in itertools.permutations(cards, 2):
        wiring.setdefault(a.label, {})[b.label] = way(a.index, b.index)
        peers.setdefault(a.label, {})[b.label] = access
    return Machine("host", cards=cards, wiring=wiring, peer_access=peers)


@pytest.mark.parametrize(
    ("made", "name", "gb_s"),
    [
        (None, "pcie4", 24.6),
        (machine(4), "pcie4", 24.6),
        (machine(2, access="CNS", slot=Link(16, 3)), "pcie3-nop2p", 4),
        (machine(2, slot=Link(4, 3)), "pcie3 at gen 3 x4", 3.15),
        (machine(8, lambda a, b: "NV12"), "12 NVLinks", 235),
        (machine(1, nvlinks=18), "18 NVLinks", 352),
        (machine(4, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS"), "pcie4", 24.6),
        (machine(4, lambda a, b: "NV2" if (a - b) % 2 else "SYS"), "4 NVLinks", 78),
    ],
)
def test_the_link_follows_the_wiring(made, name, gb_s):
    link = links.inside(made)
    assert (link.name, link.gb_s) == (name, pytest.approx(gb_s, rel=0.01))


def test_a_measured_all_reduce_comes_first_unless_it_failed():
    made = machine(4)
    made.all_reduce = AllReduce([], [Timing(8, 30.0, 0.0), Timing(2**26, 14_000.0, 7.2)])
    link = links.inside(made)
    assert (link.gb_s, link.hop_ms, link.origin) == (7.2, 0.005, "measured")
    made.all_reduce.wrong = True
    assert links.inside(made).name == "pcie4"


def test_the_network_is_the_active_adapters():
    adapters = [Adapter("a", True, 200.0), Adapter("b", True, 200.0), Adapter("c", False, 200.0)]
    assert links.between(Machine("host", adapters=adapters)).name == "ib400"
    assert links.between(None).origin == "assumed"
