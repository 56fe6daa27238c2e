"""Whatever a region reads may change at any step, and whatever it does must still happen."""

import abc
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import logging
import operator
import os
import random
import sys
import threading
import time
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import torch
from replaying import Net, batch, compare, enabled, entry, train
from torch import nn

from paceline.replay import kinds, reads, stamps

SCALE = 2
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: object = 2


class Kind(enum.Enum):
    SMALL = 2
    LARGE = 3


class Config:
    def __init__(self):
        self.table, self.scale = {"scale": 2}, 2


class Dynamic:
    def __init__(self):
        self.table = {"scale": 2}

    def __getattr__(self, name):
        return self.table[name]

    @property
    def doubled(self):
        return 2 * self.table["scale"]


class Dotted(dict):
    __getattr__, __setattr__, __delattr__ = dict.get, dict.__setitem__, dict.__delitem__


class Shortcut(types.SimpleNamespace):
    alias = property(operator.attrgetter("scale"))


class Borrowing(list):
    __neg__ = list.__len__


class Tagged(collections.namedtuple("Tagged", "base")):
    """Equal ones can differ."""

    scale = 2


def retag(held):
    held[0] = Tagged(1)
    held[0].scale = 3


def a_fresh_class(read, change, *bases):
    return case(lambda: type("Fresh", bases, {})(), read, change)


def gain(name, method):
    return lambda held: setattr(type(held), name, method)


def spliced(held):
    local = [0, 0]
    local[1:] = held
    return local[1]


def a_registered_class():
    abstract = abc.ABCMeta("Abstract", (), {})
    return abstract, lambda held: 2 + isinstance(1, held), lambda held: held.register(int)


def a_registered_subclass():
    abstract = abc.ABCMeta("Abstract", (), {})
    return abstract, lambda held: 2 + issubclass(bool, held), lambda held: held.register(int)


def a_registered_disguise():
    abstract, item = abc.ABCMeta("Abstract", (), {}), type("Posing", (), {"__class__": int})()
    return abstract, lambda held: 2 + isinstance(item, held), lambda held: held.register(int)


def case(holder, read, change):
    """A model that multiplies by `read(model.held)`, and what changes that value."""
    return lambda: (holder(), read, change)


def set_item(*path, value=3):
    def change(held):
        functools.reduce(operator.getitem, path[:-1], held)[path[-1]] = value

    return change


def set_scale(held):
    held.scale = 3


def scaled(held):
    held.scale = 2
    return held


class Disguised:
    __dict__ = property(lambda self: vars(os))


def a_closure():
    scale = 2

    def change(held):
        nonlocal scale
        scale = 3

    return None, lambda held: scale, change


def a_global():
    globals()["SCALE"] = 2
    return None, lambda held: SCALE, lambda held: globals().update(SCALE=3)


def a_shadowed_builtin():
    scope = {}
    exec("def read(held): return abs(-2)", scope)
    return None, scope["read"], lambda held: scope.update(abs=lambda number: 3)


def a_class(change):
    def make():
        base = type("Base", (), {"scale": 2, "__len__": lambda self: 2})
        return type("Derived", (base,), {})(), lambda held: held.scale * len(held), change

    return make


def a_function(change):
    def make():
        def function(first=1, *, second=2):
            return first * second * function.third

        function.third = 1
        return function, lambda held: held(), change

    return make


def an_environment_variable():
    os.environ.pop("PACELINE_TEST_SCALE", None)
    read = lambda held: int(os.getenv("PACELINE_TEST_SCALE", "2"))  # noqa: E731
    return None, read, lambda held: os.environ.update(PACELINE_TEST_SCALE="3")


def a_cache(unpacked=tuple, keys="k"):
    source = [2]
    cached = functools.cache(lambda *given: source[0] if len(given) == len(keys) else 2)

    def change(held):
        source.insert(0, 3)
        cached.cache_clear()

    return None, lambda held: cached(*unpacked(keys)), change


def a_weak_reference():
    owner = [Dynamic()]
    return weakref.ref(owner[0]), lambda held: 2 if held() else 3, lambda held: owner.clear()


def a_thread_local():
    return threading.local(), lambda held: getattr(held, "scale", 2), set_scale


def a_tensor_attribute():
    return torch.ones(1), lambda held: getattr(held, "scale", 2), set_scale


