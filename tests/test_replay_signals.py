"""A signal during a recording never enters the tape, and one alone costs no replay."""

import contextlib
import signal

import pytest
import torch
from replaying import Net, batch, compare, entry, train
from torch.utils.data._utils import signal_handling

from paceline.replay import recording
from paceline.replay.refusal import INTERRUPTED
from paceline.replay.trace import natives, variables

STEPS = 30
CHILD = int(signal.SIGCHLD)


@pytest.fixture
def signalled(monkeypatch):
    """Has `raise_signal` reach a handler only in the chosen recordings of a region that calls it.

    The handler is the script's `own`, behind the one that a DataLoader sets if `has_loader`.
    """
    before = signal.signal(CHILD, signal.SIG_DFL)  # an earlier test's loader may have set one
    effect, record = natives.effect, recording.record
    is_harmless = lambda native: native.name == "raise_signal"  # noqa: E731
    monkeypatch.setattr(
        natives, "effect", lambda n: natives.Effect.PURE if is_harmless(n) else effect(n)
    )

    def arrange(name, chosen, own=signal.SIG_DFL, has_loader=False):
        recorded = []

        def watched(call, root, *rest):
            if getattr(root, "__name__", type(root).__name__) != name:
                return record(call, root, *rest)
            recorded.append(chosen(len(recorded)))
            signal.signal(CHILD, own if recorded[-1] else signal.SIG_DFL)
            if recorded[-1] and has_loader:
                monkeypatch.setattr(signal_handling, "_SIGCHLD_handler_set", False)
                signal_handling._set_SIGCHLD_handler()
            try:
                return record(call, root, *rest)
            finally:
                signal.signal(CHILD, signal.SIG_DFL)

        monkeypatch.setattr(recording, "record", watched)
        return recorded

    yield arrange
    signal.signal(CHILD, before)


def interrupted(model, hidden):
    signal.raise_signal(CHILD)
    return 2 * hidden


def training(device):
    return train(Net(interrupted), device, steps=STEPS)


def counter():
    """A handler whose work a tape would repeat at every replay."""
    count = torch.zeros(())
    return count, lambda number, frame: count.add_(1)


def test_a_loader_that_only_looks_at_its_workers_spoils_no_recording(signalled, monkeypatch):
    looks = []
    monkeypatch.setattr(signal_handling, "_error_if_any_worker_fails", lambda: looks.append(1))
    recorded = signalled("Net", lambda number: True, has_loader=True)
    compare(training, "cpu", "Net", share=0.8)
    assert len(looks) == len(recorded) > 1 and entry("Net").reason is None


def test_a_failed_worker_that_the_region_swallows_is_not_recorded(signalled, monkeypatch):
    def swallowing(model, hidden):
        with contextlib.suppress(ZeroDivisionError):
            signal.raise_signal(CHILD)
            hidden = 2 * hidden
        return hidden

    def evaluating(device):
        model = Net(swallowing).eval()
        return [model(batch(device)) for _ in range(STEPS)][2:]  # the second call got the error

    monkeypatch.setattr(signal_handling, "_error_if_any_worker_fails", lambda: 1 / 0)
    signalled("Net", lambda number: number == 0, has_loader=True)
    compare(evaluating, "cpu", "Net", share=0.8)


@pytest.mark.parametrize("has_loader", [False, True])
@pytest.mark.parametrize("chosen", [{0}, {0, 1}, {1}, {0, 2, 3}], ids=str)
def test_a_recording_or_audit_that_a_handler_broke_into_is_made_again(
    signalled, chosen, has_loader
):
    count, handler = counter()
    recorded = signalled("Net", chosen.__contains__, handler, has_loader)
    compare(training, "cpu", "Net")
    assert count == len(chosen) and len(recorded) == len(chosen) + 2
    assert entry("Net").replayed == STEPS - 1 - len(recorded) and entry("Net").reason is None


@pytest.mark.parametrize("has_loader", [False, True])
def test_a_region_that_is_always_interrupted_runs_as_written(signalled, has_loader):
    count, handler = counter()
    recorded = signalled("Net", lambda number: True, handler, has_loader)
    compare(training, "cpu")
    assert count == len(recorded) < STEPS / 4
    assert (entry("Net").replayed, entry("Net").reason) == (0, INTERRUPTED)


def shrink(model):
    signal.raise_signal(CHILD)
    for weight in model.parameters():
        weight.data.mul_(0.99)


def shrinking(device):
    model = Net()
    return train(model, device, lambda step: shrink(model), steps=STEPS)


@pytest.mark.skipif(variables.ARE_COPIED, reason="Python 3.10 has no surveys")
@pytest.mark.parametrize("number", [0, 1])
def test_a_found_function_outlives_a_signal(signalled, number):
    count, handler = counter()
    signalled("shrink", number.__eq__, handler)
    compare(shrinking, "cpu", "shrink", share=0.8)
    assert count == 1 and entry("shrink").replayed > STEPS / 2


@pytest.mark.skipif(variables.ARE_COPIED, reason="Python 3.10 has no surveys")
def test_a_loaders_check_does_not_keep_a_function_from_being_found(signalled, monkeypatch):
    monkeypatch.setattr(signal_handling, "_SIGCHLD_handler_set", False)
    signal_handling._set_SIGCHLD_handler()
    compare(shrinking, "cpu", "shrink", share=0.8)
    assert entry("shrink").replayed > STEPS / 2
