"""The exit summary and the saved report, from ledger entries."""

import io
import json
import os

import pytest

from paceline.replay.ledger import Entry
from paceline.report import saved
from paceline.report.summary import summarize
from paceline.report.terminal import render

READS = "reads a tensor's value (.item()); move that out of forward"


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ["FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


def entry(name, *, nested=False, file="model.py", line=41, calls=100, **fields):
    return Entry(name, "module", nested, file, line, calls, **fields)


def lines(*entries):
    return render(summarize(entries), None).splitlines()


def test_tuning_is_named_wherever_it_is_in_force():
    net = entry("Net", replayed=94, tuned=["channels-last"])
    dropped = entry("Head", replayed=2, reason="is slow", tuned=["compiled kernels"])
    adam = Entry("Adam", "optimizer", False, None, None, calls=9, reason="is slower")
    adam.note_tuning(["a fused optimizer"])
    assert lines(net, dropped, adam)[1:] == [
        "  Replayed: Net, 94 of 100 calls; with channels-last",
        "  Tried and dropped: Head (model.py:41) is slow",
        "  Not replayed: Adam is slower; it runs as a fused optimizer",
    ]


def test_gain_reason_and_line():
    fast = dict(replayed=94, backend="cuda-graph", plain_ms=312.4, replay_ms=104.1, setup_s=2.5)
    assert lines(entry("Net", **fast), entry("Loss", reason=READS), entry("Probe", calls=2)) == [
        "paceline: replayed 1 of 3 regions; set-up and audits took 2.5 s (measured)",
        "  Replayed: Net, 94 of 100 calls (CUDA graph): 312 -> 104 ms a call, 3.00x (measured)",
        f"  Not replayed: Loss (model.py:41) {READS}",
        "  Not replayed: Probe: too few calls",
    ]


def test_no_gain_is_claimed_without_a_measurement():
    assert lines(entry("Net", replayed=90, backend="loop"))[1:] == [
        "  Replayed: Net, 90 of 100 calls (loop, no graph)"
    ]


def test_nothing_is_said_if_no_region_was_called():
    assert lines() == lines(entry("Net", calls=0)) == []


def test_region_that_stopped_being_replayed_shows_both_facts():
    assert lines(entry("Net", replayed=40, reason=READS))[1:] == [
        "  Replayed: Net, 40 of 100 calls",
        f"  Partly replayed: Net (model.py:41) {READS}",
    ]


def test_a_found_function_that_lost_its_trial_is_left_out():
    lost = entry("average", calls=10, replayed=3, reason="is slower replayed", found=True)
    assert lines(entry("Net", replayed=94), lost) == lines(entry("Net", replayed=94))


def test_a_lost_trial_is_not_counted_as_replay():
    assert lines(entry("Net", replayed=4, reason="is slower replayed")) == [
        "paceline: replayed 0 of 1 region",
        "  Tried and dropped: Net (model.py:41) is slower replayed",
    ]


def test_nested_regions_are_folded():
    slow = "is not faster replayed"
    assert lines(
        entry("Net", reason=READS),
        entry("Stage", nested=True, reason=READS),
        entry("Small", nested=True, replayed=75, plain_ms=2.0, replay_ms=1.0),
        entry("Big", nested=True, replayed=25, plain_ms=10.0, replay_ms=1.0),
        *(entry(f"Leaf{i}", nested=True, line=i, reason=slow) for i in range(30)),
    )[1:] == [
        "  Replayed: Big, Small, 100 of 200 calls inside other regions: "
        "4 -> 1 ms a call, 4.00x (measured)",
        f"  Not replayed: Net (model.py:41) {READS}",
        f"  Not replayed: Leaf0, Leaf1, Leaf2 and 27 more (model.py:0 and elsewhere) {slow}",
    ]


def test_many_regions_make_few_lines_and_the_busiest_come_first():
    replayed = [entry(f"Fast{i}", replayed=i) for i in range(1, 51)]
    refused = [entry(f"Slow{i}", calls=i, line=i, reason=READS) for i in range(1, 51)]
    text = lines(*replayed, *refused)
    assert len(text) == 11
    assert "Fast50" in text[1]
    assert "Slow50" in text[6]
    assert text[5] == text[10] == "  ... and 46 more; --report lists them all"


@pytest.mark.parametrize(
    ("file", "line", "shown"),
    [
        ("{cwd}/nets/model.py", 3, " (nets/model.py:3)"),
        ("{cwd}/.venv/site-packages/torch/optim/sgd.py", 3, " (torch/optim/sgd.py:3)"),
        ("/elsewhere/model.py", None, " (/elsewhere/model.py)"),
        (None, None, ""),
    ],
)
def test_places_are_short(tmp_path, monkeypatch, file, line, shown):
    monkeypatch.chdir(tmp_path)
    refused = entry("Net", file=file and file.format(cwd=os.getcwd()), line=line, reason="prints")
    assert lines(refused)[1] == f"  Not replayed: Net{shown} prints"


def test_users_text_stays_text():
    odd = entry("[red]Né[/x]:smile:\x1b[2J", file="a\nb\udcff.py", reason="calls [bold]\x07")
    assert lines(odd)[1:] == [
        r"  Not replayed: [red]Né[/x]:smile:\x1b[2J (a\nb\udcff.py:41) calls [bold]\x07"
    ]


def test_colour_is_for_terminals_only():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    summary = summarize([entry("Net", replayed=9)])
    assert "\x1b[32m" in render(summary, Terminal())
    assert "\x1b" not in render(summary, io.StringIO())


def test_failed_write_keeps_the_old_report_and_leaves_no_litter(tmp_path):
    path = tmp_path / "r.json"
    saved.write_regions(str(path), [entry("Net")])
    with pytest.raises(TypeError):
        saved.write(str(path), {"regions": [object()]})
    assert json.loads(path.read_text())["regions"][0]["name"] == "Net"
    assert list(tmp_path.iterdir()) == [path]