def doubled_inside(variable):
    token = variable.set(2 * variable.get())
    try:
        return variable.get()
    finally:
        variable.reset(token)


def space():
    return types.SimpleNamespace(scale=2)


GUARDED = {
    "type variable": case(lambda: scaled(typing.TypeVar("T")), lambda t: t.scale, set_scale),
    "through an alias": case(
        lambda: types.GenericAlias(scaled(type("Held", (), {})), int),
        lambda alias: alias.scale,
        lambda alias: set_scale(alias.__origin__),
    ),
    "new on a type variable": case(
        lambda: typing.ParamSpec("P"), lambda p: getattr(p, "scale", 2), set_scale
    ),
    "attribute": case(space, lambda c: c.scale, set_scale),
    "int to float": case(space, lambda c: c.scale, lambda c: setattr(c, "scale", 2.5)),
    "to a tensor": case(space, lambda c: c.scale, lambda c: setattr(c, "scale", torch.tensor(3))),
    "deleted": case(space, lambda c: getattr(c, "scale", 3), lambda c: delattr(c, "scale")),
    "by name": case(space, lambda c: getattr(c, "SCALE".lower()), set_scale),
    "vars": case(space, lambda c: sum(vars(c).values()), set_scale),
    "replaced vars": case(
        Dynamic, lambda c: c.scale, lambda c: setattr(c, "__dict__", {"scale": 3})
    ),
    "copied": case(Config, lambda c: copy.copy(c).scale, set_scale),
    "copied deeply": case(
        Config, lambda c: copy.deepcopy(c).table["scale"], lambda c: c.table.update(scale=3)
    ),
    "copied in a new way": case(
        Config,
        lambda c: copy.copy(c).table["scale"],
        lambda c: setattr(c, "__getstate__", lambda: {"table": {"scale": 3}}),
    ),
    "slot": case(Slotted, lambda c: c.scale, set_scale),
    "__getattr__": case(Dynamic, lambda c: c.scale, lambda c: c.table.update(scale=3)),
    "shadows __getattr__": case(Dynamic, lambda c: c.scale, set_scale),
    "property": case(Dynamic, lambda c: c.doubled, lambda c: c.table.update(scale=3)),
    "enum": case(lambda: [Kind.SMALL], lambda c: c[0].value, set_item(0, value=Kind.LARGE)),
    "nested": case(
        lambda: {"a": ({"b": [2]},)}, lambda c: c["a"][0]["b"][-1], set_item("a", 0, "b", 0)
    ),
    "new key": case(dict, lambda c: c.get("k", 2), set_item("k")),
    "membership": case(set, lambda c: 2 + ("k" in c), lambda c: c.add("k")),
    "in a list": case(lambda: [1], lambda c: 2 + (3 in c), set_item(0)),
    "length": case(list, lambda c: 2 + len(c), lambda c: c.append(0)),
    "truth": case(list, lambda c: 3 if c else 2, lambda c: c.append(0)),
    "sum": case(lambda: [1, 1], sum, set_item(1)),
    "map": case(lambda: [[0], [0]], lambda c: sum(map(len, c)), lambda c: c[1].append(0)),
    "generator": case(lambda: [[], [0]], lambda c: 2 + all(p for p in c), lambda c: c[0].append(0)),
    "unpacked": case(lambda: [1, 2], lambda c: max(*c), set_item(0)),
    "keywords": case(lambda: {"a": 2}, lambda c: (lambda a: a)(**c), set_item("a")),
    "equality": case(lambda: [[2]], lambda c: 2 + (c == [[3]]), set_item(0, 0)),
    "text": case(lambda: [2], lambda c: len(f"{c}"), set_item(0, value=30)),
    "slice": case(lambda: [1, 2], lambda c: c[1:][0], set_item(1)),
    "copy": case(lambda: {"a": 2}, lambda c: {**c}["a"] * dict(c)["a"], set_item("a")),
    "order": case(
        lambda: collections.OrderedDict(a=2, b=3),
        lambda c: next(iter(c.values())),
        lambda c: c.move_to_end("a"),
    ),
    "array": case(lambda: np.array([2.0]), lambda c: float(c[0]), set_item(0)),
    "array sum": case(lambda: np.array([2.0]), lambda c: float(np.sum(c * 2)), set_item(0)),
    "partial": case(
        lambda: functools.partial(int, "10", base=2),
        lambda c: c(),
        lambda c: c.keywords.update(base=3),
    ),
    "bound method": case(lambda: {"k": 2}.get, lambda c: c("k"), lambda c: c.__self__.update(k=3)),
    "context variable": case(
        lambda: contextvars.ContextVar("v"), lambda c: c.get(2), lambda c: c.set(3)
    ),
    "tensor contents": case(lambda: torch.ones(1), lambda c: 2 * c.item(), set_item(0)),
    "variable set inside": case(
        lambda: contextvars.ContextVar("v", default=2), doubled_inside, lambda c: c.set(3)
    ),
    "dotted dictionary": case(lambda: Dotted(scale=2), lambda c: c.scale, set_scale),
    "native property": case(lambda: Shortcut(scale=2), lambda c: c.alias, set_scale),
    "registered class": a_registered_class,
    "registered subclass": a_registered_subclass,
    "registered disguise": a_registered_disguise,
    "tuple": case(lambda: [(1, 2.0)], lambda c: c[0][1], set_item(0, value=(1, 3.0))),
    "closure": a_closure,
    "global": a_global,
    "builtin": a_shadowed_builtin,
    "class attribute": a_class(lambda c: setattr(type(c).__base__, "scale", 3)),
    "overridden": a_class(lambda c: setattr(type(c), "scale", 3)),
    "special method": a_class(lambda c: setattr(type(c), "__len__", lambda self: 3)),
    "reassigned class": a_class(
        lambda c: setattr(c, "__class__", type("New", (type(c),), {"scale": 3}))
    ),
    "defaults": a_function(lambda f: setattr(f, "__defaults__", (3,))),
    "keyword defaults": a_function(lambda f: f.__kwdefaults__.update(second=3)),
    "function attribute": a_function(lambda f: setattr(f, "third", 3)),
    "code": a_function(lambda f: setattr(f, "__code__", (lambda: f and 3).__code__)),
    "environment": an_environment_variable,
    "named tuple": case(lambda: [Pair(2, 0)], lambda c: c[0].first, set_item(0, value=Pair(3, 0))),
    "named tuple's attribute": case(lambda: [Tagged(1)], lambda c: c[0].base * c[0].scale, retag),
    "spliced list": case(lambda: [2], spliced, set_item(0)),
    "mapped proxy": case(
        lambda: (table := {"k": 2}, types.MappingProxyType(table)),
        lambda c: sum(map(c[1].get, "k")),
        set_item(0, "k"),
    ),
    "float's attribute": a_fresh_class(lambda c: getattr(c, "scale", 2), set_scale, float),
    "numpy float's attribute": a_fresh_class(
        lambda c: getattr(c, "scale", 2), set_scale, np.float64
    ),
    "becomes callable": a_fresh_class(lambda c: 2 + callable(c), gain("__call__", lambda _: 0)),
    "gains a length": a_fresh_class(lambda c: 2 + bool(c), gain("__len__", lambda _: 0)),
    "gains a base": a_fresh_class(
        lambda c: 2 + isinstance(c, Dotted), gain("__bases__", (Dotted,)), type("A", (dict,), {})
    ),
    "equal range": case(
        lambda: [range(2, 2)], lambda c: c[0].start, set_item(0, value=range(3, 3))
    ),
    "name of a class": case(lambda: [torch.Tensor], lambda c: len(str(c[0])), set_item(0)),
    "cache": a_cache,
    "cache given nothing": lambda: a_cache(keys=""),
    "mapped partial": case(
        lambda: [2], lambda c: sum(map(functools.partial(operator.getitem, c), [0])), set_item(0)
    ),
    "mapped keywords": case(
        lambda: functools.partial(sum, start=2),
        lambda c: next(map(c, [()])),
        lambda c: c.keywords.update(start=3),
    ),
    "mapped keywords of a function": case(
        lambda: functools.partial(lambda _, scale: scale, scale=2),
        lambda c: next(map(c, [0])),
        lambda c: c.keywords.update(scale=3),
    ),
    "iterated partial": case(
        lambda: [2], lambda c: next(iter(functools.partial(sum, c), None)), set_item(0)
    ),
    "mapped method": case(
        lambda: [2], lambda c: sum(map(types.MethodType(operator.getitem, c), [0])), set_item(0)
    ),
    "cache given a set": lambda: a_cache(set),
    "thread local": a_thread_local,
    "tensor attribute": a_tensor_attribute,
}
UNGUARDABLE = {
    "false __dict__": case(lambda: scaled(Disguised()), lambda held: held.scale, set_scale),
    "lock": case(threading.Lock, lambda c: 2 + c.locked(), lambda c: c.acquire()),
    "borrowed method": case(Borrowing, lambda c: 2 + -c, lambda c: c.append(0)),
    "weak reference": a_weak_reference,
    "cache given an iterator": lambda: a_cache(iter),
    "deque": case(lambda: collections.deque([2]), lambda c: c[0], set_item(0)),
    "bytearray": case(lambda: bytearray([2]), lambda c: c[0], set_item(0)),
    "view": case(
        lambda: (table := {"k": 2}, table.values()), lambda c: sum(c[1]), set_item(0, "k")
    ),
    "iterator": case(lambda: iter(range(99)), next, next),
    "live generator": case(lambda: (n for n in range(99)), lambda c: c.send(None), next),
    "attrgetter": case(space, lambda c: operator.attrgetter("scale")(c), set_scale),
    "format": case(space, lambda c: int("{0.scale}".format(c)), set_scale),  # noqa: UP030, UP032
    "tolist": case(lambda: torch.ones(1), lambda c: c.tolist()[0], set_item(0)),
    "numpy": case(lambda: torch.ones(1), lambda c: float(c.numpy()[0]), set_item(0)),
    "hidden read": case(lambda: torch.ones(1), lambda c: torch.tensor([c[0]]), set_item(0)),
    "mapped read": case(
        lambda: torch.ones(1), lambda c: next(map(torch.tensor, [[c[0]]])), set_item(0)
    ),
    "structured row": case(lambda: np.ones(1, [("k", "f8")])[0], lambda c: c["k"], set_item("k")),
    "shared array": case(lambda: np.ones(1), torch.from_numpy, set_item(0)),
}


