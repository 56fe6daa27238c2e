"""Each planted cause ranks first, on its line and rank, and its fixed twin does not show it."""

import importlib.util

import pytest
from benchmarking import BENCHMARKS

_spec = importlib.util.spec_from_file_location("plants", BENCHMARKS / "runner" / "plants.py")
plants = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(plants)

STEPS = 40
pytestmark = pytest.mark.alone
each_plant = pytest.mark.parametrize(
    "plant",
    [pytest.param(p, id=p.name, marks=[pytest.mark.gpu] * p.on_gpu) for p in plants.PLANTS],
)


@pytest.fixture(autouse=True)
def default_workspace(monkeypatch):
    """PyTorch 2.11 parses this variable at every matrix product, which plants a second cause."""
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)


@each_plant
def test_the_planted_cause_ranks_first(plant):
    findings = plant.diagnosis(False, STEPS)["findings"]
    assert findings, "nothing was found"
    first = findings[0]
    assert (first["id"], first["file"], first["line"]) == (plant.cause, str(plant.path), plant.line)
    assert plant.rank in (None, first["rank"])
    assert (first["ms_per_step"] > 0) == plant.costs_time
    assert first["evidence"] and first["remedy"]


@each_plant
def test_the_twin_does_not_show_it(plant):
    saved = plant.diagnosis(True, STEPS)
    assert saved["steps"] == STEPS
    assert plant.cause not in [finding["id"] for finding in saved["findings"]]


def test_a_healthy_job_has_nothing_to_fix():
    assert plants.Plant("host", "host-work").diagnosis(True, STEPS)["findings"] == []
