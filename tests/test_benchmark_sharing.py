"""Measurements that take turns on one card."""

import json
import os
import subprocess
import sys

import launching
import pytest
from benchmarking import BENCHMARKS


@pytest.fixture
def card(load, tmp_path):
    module = load("runner.card")
    module.prepare(tmp_path)
    return module


@pytest.fixture
def member(card, tmp_path):
    """Another process on the card."""
    with subprocess.Popen(["sleep", "600"]) as process:
        (tmp_path / "members" / "other").write_text(str(process.pid))
        yield process
        process.kill()


def is_stopped_next(process):
    return os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED | os.WCONTINUED)[1])


def test_a_clock_counts_its_own_turns_and_no_waits(card, tmp_path, monkeypatch):
    class Time:
        now = 100.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(card, "time", fake := Time())
    holder, other = card.Card(tmp_path, "holder"), card.Card(tmp_path, "other")
    holder.acquire(drain=lambda: fake.sleep(1))
    fake.sleep(5)
    holder.release()
    late = card.Card(tmp_path, "late")
    assert (holder.now(), other.now(), late.now()) == (105, 100, 106)
    other.wait_for(lambda: fake.now >= 110)
    assert (holder.now(), other.now()) == pytest.approx((109, 100), abs=0.03)


def test_the_others_stand_still_during_a_turn(card, tmp_path, member):
    holder = card.Card(tmp_path, "holder")
    holder.acquire(drain=lambda: None)
    assert is_stopped_next(member)
    holder.release()
    assert not is_stopped_next(member)


def test_a_holder_that_dies_leaves_nobody_stopped_or_waiting(card, tmp_path, member):
    dying = "Card(Path(sys.argv[1]), 'holder').acquire(lambda: os._exit(1))"
    imports = "import os, sys; from pathlib import Path; from runner.card import Card"
    subprocess.run([sys.executable, "-c", f"{imports}; {dying}", tmp_path], cwd=BENCHMARKS)
    assert is_stopped_next(member) and not card.has_passed(tmp_path, "holder", 1)
    card.dismiss(tmp_path, "holder")
    assert not is_stopped_next(member) and card.has_passed(tmp_path, "holder", 1)


def test_windows_alternate_and_disturb_nothing(card, load, tmp_path):
    launching.write(
        tmp_path,
        "steps.py",
        """
        import signal, sys, time, types
        import torch
        from common.clock import Clock

        lengths = {"warmup": 1, "steps": 4, "after": 1, "epoch_steps": 9}
        options = types.SimpleNamespace(**lengths, device_ids=[0], timing=None, trace=None)
        clock, signals = Clock(options, torch.device("cpu")), []
        for batch in clock.over(torch.utils.data.DataLoader(range(99), num_workers=1)):
            signal.signal(signal.SIGCHLD, lambda *_: signals.append(clock.done))
            with open(sys.argv[1], "a") as log:
                log.write(sys.argv[2] if clock.step else "")
        assert all(signals), "a worker was stopped"
        replay = [m for name, m in sys.modules.items() if name.startswith("paceline.replay")]
        assert bool(replay) == (sys.argv[2] == "b")
        assert not [module for module in replay if vars(module).get("time") is time]
        """,
    )
    process = load("runner.process")

    def take_part(name, *launcher):
        seat = {"home": str(tmp_path), "name": name, "order": ["a", "b"], "windows": 2}
        environment = {"BENCHMARK_SEAT": json.dumps(seat | {"time_limit": 300})}
        script = [BENCHMARKS / "share.py", tmp_path / "steps.py", tmp_path / "log", name]
        try:
            return process.execute([sys.executable, *launcher, *script], 300, None, environment)
        finally:
            card.dismiss(tmp_path, name)

    with process.pool(2) as pool:
        runs = pool.submit(take_part, "b", "-m", "paceline", "run"), pool.submit(take_part, "a")
    assert [run.result().cause for run in runs] == [None, None]
    assert (tmp_path / "log").read_text() == "aabb" * 2 + "ab"


def test_the_runner_with_windows(tmp_path):
    file, columns = tmp_path / "results.json", "plain,paceline,tune,tuned,graphs"
    options = f"resnet1001 --size tiny --windows 2 --steps 3 --columns {columns} --tune-budget 0"
    command = [sys.executable, BENCHMARKS / "run.py", *options.split(), "--json", file]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0 and "mean nothing" not in ran.stdout, ran.stderr
    records = {record["variant"]: record for record in json.loads(file.read_text())["measurements"]}
    lengths = {name: len(records[name]["step_ms"]) for name in columns.split(",")[:-1]}
    assert lengths == {"plain": 6, "paceline": 6, "tune": 3, "tuned": 6}
    regions = records["paceline"]["regions"]
    assert any(region["replayed"] for region in regions)
    assert not [each for each in regions if "/runner/" in (each["file"] or "")]