@pytest.fixture(params=["items", "stamps"])
def checking(request, monkeypatch):
    if request.param == "stamps" and not stamps.available():
        pytest.skip("this Python has no dictionary versions")
    monkeypatch.setattr(reads, "_FEW", 0 if request.param == "stamps" else sys.maxsize)


def changing(make):
    def scenario(device):
        held, read, change = make()
        model = Net(lambda self, hidden: hidden * read(self.held))
        model.held = held
        return train(model, device, lambda step: step == 6 and change(held), steps=13)

    return lambda device: contextvars.copy_context().run(scenario, device)


@pytest.mark.parametrize("name", GUARDED)
def test_a_read_that_changes_is_replayed_before_and_after(checking, name):
    compare(changing(GUARDED[name]), "cpu", "Net")


@pytest.mark.parametrize("name", UNGUARDABLE)
def test_a_read_that_cannot_be_guarded_runs_as_written(name):
    compare(changing(UNGUARDABLE[name]), "cpu")
    assert entry("Net").reason


def test_a_count_of_gpus_that_does_not_start_cuda_is_guarded(monkeypatch):
    def scenario(device):
        def hide(step):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if step < 6 else "")

        model = Net(lambda self, hidden: hidden * (2 + torch.cuda._device_count_nvml()))
        return train(model, device, hide, steps=13)

    compare(scenario, "cpu", "Net")


