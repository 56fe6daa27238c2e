"""The benchmark runner: its clock, its subprocesses, its arithmetic and its command line."""

import gc
import importlib
import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from benchmarking import BENCHMARKS

from paceline.replay.garbage import no_collection

GIB = 2**30
SIX = ("resnet1001", "condensenet-val", "darts", "contragan", "progan", "faceswap")


@pytest.fixture
def bench(monkeypatch):
    """The runner's modules, by their last names."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    names = ("cases", "measure", "process", "sameness", "table", "targets", "tuning")
    paths = [*(f"runner.{name}" for name in names), "common.clock", "common.results"]
    return SimpleNamespace(**{p.split(".")[1]: importlib.import_module(p) for p in paths})


def record(case, variant, ms=100.0, before_s=10.0, warmup=0, gib=10.0):
    return {
        "case": case,
        "variant": variant,
        "status": "ok",
        "mean_ms": ms,
        "median_ms": ms,
        "before_window_s": before_s,
        "warmup_steps": warmup,
        "peak_reserved_bytes": gib * GIB,
    }


def met(bench, records, timed=True):
    return {verdict.subject: verdict.met for verdict in bench.targets.judge(records, timed=timed)}


def run(*arguments):
    command = [sys.executable, BENCHMARKS / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_clock_waits_for_the_gpu_only_at_the_ends_of_the_window(bench, monkeypatch):
    options = SimpleNamespace(
        warmup=2, steps=3, after=2, epoch_steps=6, device_ids=[0], timing=None, trace=None
    )
    clock = bench.clock.Clock(options, torch.device("cuda"))
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda gpu: waits.append(clock.step))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: 0)
    epochs = [list(clock.over(range(6))) for _ in range(clock.epochs)]
    assert epochs == [[0, 1, 2, 3, 4, 5], [0]]
    assert waits == [2, 5]


def test_clock_names_the_steps_that_a_full_collection_fell_in(bench, tmp_path):
    file = tmp_path / "timing.json"
    options = SimpleNamespace(
        warmup=2, steps=3, after=1, epoch_steps=6, device_ids=[0], timing=file, trace=None
    )
    clock = bench.clock.Clock(options, torch.device("cpu"))
    with no_collection():
        for generation in clock.over([2, 2, 1, 2, 0, 2]):
            gc.collect(generation)
    clock.report()
    assert json.loads(file.read_text())["steps_with_full_collection"] == [1]


def test_differences_count_missing_and_diverged_tensors(bench, tmp_path):
    shared = {"same": torch.ones(2), "diverged": torch.tensor([math.nan])}
    torch.save(shared | {"near": torch.zeros(2), "missing": torch.ones(1)}, tmp_path / "a")
    torch.save(shared | {"near": torch.tensor([0.0, -0.5])}, tmp_path / "b")
    gaps = bench.results.differences(tmp_path / "a", tmp_path / "b")
    assert gaps == {"same": 0, "near": 0.5, "diverged": math.inf, "missing": math.inf}


def test_a_replayed_block_does_not_count_as_its_model(bench):
    counts = {"Generator": 0, "GeneratorBlock": 9, "Discriminator": 9}
    regions = [{"name": name, "replayed": count} for name, count in counts.items()]
    assert bench.sameness.never_replayed("contragan", regions) == ["Generator"]


def test_a_failure_is_reported_with_its_cause(bench):
    outcome = bench.process.execute([sys.executable, "-c", "raise ValueError('no\\nadvice')"], 60)
    assert (outcome.status, outcome.cause) == ("failed", "ValueError: no")
    assert "Traceback" in outcome.stderr_tail


def test_a_run_past_its_limit_is_ended(bench):
    outcome = bench.process.execute([sys.executable, "-c", "import time; time.sleep(3600)"], 0.2)
    assert (outcome.status, outcome.cause) == ("timed out", "not finished in 0.2 s")


def test_the_long_run_has_the_same_window_and_ten_times_the_steps(bench):
    options = SimpleNamespace(warmup=None, steps=None, after=None, device_ids="0")
    for case in bench.cases.CASES.values():
        plain, short, long = (
            bench.measure.schedule(case, variant, options)
            for variant in ("plain", "paceline", "paceline-long")
        )
        assert plain[1:] == short[1:]
        assert long[:2] == short[:2]
        assert sum(long) == 10 * sum(short)


def test_the_targets_for_replicas(bench):
    def met_with(plain_ms, single_ms):
        times = {"plain": plain_ms, "single": single_ms, "paceline": 100}
        records = [record(case, variant, ms) for case in SIX for variant, ms in times.items()]
        return {v.subject for v in bench.targets.judge_replicas(records) if not v.met}

    deep = {"resnet1001 speed-up", "darts speed-up"}
    assert met_with(1000, 200) == set()
    assert met_with(1000, 199) == {"resnet1001 over no replicas", "darts over no replicas"}
    assert met_with(999, 200) == deep
    assert met_with(599, 200) == deep | {"geometric mean speed-up"}
    assert len(met_with(149, 200)) == 7


def test_the_single_column_has_one_device_and_the_whole_window(bench):
    options = SimpleNamespace(warmup=None, steps=None, after=0, size="full", device_ids="2,3")
    arguments = {
        variant: bench.measure.script_arguments(bench.cases.CASES["resnet1001"], variant, options)
        for variant in ("plain", "single", "paceline")
    }
    assert [(found[3], found[7]) for found in arguments.values()] == [
        ("2,3", 5),
        ("2", 15),
        ("2,3", 15),
    ]


def test_start_up_leaves_out_each_variants_own_steady_steps(bench):
    plain = record("darts", "plain", ms=2000, before_s=11, warmup=3)
    paceline = record("darts", "paceline", ms=500, before_s=40, warmup=20)
    assert bench.targets.extra_start_up_s(paceline, plain) == pytest.approx(25)


@pytest.mark.parametrize(
    ("figures", "missed"),
    [
        ({}, set()),
        ({"ms": 21}, {"darts speed-up"}),
        ({"before_s": 41}, {"darts extra start-up"}),
        ({"gib": 16.1}, {"darts peak memory"}),
        ({"gib": 15}, {"darts memory growth, long run"}),
    ],
)
def test_each_target_can_be_missed(bench, figures, missed):
    paceline = record("darts", "paceline", **{"ms": 20, "before_s": 40, "gib": 16} | figures)
    records = [record("darts", "plain"), paceline, record("darts", "paceline-long", gib=16)]
    assert {subject for subject, ok in met(bench, records).items() if not ok} == missed


def test_runs_that_shared_the_machine_are_judged_on_memory_alone(bench):
    records = [record("darts", "plain"), record("darts", "paceline")]
    assert met(bench, records, timed=False) == {"darts peak memory": True}


def test_the_geometric_mean_needs_all_six_and_ignores_controls(bench):
    records = [record("resnet50", "plain"), record("resnet50", "paceline", ms=1000)]
    for case in SIX:
        assert "geometric mean speed-up" not in met(bench, records)
        records += [record(case, "plain"), record(case, "paceline", ms=35)]
    verdicts = bench.targets.judge(records, timed=True)
    last_line = bench.table.verdicts(verdicts).splitlines()[-1]
    assert " ".join(last_line.split()) == "met geometric mean speed-up 2.857x at least 2.8x"


@pytest.mark.parametrize(
    ("variant", "figures", "missed"),
    [
        ("tune", {"ms": 90}, set()),
        ("tuned", {"ms": 23}, {"speed-up with --tune"}),
        ("tune", {"before_s": 191}, {"extra start-up, tune"}),
        ("tuned", {"before_s": 41}, {"extra start-up, tuned"}),
        ("tune", {"gib": 16.1}, {"peak memory, tune"}),
        ("tuned", {"gib": 16.1}, {"peak memory, tuned"}),
        ("graphs", {"ms": 21}, {"with --tune over graphs"}),
        ("compile", {"ms": 21}, {"with --tune over compile"}),
    ],
)
def test_each_target_for_tuning_can_be_missed(bench, variant, figures, missed):
    columns = {
        "plain": {},
        "tune": {"ms": 22, "before_s": 190, "gib": 16},
        "tuned": {"ms": 22, "before_s": 40, "gib": 16},
        "graphs": {"ms": 30},
        "compile": {"ms": 40},
    }
    columns[variant] |= figures
    verdicts = met(bench, [record("resnet1001", name, **each) for name, each in columns.items()])
    assert {s.removeprefix("resnet1001 ") for s, ok in verdicts.items() if not ok} == missed


def test_a_first_tuning_is_judged_for_speed_if_there_is_no_cached_start(bench):
    times = {"plain": 100, "tune": 28}
    records = [record(case, variant, ms) for case in SIX for variant, ms in times.items()]
    records.append({"case": "darts", "variant": "compile", "status": "timed out"})
    verdicts = met(bench, records)
    assert verdicts["geometric mean speed-up with --tune"]
    assert [s for s, ok in verdicts.items() if not ok] == ["resnet1001 speed-up with --tune"]
    assert not any("compile" in subject for subject in verdicts)


@pytest.mark.parametrize("status", ["ok", "failed"])
def test_a_cached_start_follows_its_first_tuning(bench, monkeypatch, tmp_path, status):
    seen = []

    def execute(command, time_limit, environment):
        choices = Path(environment["PACELINE_CACHE"])
        seen.append((command[1:], time_limit, environment, choices.exists()))
        subprocess.run([sys.executable, "-c", ""], check=True)  # lets another thread overtake
        choices.mkdir(parents=True, exist_ok=True)
        command[-1].write_text("{}")
        return bench.process.Outcome(status, None, 0.0, "")

    monkeypatch.setattr(bench.process, "execute", execute)
    options = SimpleNamespace(warmup=None, steps=None, after=None, size="tiny", device_ids="0")
    vars(options).update(columns=["tune", "tuned"], replay="auto", time_limit=50, tune_budget=90)
    case = bench.cases.CASES["darts"]
    caches = bench.tuning.environment(tmp_path, case)
    with bench.process.pool(2) as pool:
        runs = bench.measure.submit(pool, case, options, False, caches)
    assert runs[1].result()["status"] == ("ok" if status == "ok" else "not run")
    assert set(caches) == {"PACELINE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}
    expected = [(230, caches, False), (50, caches, True)]
    assert [call[1:] for call in seen] == expected[: 2 if status == "ok" else 1]
    for command, *_ in seen:
        before_script = command[: command.index(BENCHMARKS / "darts.py")]
        assert before_script[:3] == ["-m", "paceline", "run"]
        assert before_script[-3:] == ["--tune", "--tune-budget", "90"]


def test_a_tiny_run_prints_and_saves_every_column(tmp_path):
    file = tmp_path / "results.json"
    lengths = ["--size", "tiny", "--steps", "3", "--warmup", "2", "--jobs", "2"]
    result = run("transformer", "--columns", "plain,paceline,graphs", *lengths, "--json", file)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "transformer, graphs: not applicable: a graph has one shape" in result.stdout
    plain, paceline, graphs = json.loads(file.read_text())["measurements"]
    assert len(plain["step_ms"]) == len(paceline["step_ms"]) == 3
    assert "regions" in paceline
    assert "stderr_tail" in paceline
    assert graphs["status"] == "not applicable"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet18"], "no case named 'resnet18'"),
        (["--columns", "eager"], "no column named 'eager'"),
        (["--jobs", "0"], "--jobs must be at least 1"),
        (["--long", "--columns", "plain"], "--long needs the paceline column"),
        (["--columns", "plain,tuned"], "the tuned column needs the tune column"),
        (["--columns", "tune", "--caches", "."], "a first tuning needs empty caches"),
    ],
)
def test_a_bad_option_is_named(arguments, message):
    result = run(*arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(("issued", "met"), [((1500, 4500), True), ((4400, 4500), False)])
def test_a_bucket_starts_when_the_gpu_has_done_what_was_launched_before_it(load, issued, met):
    ddp = load("ddp")
    events = [{"name": "autograd::engine::evaluate_function: Replay", "ts": 0, "dur": 5000}]
    events += [{"name": "c10d::allreduce_", "ts": at} for at in issued]
    for index, (launch, kernel) in enumerate([(1000, 2000), (3000, 6000)]):
        shared = {"name": "cudaGraphLaunch", "args": {"correlation": index}, "dur": 4000}
        events += [shared | {"cat": "cuda_runtime", "ts": launch}]
        events += [shared | {"cat": "kernel", "ts": kernel}]
    starts, backward_ms = ddp.bucket_starts(events)
    assert (starts, backward_ms) == ([4 if met else 8, 8], 8)
    assert ddp.overlap(starts, backward_ms).met is met
