"""Each framework's example under `run` and `doctor`, in processes of its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import launching
import observing
import pytest
from benchmarking import BENCHMARKS

EXAMPLES = BENCHMARKS.parent / "examples"
STEPS = 30
TINY = ("--tiny", "--steps", str(STEPS))
ENV = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1")
TORCHRUN += ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
MODELS = {
    "lightning": "ResNet18",
    "accelerate": "VisionTransformer",
    "transformers": "BertForSequenceClassification",
    "keras": "Functional",
}


def replays(report, name):
    return sum(
        r["replayed"] for r in json.loads(report.read_text())["regions"] if r["name"] == name
    )


def assert_same(load, folder, framework, *arguments, launcher=()):
    script = (str(EXAMPLES / f"with_{framework}.py"), *TINY, *arguments, "--save")
    paced = ("-m", "paceline", "run", "--replay", "always", "--report", "report.json")
    commands = [(*launcher, *script, "plain.pt"), (*launcher, *paced, *script, "paced.pt")]
    with ThreadPoolExecutor() as pool:
        for outcome in pool.map(lambda words: launching.python(folder, *words, env=ENV), commands):
            assert outcome.status == 0, outcome.stderr
    gaps = load("common.results").differences(folder / "plain.pt", folder / "paced.pt")
    assert max(gaps.values()) == 0
    assert replays(folder / "report.json", MODELS[framework]) > STEPS / 3


@pytest.mark.parametrize("framework", MODELS)
def test_run_and_doctor_leave_the_weights_as_they_were(load, tmp_path, framework):
    assert_same(load, tmp_path, framework)
    script = str(EXAMPLES / f"with_{framework}.py")
    visit = observing.doctor(tmp_path, script, *TINY, "--save", "seen.pt", env=ENV)
    assert (visit.status, visit.saved["run"]["problems"]) == (0, []), visit.stderr
    gaps = load("common.results").differences(tmp_path / "plain.pt", tmp_path / "seen.pt")
    assert max(gaps.values()) == 0
    batch = visit.saved["samples_per_s"] * visit.saved["step_ms"] / 1000
    assert batch == pytest.approx(16 if framework == "accelerate" else 8, rel=0.1)


def test_lightning_starts_its_own_ranks(load, tmp_path):
    assert_same(load, tmp_path, "lightning", "--devices", "2")


@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_under_torchrun(load, tmp_path, framework):
    assert_same(load, tmp_path, framework, launcher=TORCHRUN)