def test_a_class_registered_elsewhere_costs_no_replay():
    def replays(before):
        with enabled():
            train(Net(lambda self, h: h * (2 + isinstance(h, collections.abc.Set))), "cpu", before)
            return entry("Net").replayed

    def as_an_import_might(step):
        abc.ABCMeta("Abstract", (), {}).register(int)

    assert replays(as_an_import_might) == replays(lambda step: None) > 0


HINTS = {
    "union": lambda item: typing.Union.__getitem__((collections.abc.Sequence[item], int)),
    "literal": lambda item: typing.Literal[item.__name__],
    "annotated": lambda item: typing.Annotated[int, item],
    "callable": lambda item: typing.Callable[[item], int | None],
}


def forget_hints():
    """As any import may, since `typing` remembers only so many."""
    for size in range(200):
        for make in HINTS.values():
            make(type(f"Class{size}", (), {}))


@pytest.mark.parametrize("make", HINTS.values(), ids=HINTS)
def test_a_type_hint_that_is_made_anew_costs_no_replay(make):
    def replays(before):
        make(torch.Tensor)
        with enabled():
            model = Net(lambda self, hidden: typing.cast(make(torch.Tensor), hidden))
            train(model, "cpu", before)
            return entry("Net").replayed

    assert replays(lambda step: step == 4 and forget_hints()) == replays(None) > 0


