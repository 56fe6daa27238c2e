"""Graphs that draw get plain Python's numbers, whatever the script's streams and generators do."""

import collections
import contextlib
import functools
import types

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from replaying import STEPS, Net, batch, compare, enabled
from torch import nn

from paceline.replay import compat
from paceline.replay.backends import capture, draws, loop, pools
from paceline.replay.backends.runner import Runner
from paceline.replay.tape import Op, Tape

aten = torch.ops.aten


def tape_of(is_random):
    func = aten.rand.default if is_random else aten.ones.default
    return Tape((), (Op(func, ([2],), is_random=is_random),), (), ())


class Event:
    after = frozenset()

    def __init__(self, ended):
        self._ended = ended

    def synchronize(self):
        self._ended |= self.after


class Stream:
    """Knows which launches are sure to have ended before its next one starts."""

    def __init__(self):
        self.after = set()

    def wait_event(self, event):
        self.after |= event.after

    def record_event(self, event):
        event.after = frozenset(self.after)


class Cards:
    """Stands in for CUDA: `launch` captures a tape and runs it, and notes what it waited for."""

    def __init__(self, patch):
        self.waited = []
        self.ended = set()  # the launches that the host has waited for
        self._streams = collections.defaultdict(Stream)
        self._current = 0
        patch.setattr(torch.cuda, "current_stream", self._stream)
        patch.setattr(draws, "_last_turns", collections.defaultdict(lambda: Event(self.ended)))
        patch.setattr(capture, "_recording_graphs", lambda *args: contextlib.nullcontext())
        patch.setattr(capture._Builder, "build", lambda *args: None)
        patch.setattr(compat, "pool_is_unallocated", lambda *args: True)

    def _stream(self, device):
        return self._streams[device, self._current]

    def launch(self, device, stream, is_random, fails=False):
        def replay():
            self.waited.append(set(self._stream(device).after))
            self._stream(device).after.add(len(self.waited) - 1)
            if fails:
                raise OverflowError

        tape = tape_of(is_random)
        pool = types.SimpleNamespace(device=device, handle=None)
        program = capture.capture(tape, capture.Outputs(0, False, ()), [], [], pool, set(), None)
        program.steps.append(types.SimpleNamespace(replay=replay))
        self._current = stream
        with pytest.raises(OverflowError) if fails else contextlib.nullcontext():
            program.run([])


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.booleans(), st.booleans())))
@example([(0, 1, True, False), (0, 0, True, False), (0, 1, True, False)])
@example([(0, 1, True, True), (0, 0, True, False)])
def test_a_graph_that_draws_starts_after_all_that_drew_on_its_gpu(launches):
    with pytest.MonkeyPatch.context() as patch:
        cards, drew = Cards(patch), collections.defaultdict(set)
        for number, (device, stream, is_random, fails) in enumerate(launches):
            cards.launch(device, stream, is_random, fails)
            if is_random:
                assert drew[device] <= cards.waited[number]
                drew[device].add(number)


@pytest.mark.parametrize(
    "launches",
    [
        [(0, 0, True), (0, 1, False)],
        [(0, 0, False), (0, 1, True)],
        [(0, 0, True), (1, 0, True)],
    ],
    ids=["second-draws-nothing", "first-draws-nothing", "two-gpus"],
)
def test_other_graphs_still_overlap(monkeypatch, launches):
    cards = Cards(monkeypatch)
    for launch in launches:
        cards.launch(*launch)
    assert cards.waited == [set(), set()]


@pytest.mark.parametrize(("is_ours", "ended"), [(False, {0, 1, 2}), (True, set())])
def test_the_scripts_capture_begins_once_nothing_draws(monkeypatch, is_ours, ended):
    cards, seen = Cards(monkeypatch), []
    monkeypatch.setattr(pools, "script_has_graphs", False)
    monkeypatch.setattr(pools, "look_for_script_graphs", lambda: None)
    monkeypatch.setattr(pools, "capturing", is_ours)
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "capture_begin", lambda graph: seen.append(set(cards.ended))
    )
    for device, stream in [(0, 0), (0, 1), (1, 0)]:
        cards.launch(device, stream, True)
    with enabled():
        torch.cuda.CUDAGraph.capture_begin(None)
    assert seen == [ended]


