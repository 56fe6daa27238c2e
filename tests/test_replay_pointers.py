"""Reads that are checked by a word of their holder see each change that reading again would."""

import types

import pytest
import torch

from paceline.replay import places, pointers, reads, stamps
from paceline.replay.trace.state import Read

pytestmark = pytest.mark.skipif(not stamps.available(), reason="this Python has no stamps")


@pytest.fixture(autouse=True)
def always_stamped(monkeypatch):
    monkeypatch.setattr(reads, "_FEW", 0)


def read(place):
    return Read(place, place.value(), None)


def new_class(*bases):
    return type("New", bases, {})


def field(make, name, new):
    return lambda: (places.field(held := make(), name), lambda: setattr(held, name, new))


def attributes(make):
    return lambda: (places.Place(vars, (held := make(),)), lambda: setattr(held, "__dict__", {}))


def size(make, change):
    return lambda: (places.size(held := make()), lambda: change(held))


def bases():
    cls = new_class(new_class())
    return places.field(cls, "__mro__"), lambda: setattr(cls, "__bases__", (new_class(),))


def bare():
    return lambda first, *, second: None


def with_defaults():
    return lambda first=1, *, second=2: None


WATCHED = {
    "code": field(bare, "__code__", (lambda: 3).__code__),
    "new defaults": field(bare, "__defaults__", (3,)),
    "other defaults": field(with_defaults, "__defaults__", (3,)),
    "no more defaults": field(with_defaults, "__defaults__", None),
    "new keyword defaults": field(bare, "__kwdefaults__", {"second": 3}),
    "other keyword defaults": field(with_defaults, "__kwdefaults__", {"second": 3}),
    "cell": field(lambda: types.CellType("old"), "cell_contents", "new"),
    "bases": bases,
    "object": attributes(new_class()),
    "module": attributes(torch.nn.ReLU),
    "parameter": attributes(torch.nn.Parameter),
    "function": attributes(bare),
    "exception": attributes(new_class(Exception)),
    "longer list": size(list, lambda held: held.append(1)),
    "shorter subclass": size(lambda: new_class(list)([1, 2]), list.pop),
}


@pytest.mark.parametrize("name", WATCHED)
def test_a_word_shows_its_field_change(name):
    place, change = WATCHED[name]()
    recorded = read(place)
    assert pointers.word_of(recorded) is not None
    guarded = reads.Reads([recorded])
    assert guarded.differences() == []
    change()
    for _ in range(2):
        assert guarded.differences() == [(recorded, place.value())]


@pytest.mark.parametrize("name", WATCHED)
def test_a_field_that_the_call_itself_changed_is_read_again(name):
    place, change = WATCHED[name]()
    recorded = read(place)
    change()
    assert reads.Reads([recorded]).differences() == [(recorded, place.value())]


def test_another_value_at_the_address_of_an_equal_one_is_seen():
    cell = types.CellType(float("1.5"))
    guarded = reads.Reads([read(places.field(cell, "cell_contents"))])
    cell.cell_contents = float("1.5")
    address = id(cell.cell_contents)
    assert not guarded.differences()
    del cell.cell_contents
    others = [float("2.5") for _ in range(1000)]
    cell.cell_contents = next(other for other in others if id(other) == address)
    assert guarded.differences()


@pytest.mark.parametrize("calls", range(5))
def test_a_change_beside_an_item_that_is_stored_at_each_call_is_seen(calls):
    held = {"scale": 2.0}
    recorded = read(places.item(held, "scale"))
    guarded = reads.Reads([recorded])
    for call in range(calls):
        held.update(stored=[call], scale=float("2"))
        assert guarded.differences() == []
    held["scale"] = 3.0
    for _ in range(3):
        assert guarded.differences() == [(recorded, 3.0)]