@pytest.mark.parametrize("make", HINTS.values(), ids=HINTS)
def test_type_hints_are_the_same_only_in_all_their_parts(make):
    first = make(str)
    forget_hints()
    assert make(str) is not first
    assert kinds.same(first, make(str))
    assert not kinds.same(first, make(bytes))


def test_type_hints_that_are_only_equal_are_not_the_same():
    assert not kinds.same(int | str, str | int)
    if sys.version_info >= (3, 11):
        assert not kinds.same(tuple[int], next(iter(tuple[int])))  # which is `*tuple[int]`
    assert not kinds.same(list[int], set[int])


def freeze_statistics(model):
    model[0].norm.track_running_stats = False


EDITS = {
    "deep attribute": lambda m: setattr(m[0].norm, "eps", 0.5),
    "momentum": lambda m: setattr(m[0].norm, "momentum", None),
    "statistics": freeze_statistics,
    "one layer's mode": lambda m: m[0].norm.eval(),
    "swapped layer": lambda m: setattr(m[0], "norm", nn.Sigmoid()),
    "appended layer": lambda m: m.append(nn.Tanh()),
    "replaced forward": lambda m: setattr(m[0].last, "forward", lambda x: x[:, :3]),
    "native forward": lambda m: setattr(m[1], "forward", torch.sin),
    "new parameter": lambda m: setattr(m[0].last, "bias", nn.Parameter(torch.ones(3))),
    "removed parameter": lambda m: setattr(m[0].last, "bias", None),
    "new buffer": lambda m: setattr(m[0].norm, "running_mean", torch.ones(6)),
    "rebound data": lambda m: setattr(m[0].last.weight, "data", torch.ones(3, 6)),
    "transposed data": lambda m: setattr(m[0].last.weight, "data", torch.randn(6, 3).t()),
    "frozen weight": lambda m: m[0].last.weight.requires_grad_(False),
    "forward hook": lambda m: m[0].first.register_forward_hook(lambda _, args, out: out.sin()),
    "pre-hook": lambda m: m[0].last.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "root hook": lambda m: m.register_forward_hook(lambda _, args, out: out * 2),
    "backward hook": lambda m: m[0].last.register_full_backward_hook(lambda _, g, o: (g[0] * 2,)),
    "weight hook": lambda m: m[0].first.weight.register_hook(lambda grad: grad * 2),
    "parametrized": lambda m: nn.utils.parametrizations.spectral_norm(m[0].first),
    "global hook": lambda m: nn.modules.module.register_module_forward_hook(lambda _, a, o: o * 2),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_model_edited_during_training(checking, name):
    def scenario(device):
        model, made = nn.Sequential(Net(), nn.Identity()), []
        result = train(model, device, lambda step: step == 6 and made.append(EDITS[name](model)))
        if isinstance(made[0], torch.utils.hooks.RemovableHandle):
            made[0].remove()
        return result, train(model, device, steps=4)

    compare(scenario, "cpu", "Sequential", 1e-12, share=0.2)


@pytest.mark.parametrize(
    "target", [(torch, "tanh"), (torch.Tensor, "__neg__"), (torch.Tensor, "__mul__")]
)
def test_a_patched_torch_function(monkeypatch, target):
    def scenario(device):
        with monkeypatch.context() as patch:

            def before(step):
                if step == 6:
                    patch.setattr(*target, lambda x, *others: x.sin())

            return train(Net(lambda self, h: -h * 2), device, before)

    compare(scenario, "cpu", "Net")


def count(self, hidden):
    self.log.calls += 1
    return hidden * (1 + self.log.calls // 7)


def count_globally(self, hidden):
    global SCALE
    SCALE += 1
    return hidden


def store(self, hidden):
    self.log.last = {"mean": hidden.mean(), "parts": [hidden.detach()]}
    self.log.flag = True
    return hidden


def forget(self, hidden):
    self.log.table.pop("k", None)
    self.log.table["k"] = self.log.table.get("other", 1)
    return hidden


def does(effect):
    return lambda self, hidden: (effect(self.log, hidden), hidden)[1]


EFFECTS = {
    "counter": count,
    "global counter": count_globally,
    "stored": store,
    "dictionary": forget,
    "appended": does(lambda log, h: log.items.append(h.detach())),
    "appended natively": does(lambda log, h: list(map(log.items.append, [1]))),
    "extended": does(lambda log, h: operator.iadd(log.items, [1])),
    "initialised": does(lambda log, h: log.__init__(flag=True)),
    "counter object": does(lambda log, h: log.counts.update("a")),
    "default dictionary": does(lambda log, h: log.lists["k"].append(1)),
    "array": does(lambda log, h: np.add(log.array, 1, out=log.array)),
    "stored value": does(lambda log, h: setattr(log, "last", h.mean().item())),
    "tensor": does(lambda log, h: log.total.add_(h.detach().sum())),
    "dotted dictionary": does(lambda log, h: setattr(log.dotted, "last", h.detach())),
    "print": does(lambda log, h: print("step")),
    "write": does(lambda log, h: sys.stdout.write("step")),
    "logging": does(lambda log, h: logging.getLogger("model").warning("step")),
    "warning": does(lambda log, h: warnings.warn("step", stacklevel=1)),
    "random": lambda self, h: h * random.random(),
    "numpy random": lambda self, h: h * np.random.rand(),
    "seeding": lambda self, h: h * torch.rand(1, generator=torch.Generator().manual_seed(1)),
    "clock": does(lambda log, h: setattr(log, "last", time.time() > 0)),
    "branch": lambda self, h: h * 2 if h[0, 0] > 0 else h,
    "random branch": lambda self, h: h * 2 if torch.rand(()) > 0.5 else h,
    "mask": lambda self, h: h * h[h > 0].mean(),
    "caught error": lambda self, h: h * pick(h),
}


def pick(hidden):
    try:
        return torch.ones(1).index_select(0, (hidden[0, :1] > 0.9).long())
    except IndexError:
        return 2


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_still_happens(name, capsys, caplog):
    def scenario(device):
        globals()["SCALE"] = 0
        caplog.clear()
        model, seen = Net(EFFECTS[name]).eval(), []
        model.log = log = types.SimpleNamespace(
            dotted=Dotted(),
            calls=0,
            last=None,
            flag=False,
            table={},
            items=[],
            array=np.zeros(1),
            total=torch.zeros(()),
            counts=collections.Counter(),
            lists=collections.defaultdict(list),
        )

        def before(step):
            seen.append((log.last, log.flag, dict(log.table), len(log.items), log.total.clone()))
            seen.append(log.dotted.last)
            log.last, log.flag = None, False
            if step % 5 == 0:
                log.items.clear()
                log.table.clear()

        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            result = train(model, device, before, steps=30)
        counts = log.calls, SCALE, log.counts["a"], len(log.lists["k"]), float(log.array[0])
        return result, seen, counts, capsys.readouterr().out, len(caplog.records), len(warned)

    compare(
        scenario, "cpu", "Net" if name in ("stored", "tensor", "dotted dictionary") else (), 1e-12
    )


def test_a_changed_argument_runs_as_written():
    def scenario(device):
        model, notes = Net(lambda self, h, note: (note.update(seen=h.detach()), h)[1]), []
        train(model, device, args=lambda step: [notes.append({}) or notes[-1]])
        return notes

    compare(scenario, "cpu")
    assert "argument" in entry("Net").reason


def test_arguments_that_become_one_tensor():
    class Mix(nn.Module):
        def forward(self, a, b):
            a.mul_(2)
            return a + b + (a is b) + (b is self.known)

    def scenario(device):
        model, seen = Mix(), []
        model.known = batch(device)
        for step in range(20):
            a = batch(device)
            b = {8: a, 11: a[:], 14: model.known}.get(step, batch(device))
            seen.append(model(a, b))
        return seen

    compare(scenario, "cpu", "Mix")


CONTAINERS = {
    "list": lambda item: [item],
    "tuple": lambda item: (item,),
    "dict": lambda item: {0: item},
    "namespace": lambda item: types.SimpleNamespace(item=item),
}


@pytest.mark.parametrize("usually", [False, True])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_arguments_that_become_one_container(kind, usually):
    def scenario(device):
        def args(step):
            first = CONTAINERS[kind](item := batch(device))
            return first, first if (step in (9, 16)) != usually else CONTAINERS[kind](item)

        model = Net(lambda self, hidden, a, b: hidden * (1 + (a is b)))
        return train(model, device, args=args, steps=24)

    compare(scenario, "cpu", "Net")


@pytest.mark.parametrize("usually", [False, True])
@pytest.mark.parametrize("use", ["written", "compared"])
def test_an_argument_that_becomes_a_container_of_the_model(use, usually):
    def remember(self, hidden, memory):
        if use == "compared":
            return hidden * (1 + (memory is self.state))
        self.state["last"] = hidden.detach()
        return hidden + memory["last"]

    def scenario(device):
        def args(step):
            return [model.state if (step in (9, 10, 16)) != usually else dict(model.state)]

        model = Net(remember)
        model.state = {"last": torch.zeros(5, 6)}
        return train(model, device, args=args, steps=30)

    compare(scenario, "cpu", () if usually and use == "written" else "Net")


def test_the_id_of_an_argument_as_a_key():
    def scenario(device):
        lists, model = ([], []), Net(lambda self, h, item: h * self.scales[id(item)])
        model.scales = {id(lists[0]): 2, id(lists[1]): 3}
        return train(model, device, args=lambda step: [lists[step > 9]])

    compare(scenario, "cpu")


FALLIBLE = {
    "index": lambda hidden, pick: hidden[:, pick],
    "draw": lambda hidden, pick: torch.multinomial(6.0 - pick, 1),
    "range": lambda hidden, pick: nn.functional.binary_cross_entropy(pick / 5, pick / 9),
}


@pytest.mark.parametrize("name", FALLIBLE)
def test_an_error_that_forward_handles_after_state_has_changed(name):
    def guarded(self, hidden, pick):
        hidden = torch.dropout(hidden, 0.5, True)
        try:
            return hidden * FALLIBLE[name](hidden, pick).sum()
        except (IndexError, RuntimeError):
            return hidden

    def args(step):
        return [torch.tensor([8 if step == 11 else 1], dtype=int if name == "index" else float)]

    compare(lambda device: train(Net(guarded), device, args=args), "cpu", "Net")


def test_an_equal_float_elsewhere_is_not_mistaken_for_a_changing_one():
    def scenario(device):
        model = Net(lambda self, h, a: torch.add(h * 0.5, a, alpha=0.25) * self.other)
        values = [0.75, 0.5, 0.3, 0.25, 0.4, 0.1, 0.5, 0.2] * 3
        model.other = values[4]
        return train(model, device, args=lambda step: [values[step]], steps=len(values))

    compare(scenario, "cpu", "Net", share=0.3)


def test_an_audit_catches_what_the_guards_miss(monkeypatch, capsys):
    monkeypatch.setattr(reads.Reads, "differences", lambda self: [])
    with enabled():
        model = Net(lambda self, hidden: hidden * self.scale)
        model.scale = 2
        train(model, "cpu", lambda step: step == 5 and setattr(model, "scale", 3), steps=30)
        assert "WARNING: Net changed in a way that no guard saw" in capsys.readouterr().err
        assert entry("Net").replayed < 10
        model.scale = 0
        assert torch.equal(model(batch("cpu")), model.last.bias.expand(5, 3))


def test_an_audit_reports_other_operations_even_if_they_pin_a_float(monkeypatch, capsys):
    def extra(self, hidden, scale):
        return hidden.sin() if self.bends and scale > 0 else hidden * scale

    monkeypatch.setattr(reads.Reads, "differences", lambda self: [])
    with enabled():
        model = Net(extra)
        model.bends = False
        train(model, "cpu", lambda i: setattr(model, "bends", i > 7), args=lambda i: [1.5 + i])
        assert "WARNING: Net changed in a way that no guard saw" in capsys.readouterr().err
