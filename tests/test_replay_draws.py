"""Graphs that draw random numbers on different streams of the script get plain Python's numbers."""

import collections
import contextlib
import functools
import types

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from replaying import STEPS, compare
from torch import nn

from paceline.replay import compat
from paceline.replay.backends import capture, draws
from paceline.replay.tape import Op, Tape

aten = torch.ops.aten


class Event:
    after = frozenset()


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
        self._streams = collections.defaultdict(Stream)
        self._current = 0
        patch.setattr(torch.cuda, "Event", Event)
        patch.setattr(torch.cuda, "current_stream", self._stream)
        patch.setattr(draws, "_last_turn", functools.cache(draws._last_turn.__wrapped__))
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

        func = aten.rand.default if is_random else aten.ones.default
        tape = Tape((), (Op(func, ([2],), is_random=is_random),), (), ())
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
