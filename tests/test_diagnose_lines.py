"""Causes on the script's own lines, on runs made by hand."""

import dataclasses

import pytest
from runs import FILE, HEALTHY, SITES, make_phase, make_rank, run_of

from paceline.diagnose.doctor import diagnose
from paceline.observe.record import Cost, Site, Stretch, Window


@pytest.mark.parametrize(
    ("callee", "ids"), [("torch.optim.optimizer.wrapper", []), ("json.dumps", ["host-work"])]
)
def test_the_way_into_an_optimizers_step_is_no_chore(callee, ids):
    line = Stretch("script", SITES["script"], host_ms=3.0)
    phase = make_phase({**HEALTHY, "script": 3.0}, window=Window(1, [line]))
    phase.costs[-1] = dataclasses.replace(phase.costs[-1], detail=callee)
    findings = diagnose(run_of([make_rank(phases=[phase])])).findings
    assert [finding.id for finding in findings] == ids


@pytest.mark.parametrize(("waiting_ms", "saved_ms"), [(105.0, 10.0), (120.0, 25.0)])
def test_a_line_that_the_window_missed_is_work_only_if_the_step_has_room(waiting_ms, saved_ms):
    """The GPU is busy for 120 ms, 20 of them in a blocking copy. The missed line takes 15."""
    copy = {"upload_ms": 20.0, "upload_bytes": 2 * 10**8, "pageable_bytes": 2 * 10**8}
    stretches = [
        Stretch("forward", SITES["forward"], gpu_ms=100.0, kernels=1),
        Stretch("script", SITES["script"], gpu_ms=20.0, kernels=1, upload_syncs=1, **copy),
    ]
    phase = make_phase({"script": waiting_ms}, window=Window(1, stretches))
    phase.costs.append(Cost("script", Site(FILE, 49), "", 100, 100, 1500.0, 15.0, 15.0))
    findings = diagnose(run_of([make_rank(phases=[phase], gpu=True)])).findings
    saved = {each.id: each.ms_per_step for each in findings}
    assert saved["host-to-device"] == pytest.approx(saved_ms, abs=0.5)


@pytest.mark.parametrize(
    ("is_timed", "takes", "less"),
    [(True, "50 ms, about every 5 steps", "steps or less"), (False, "on average", "times less")],
)
def test_a_sampled_save_is_not_said_to_come_at_every_step(is_timed, takes, less):
    phase = make_phase()
    sampled = "transformers.trainer._save_checkpoint"
    phase.costs.append(Cost("script", Site(FILE, 49), sampled, 100, 100, 1000.0, 0.0, 0.0))
    if is_timed:
        phase.costs.append(
            Cost("checkpoint", Site(FILE, 49), "torch.save", 20, 20, 100.0, 0.0, 0.0)
        )
    (finding,) = diagnose(run_of([make_rank(phases=[phase])])).findings
    assert takes in finding.evidence
    assert less in finding.remedy
