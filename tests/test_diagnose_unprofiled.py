"""What may be concluded about a GPU whose kernels were not seen."""

import pytest
from runs import HEALTHY, SITES, make_phase, make_rank, run_of

from paceline.cli import gate
from paceline.diagnose.doctor import diagnose
from paceline.observe.record import Facts, Stretch, Window

BUSY = Window(1, [Stretch("forward", SITES["forward"], host_ms=20.0, gpu_ms=20.0, kernels=10)])


def verdict_of(*phases, gpu=True, **facts):
    return diagnose(run_of([make_rank(phases=list(phases), gpu=gpu, facts=Facts(**facts))]))


@pytest.mark.parametrize(
    ("activity", "cause"),
    [
        ("replicate", "dataparallel-overhead"),
        ("cleanup", "forced-cleanup"),
        ("anomaly", "debug-mode"),
        ("syncbn", "sync-batchnorm"),
    ],
)
def test_a_cause_that_is_partly_on_the_gpu_is_found_but_never_ruled_out(activity, cause):
    slight = make_phase({**HEALTHY, activity: 0.3})
    assert cause in [each.id for each in verdict_of(slight, gpu=False, replicas=4).ruled_out]
    unseen = verdict_of(slight, replicas=4)
    assert (unseen.findings, unseen.ruled_out, unseen.unprofiled) == ([], [], ["training"])
    heavy = verdict_of(make_phase({**HEALTHY, activity: 5.0}), replicas=4)
    assert [each.id for each in heavy.findings] == [cause]


def test_a_cause_on_the_host_alone_is_still_ruled_out():
    verdict = verdict_of(make_phase({**HEALTHY, "checkpoint": 0.3}))
    assert "checkpoint-io" in [each.id for each in verdict.ruled_out]


@pytest.mark.parametrize(("steps", "unprofiled"), [(100, ["inference"]), (2, [])])
def test_another_phase_counts_if_it_is_long_enough_to_hide_a_finding(steps, unprofiled):
    validation = make_phase({"forward": 6.0}, kind="inference", steps=steps)
    verdict = verdict_of(make_phase(window=BUSY), validation)
    assert verdict.unprofiled == unprofiled
    assert any("profiled in inference" in note for note in verdict.notes) == bool(unprofiled)


@pytest.mark.parametrize(
    ("name", "fails"), [("launch-bound", True), ("any", True), ("gc-pause", False)]
)
def test_the_gate_does_not_pass_what_it_could_not_check(name, fails):
    failure = gate.failure(verdict_of(make_phase()), frozenset([name]))
    assert failure == (
        f"--fail-on: no kernels were profiled, so '{name}' could not be checked" if fails else None
    )
    assert gate.failure(verdict_of(make_phase(window=BUSY)), frozenset([name])) is None
