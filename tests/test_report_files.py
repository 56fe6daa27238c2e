"""Saving, loading and merging runs."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from runs import FILE, make_finding, make_run, make_verdict

from paceline.hardware.record import Card, Link, Machine
from paceline.observe.merge import MergeError, merge, same_job
from paceline.observe.record import Site, Stretch, Window
from paceline.report import lock, runs, saved


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "run.json"
    runs.save(str(path), make_run(world=2), make_verdict([make_finding()], world=2))
    return path


def refusal(path):
    with pytest.raises(runs.RunFileError) as caught:
        runs.load(str(path))
    message = str(caught.value)
    assert message.isprintable() and len(message) < 300 + len(str(path))
    assert path.name in message
    return message


def test_the_verdict_is_at_the_top_level(path):
    content = json.loads(path.read_text())
    top = {"schema": 1, "kind": "doctor", "steps": 102, "step_ms": 50, "samples_per_s": 1280}
    assert list(content.items())[:5] == list(top.items())
    assert list(content)[5:] == "findings phases ruled_out walls notes unprofiled run".split()
    found = {"id": "input-bound", "ms_per_step": 30, "file": FILE, "line": 41, "rank": 0}
    assert content["findings"][0].items() >= found.items()


def test_what_is_unknown_or_not_finite_is_null(path):
    runs.save(str(path), make_run(), make_verdict([make_finding(ms=float("nan"))], phases=[]))
    content = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (content["steps"], content["step_ms"], content["samples_per_s"]) == (0, None, None)
    assert content["findings"][0]["ms_per_step"] is None


def test_a_record_comes_back_equal_even_with_stray_bytes_in_names(path):
    name = os.fsdecode(b"/srv/caf\xe9/\xe6\xa8\xa1.py")
    run = make_run(world=2, gpu=True, error_at=Site(name, 3))
    run.status, run.command, run.sources[name] = -9, ["python", name], {3: "x = 1"}
    run.machines = [Machine("node0", cards=[Card(0, loaded=Link(8, 4), processes={7: 2**30})])]
    run.ranks[0].loaders[0].prints = [-(2**63), 2**64 - 1]
    run.ranks[0].phases[0].waits = {4: 0.5}
    run.ranks[0].phases[0].window = Window(1, [Stretch("forward", Site(name, 3), 1.0)])
    runs.save(str(path), run, make_verdict())
    assert runs.load(str(path)) == run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_read(path, encoding):
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert runs.load(str(path)) == make_run(world=2)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        runs.save(str(path), make_run(), make_verdict())
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b" \n", "it is empty"),
        (b"loss 0.3\n", "not JSON"),
        (b"\x80\x02PK\xff\xfe\x00", "not JSON"),
        (b"[1, 2]", "not saved by"),
        (b"null", "not saved by"),
        (b'{"traceEvents": []}', "not saved by"),
        (b'{"schema": true, "kind": "doctor"}', "not written as an integer"),
        (b'{"schema": 1, "kind": "hardware"}', "not saved by"),
        (b'{"schema": 2, "kind": "doctor"}', "schema, 2, is newer"),
        (b'{"schema": 1, "kind": "doctor"}', "is missing"),
        (b'{"schema": 1, "kind": "doctor", "run": 3}', "damaged"),
        (b'{"schema": 1, "kind": "doctor", "run": {"\\udc80": 1}}', "damaged"),
        (b"[" * 200_000, "nested too deeply"),
        (b"1" * 5000, "not saved by"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_foreign_file_is_refused(path, content, reason):
    path.write_bytes(content)
    assert reason in refusal(path)


def test_the_report_of_paceline_run_is_recognised(path):
    saved.write_regions(str(path), [])
    assert "paceline run --report" in refusal(path)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.json")
    assert "Is a directory" in refusal(tmp_path)


def test_a_file_cut_anywhere_is_refused_as_truncated(path):
    whole = path.read_bytes()
    for end in [*range(1, len(whole) - 2, 211), len(whole) - 2]:
        path.write_bytes(whole[:end])
        assert "truncated" in refusal(path)


def test_an_oversized_file_is_refused(path):
    os.truncate(path, 2**36)  # sparse, and far too large to be read
    assert "larger than 256 MiB" in refusal(path)


@pytest.mark.parametrize(
    ("where", "value", "reason"),
    [
        ("wall_ms", -1, "run.ranks[1].wall_ms is negative"),
        ("wall_ms", float("nan"), "wall_ms is out of range"),
        ("started", float("inf"), "started is out of range"),
        ("pid", 10**400, "pid is out of range"),
        ("wall_ms", "long", "run.ranks[1].wall_ms"),
        ("ending", "\x1b[2J" * 500, "damaged"),
        ("rank", 0, "rank 0 appears twice"),
        ("rank", 2, "rank is 2 in a world of 2"),
        ("bins 3 phase", 1, "bins[3].phase is 1"),
        ("bins 3 phase", -1, "bins[3].phase is negative"),
        ("bins 3 steps", 0, "bins[3] has no steps"),
        ("phases 0 steady_ms", 0, "took no time"),
        ("phases 0 waits", {"4": -2.0}, "waits[4] is negative"),
        ("phases 0 window", {"steps": 0, "stretches": []}, "window has no steps"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_inconsistent_record_is_refused(path, where, value, reason):
    content = json.loads(path.read_text())
    *parents, last = where.split()
    target = content["run"]["ranks"][1]
    for key in parents:
        target = target[int(key) if key.isdigit() else key]
    target[last] = value
    path.write_text(json.dumps(content))
    assert reason in refusal(path)


def part(numbers, world=4, host="node0", **fields):
    run = make_run(world=world, numbers=numbers, host=host, **fields)
    run.machines = [Machine(host)]
    return run


def test_merging_joins_ranks_machines_and_sources_in_any_order():
    first, second, third = part([0, 1]), part([2], host="node1"), part([3], host="node1")
    third.status, third.sources = 1, {FILE: {90: "save()"}, "/srv/data.py": {1: "import os"}}
    second.problems = third.problems = ["the disk was full"]
    merged = merge([third, first, second])
    assert merged == merge([first, second, third])
    assert [rank.rank for rank in merged.ranks] == [0, 1, 2, 3]
    assert [machine.host for machine in merged.machines] == ["node0", "node1"]
    assert merged.sources == {**third.sources, FILE: {**first.sources[FILE], 90: "save()"}}
    assert (merged.status, merged.problems) == (1, ["the disk was full"])


def test_runs_of_different_jobs_are_not_merged():
    with pytest.raises(MergeError, match="rank 1 is in more than one"):
        merge([part([0, 1]), part([1, 2])])
    with pytest.raises(MergeError, match="world sizes 2 and 4"):
        merge([part([0]), part([1], world=2)])


def test_one_job_needs_one_name_and_size_other_ranks_and_the_same_time():
    ours = part([0])
    assert same_job(ours, part([1], started=ours.ranks[0].started + 1))
    assert not same_job(ours, part([1], started=ours.ranks[0].started + 60))
    assert not same_job(ours, part([1], job="other"))
    assert not same_job(ours, part([1], world=2))
    assert not same_job(ours, part([0, 1]))
    assert not same_job(ours, part([]))
    assert not same_job(part([0], job=""), part([1], job=""))


def test_doctors_that_end_together_all_reach_the_file(tmp_path):
    path, together = str(tmp_path / "run.json"), threading.Barrier(6)

    def doctor(number):
        together.wait()
        return len(runs.add_to(path, part([number], world=6)).ranks)

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(doctor, range(6))) == [1, 2, 3, 4, 5, 6]
    assert [rank.rank for rank in runs.load(path).ranks] == list(range(6))
    assert os.listdir(tmp_path) == ["run.json"]


def test_a_file_of_another_job_or_a_broken_one_is_replaced(path):
    for run in (part([2], job="second"), part([3], job="third")):
        assert runs.add_to(str(path), run) == run == runs.load(str(path))
    path.write_text("{")
    assert runs.add_to(str(path), part([1])) == runs.load(str(path))


def test_the_lock_of_a_killed_doctor_is_taken_over(path, monkeypatch):
    with lock.turn(str(path)):
        (left_behind,) = path.parent.glob(".*.lock")
    left_behind.touch()
    monkeypatch.setattr(lock, "PATIENCE_S", 0.05)
    assert runs.add_to(str(path), part([1])) == runs.load(str(path))
    assert os.listdir(path.parent) == [path.name]
