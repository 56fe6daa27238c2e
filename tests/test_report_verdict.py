"""The verdict in the terminal."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from runs import (
    FILE,
    HEALTHY,
    make_finding,
    make_rank,
    make_run,
    make_summary,
    make_verdict,
    run_of,
)

from paceline.diagnose.doctor import diagnose
from paceline.diagnose.verdict import IDS
from paceline.report import terminal, words
from paceline.report.verdict import describe


def shown(run, verdict):
    return terminal.render(describe(run, verdict), io.StringIO())


def test_a_finding_has_its_saving_line_evidence_and_remedy(monkeypatch):
    monkeypatch.setattr("os.getcwd", lambda: "/srv/job")
    small = make_finding("parameter-loop", 1.5, line=47)
    verdict = make_verdict([make_finding()], gpu_ms=10, ruled_out=[small], notes=["It stopped."])
    assert shown(make_run(), verdict).splitlines() == [
        "paceline: 50 ms a step, 640 samples a second (training; measured over 100 steady steps)",
        "  Batch 32; 25 s an epoch; GPU busy for 20% of the step",
        "  The step goes to: waiting for batches 60%, backward 24%, forward 12%, optimizer 4%",
        "Findings (savings are predicted; evidence is measured)",
        "  input-bound: saves 30 ms a step (60%); waiting for the loader",
        "    train.py:41  for x, y in loader:",
        "    The loop waits 30 ms a step for a batch, which takes 31 ms of CPU to make.",
        "    Remedy: Give the DataLoader num_workers=4.",
        "Ruled out (predicted): parameter-loop at train.py:47: 3%, not the main cause",
        "Note: It stopped.",
    ]


def test_a_file_beside_the_working_folder_keeps_its_path(monkeypatch):
    monkeypatch.setattr("os.getcwd", lambda: "/srv/jo")
    assert f" {FILE}:41" in shown(make_run(), make_verdict([make_finding()]))


def test_the_rank_is_named_even_if_the_file_holds_one_of_several():
    run = make_run(world=4, numbers=[3])
    assert f"{FILE}:41, rank 3" in shown(run, make_verdict([make_finding(rank=3)]))


def test_a_finding_in_another_phase_names_it():
    phases = [make_summary(), make_summary(HEALTHY, name="inference")]
    text = shown(make_run(), make_verdict([make_finding(ms=5, phase="inference")], phases=phases))
    assert "Also measured: inference, 20 ms a step, 1,600 samples a second" in text
    assert "saves 5 ms a step of inference" in text


def test_only_a_measured_job_without_findings_has_nothing_to_fix():
    assert "nothing to fix\n" in shown(make_run(), make_verdict())
    assert "nothing to fix in the steps that" in shown(make_run(ending="failed"), make_verdict())
    assert "nothing to fix" not in shown(make_run(), make_verdict([make_finding()]))
    text = shown(make_run(), make_verdict(phases=[], notes=["It never imported torch."]))
    assert text.startswith("paceline: no steady step")
    assert "It never imported torch." in text
    assert "nothing to fix" not in text


def test_a_gpu_that_was_not_profiled_gets_no_clean_bill():
    run = run_of([make_rank(gpu=True)])
    text = shown(run, diagnose(run))
    assert "Verdict: cannot tell" in text and "nothing to fix" not in text
    assert "nothing to fix\n" in shown(run, make_verdict(gpu_ms=5.0))


def test_what_is_unknown_is_not_made_up():
    text = shown(make_run(), make_verdict(batch=0))
    assert "Batch unknown" in text
    assert "samples a second" not in text
    assert "GPU" not in text


def test_what_does_not_fit_is_counted():
    findings = [make_finding(name, 40 - at) for at, name in enumerate(IDS)]
    notes = [f"Remark {n}." for n in range(30)]
    text = shown(make_run(), make_verdict(findings, ruled_out=findings, notes=notes))
    assert f"... and {len(IDS) - text.count(': saves ')} more (" in text
    assert f"... and {30 - text.count('Note: ')} more notes" in text
    assert f"; and {len(IDS) - text.count(f' at {FILE}')} more" in text


def test_names_cannot_steer_the_terminal():
    name = "\x1b[2J\r\n[bold]x[/bold]\x9b\u202e\udc80"
    run = make_run()
    run.sources = {name: {41: name}}
    finding = make_finding(file=name, title=name, evidence=name, remedy=name, phase=name)
    phases = [make_summary(name=name)] * 2
    text = shown(run, make_verdict([finding], phases=phases, ruled_out=[finding], notes=[name]))
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J\r\n[bold]x[/bold]\x9b\u202e\udc80:41" in text


PROSE = st.builds(
    lambda word, times: word * times,
    st.sampled_from(["word ", "x", "模型", "\x1b", "\t"]),
    st.sampled_from([0, 1, 15, 60, 500]),
)
FINDINGS = st.lists(
    st.builds(make_finding, title=PROSE, evidence=PROSE, remedy=PROSE, file=PROSE, phase=PROSE),
    max_size=12,
)


@settings(deadline=None, max_examples=60)
@given(FINDINGS, FINDINGS, st.lists(PROSE, max_size=8), st.lists(PROSE, max_size=4), PROSE)
def test_it_always_fits_one_screen(findings, ruled_out, notes, names, source):
    run = make_run(world=64, numbers=[0])
    run.sources = {finding.file: {41: source} for finding in findings}
    phases = [make_summary(name=name, world=64, gpu_ms=5) for name in names]
    verdict = make_verdict(findings, phases=phases, ruled_out=ruled_out, notes=notes)
    rows = shown(run, verdict).splitlines()
    assert rows[0].startswith("paceline:")
    assert len(rows) <= 24
    assert max(map(cell_len, rows)) <= 100
    assert any("Remedy:" in row for row in rows) == bool(findings)


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (1e-7, "0"), (0.0123, "0.012"), (99.96, "100"), (1234.5, "1,234")]
)
def test_figures_have_no_exponent(value, text):
    assert words.figure(value) == text