class Generator:
    """As CUDA's: a handle on a state that others may share, with a mark of its own for RNNs."""

    def __init__(self, state):
        self.state, self.reseeds_rnns = state, False

    def graphsafe_get_state(self):
        return Generator(self.state)

    def get_offset(self):
        return self.state["offset"]

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.state["offset"], self.reseeds_rnns = offset, True


@pytest.mark.parametrize("is_random", [True, False])
@pytest.mark.parametrize("offset", [8, 12, 0], ids=["a-clone", "ahead", "behind"])
def test_a_graph_draws_only_from_the_state_that_it_was_captured_with(
    monkeypatch, offset, is_random
):
    first, other = {"offset": 8}, {"offset": offset}
    generator = Generator(first)
    program = types.SimpleNamespace(run=lambda inputs: [], resident=[], origin=None)
    stream = types.SimpleNamespace(device=0, find=lambda *args: (None, program))
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(draws, "_first_state", functools.cache(draws._first_state.__wrapped__))
    monkeypatch.setattr(pools, "Lease", lambda pool: None)
    monkeypatch.setattr(loop, "run", lambda tape, inputs: [])
    runner, in_graph = Runner(tape_of(is_random)), []
    for state in (first, other, first, other, other, first):
        generator.state = state
        in_graph.append(runner._graph([], [], stream, None).in_graph)
    away = not is_random
    assert in_graph == [True, away, True, away, away, True]
    assert (first, other) == ({"offset": 8}, {"offset": offset})
    assert not generator.reseeds_rnns


class Teacher(nn.Module):
    """Draws only after milliseconds of work, by when the host has launched the student."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2048, 2048)

    def forward(self, x):
        for _ in range(24):
            x = self.layer(x).tanh()
        return torch.dropout(x[:, :8], 0.5, True)


@pytest.mark.gpu
@pytest.mark.parametrize("on_side", ["teacher", "student"])
def test_two_models_with_dropout_on_two_streams(on_side):
    def scenario(device):
        teacher, seen = Teacher().to(device), []
        student = nn.Sequential(nn.Linear(2048, 8), nn.Dropout(0.5)).to(device)
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        first, second = (side, main) if on_side == "teacher" else (main, side)
        for _ in range(STEPS):
            x = torch.randn(2048, 2048, device=device)
            torch.cuda.synchronize()
            with torch.cuda.stream(first), torch.no_grad():
                target = teacher(x)
            with torch.cuda.stream(second):
                guess = student(x)
                second.wait_stream(first)
                (guess - target).square().mean().backward()
            torch.cuda.synchronize()
            seen.append((target, guess.detach()))
        return student, seen

    compare(scenario, "cuda", ["Teacher", "Sequential"])


@pytest.mark.gpu
def test_a_capture_that_the_script_begins_without_waiting(monkeypatch):
    def scenario(device):
        monkeypatch.setattr(pools, "script_has_graphs", False)
        teacher, x = Teacher().to(device), torch.randn(2048, 2048, device=device)
        graph, side, count = torch.cuda.CUDAGraph(), torch.cuda.Stream(), x.new_zeros(1)
        with torch.no_grad():
            seen = [teacher(x) for _ in range(STEPS)]
        with torch.cuda.stream(side):
            graph.capture_begin()
            count += 1
            graph.capture_end()
        torch.cuda.synchronize()
        return seen

    compare(scenario, "cuda", "Teacher")


@pytest.mark.gpu
@pytest.mark.parametrize("reseeds", [False, True], ids=["a-clone", "another-seed"])
def test_a_script_that_swaps_the_generators_state(reseeds):
    def scenario(device):
        model, seen = Net(lambda self, h: torch.dropout(h, 0.5, True)).to(device), []
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        first = generator.graphsafe_get_state()
        for step in range(STEPS):
            other = generator.clone_state()
            if reseeds:
                other.manual_seed(step)
            generator.graphsafe_set_state(other if step in (9, 10, 12) else first)
            try:
                result = model(batch(device))
            finally:
                generator.graphsafe_set_state(first)
            result.square().sum().backward()
            seen.append((result.detach(), first.get_offset(), other.get_offset()))
        return model, seen

    compare(scenario, "cuda", "Net")
