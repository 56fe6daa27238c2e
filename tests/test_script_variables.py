"""Watching a script leaves its variables alone, though Python 3.10 copies them for each hook."""

import launching
import pytest
from observing import learner, unchanged, watched

from paceline.observe import window

SCRIPT = """
import signal, torch
from torch import nn

def settings_by_locals(work, lr=0.1):
    config = locals()
    later = work()
    return sorted(config)

def settings_by_vars(work, lr=0.1):
    config = vars()
    later = work()
    return sorted(config)

def defined_by_exec(work):
    exec("answer = 42")
    work()
    return eval("answer")

def train():
    count, seen = 0, []

    def handle(*_):
        nonlocal count
        count += 1
        seen.append(1)

    class Net(nn.Linear):
        def forward(self, x, verbose=False):
            for _ in range(300):
                if verbose:
                    print(count)
            return super().forward(x)

    model = Net(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def work():
        for _ in range(20):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            for _ in range(1000):
                min(count, 0)

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    print(settings_by_locals(work), settings_by_vars(work), defined_by_exec(work))
    signal.setitimer(signal.ITIMER_REAL, 0)
    print("lost", len(seen) - count, "of some", len(seen) > 0)

train()
"""
EXPECTED = "['lr', 'work'] ['lr', 'work'] 42\nlost 0 of some True\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


def test_replay_keeps_saved_locals_and_a_signal_handlers_writes(folder):
    outcome = launching.python(folder, "-m", "paceline", "run", "--replay", "always", "train.py")
    assert (outcome.status, outcome.stdout) == (0, EXPECTED), outcome.stderr
    assert "Replayed: Net" in outcome.stderr


def test_the_doctor_keeps_saved_locals_and_a_signal_handlers_writes(folder):
    assert unchanged(folder, "train.py").stdout == EXPECTED


def test_a_loop_too_long_to_follow_keeps_its_variables(monkeypatch):
    monkeypatch.setattr(window, "_MOST_MARKS", 1000)
    model, optimizer = learner()
    totals = []

    def train():
        total = 0
        for _ in range(60):
            model(model[0].weight.detach()).sum().backward()
            optimizer.step()
            for number in range(1000):
                total += number
        totals.append(total)

    watched(train)
    assert totals == [60 * sum(range(1000))]
