"""Plans of runs made by hand, as the command gives them from a saved file."""

import json

import pytest
from click.testing import CliRunner
from runs import HEALTHY, SITES, make_phase, make_rank, make_verdict, run_of
from test_report_html import Page

from paceline.cli.plan import plan
from paceline.hardware.record import Card, Machine
from paceline.observe.record import Facts, Loader, Stretch, Window
from paceline.observe.sizing.record import (
    Bucket,
    Calls,
    Footprint,
    Gradients,
    Sizing,
    Trial,
    Weights,
)
from paceline.report import machine as machine_file
from paceline.report import runs

MB = 10**6


def job(busy=1.0, megabytes=10, ready=0.5, waiting=0.0, epoch=50_000, optimizer="SGD", **facts):
    """A step of 200 ms at batch 32, in which the GPU works for the share `busy`."""
    times = {"forward": 60.0, "backward": 120.0, "optimizer": 20.0}
    phase = make_phase({"input": waiting + 0.1, **times}, steps_per_epoch=epoch)
    phase.costs[0].detail, phase.costs[1].detail = "Images", "Net"
    stretches = [
        Stretch(name, SITES[name], ms, gpu_ms=busy * ms, kernels=9) for name, ms in times.items()
    ]
    phase.window = Window(1, stretches)
    size = megabytes * MB
    weights = Weights(size, 100, size, 100)
    phase.sizing = Sizing(
        [Calls("Net", 1, weights, 32)],
        [Gradients(100, 1.0, [Bucket(size, ready)])],
        [Footprint(2**30, 2**30)],
        trials=[Trial(scale, 180.0 * busy * scale) for scale in (0.125, 1, 8)],
    )
    facts = Facts(**{"optimizers": {optimizer: 0.1}, "models": {"Net": weights}, **facts})
    loader = Loader("Images", SITES["input"], SITES["input"], trains=True, batches=10)
    loader.fetch_ms = loader.fetch_cpu_ms = 10 * waiting
    return run_of([make_rank(phases=[phase], gpu=True, facts=facts, loaders=[loader])])


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(run, *options):
    runs.save("run.json", run, make_verdict())
    return CliRunner().invoke(plan, [*options, "run.json"], catch_exceptions=False)


def planned(run, *options):
    result = invoke(run, "--cores", "32", "--json", "plan.json", *options)
    assert result.exit_code == 0, result.output
    with open("plan.json") as file:
        saved = json.load(file)
    return saved["phases"][0] | {"whole": saved, "text": " ".join(result.output.split())}


def row(phase, strategy, gpus, fixed="per_gpu"):
    wanted = (strategy, gpus, fixed)
    (found,) = (r for r in phase["rows"] if (r["strategy"], r["gpus"], r["fixed"]) == wanted)
    return found


def test_a_busy_gpu_on_a_fast_link_is_worth_multiplying():
    phase = planned(job(), "--link", "nvlink3")
    advice = phase["advice"]
    assert advice["gpus"] == 8 and advice["prediction"]["efficiency"] > 0.7
    assert advice["total_batch"] == 8 * advice["batch_per_gpu"]
    assert advice["command"].endswith("train.py")
    assert any("Wrap the model" in change for change in advice["changes"])


def test_large_gradients_on_a_slow_link_leave_one_gpu():
    phase = planned(job(megabytes=4000), "--link", "pcie3-nop2p")
    assert (phase["advice"]["gpus"], phase["advice"]["command"]) == (1, "python train.py")
    assert row(phase, "ddp", 2)["bottleneck"] == "link"
    assert "the limit is the link between GPUs" in phase["advice"]["reason"]
    assert "NVLink would help" in phase["text"]


def test_a_launch_bound_job_is_replayed_and_not_compared_with_its_slow_self():
    phase = planned(job(busy=0.05, megabytes=200, epoch=16), "--link", "pcie4")
    assert (phase["advice"]["gpus"], phase["advice"]["command"]) == (1, "paceline run train.py")
    assert row(phase, "ddp", 1)["bottleneck"] == "host"
    assert row(phase, "paceline", 1)["high"] < 32 / 0.010  # the GPU's own work takes 10 ms
    assert row(phase, "ddp", 4)["efficiency"] > 0.9  # and still far behind one GPU, replayed
    assert row(phase, "paceline", 1)["samples_per_s"] > row(phase, "ddp", 4)["samples_per_s"]


def test_the_batch_is_either_split_or_multiplied():
    phase = planned(job(epoch=1000))
    split, multiplied = row(phase, "ddp", 4, "total"), row(phase, "ddp", 4)
    assert (split["batch_per_gpu"], split["total_batch"]) == (8, 32)
    assert (multiplied["batch_per_gpu"], multiplied["total_batch"]) == (32, 128)
    assert split["epoch_s"] == pytest.approx(split["step_ms"])
    assert multiplied["epoch_s"] == pytest.approx(multiplied["step_ms"] / 4)
    assert split["memory_bytes"] < multiplied["memory_bytes"]
    assert row(phase, "ddp", 1)["step_ms"] == pytest.approx(200.1, rel=0.01)


def test_gradients_that_are_ready_early_hide_behind_backward():
    """Sending takes 100 ms of a backward pass of 120."""
    early, late = (
        row(planned(job(megabytes=100, ready=r), "--link", "1"), "ddp", 2) for r in (0, 1)
    )
    assert late["step_ms"] - early["step_ms"] == pytest.approx(100, rel=0.01)


def test_sync_batch_norm_costs_latency_across_machines():
    plain, synced = job(), job()
    synced.ranks[0].phases[0].sizing.calls[0].weights.sync_norms = 200
    options = ("--gpus", "8", "--nodes", "8", "--network", "tcp100")
    before, after = (row(planned(each, *options), "ddp", 64) for each in (plain, synced))
    assert after["step_ms"] > before["step_ms"] + 100 and after["bottleneck"] == "latency"


def test_one_loader_caps_data_parallel_and_the_cores_cap_ddp():
    """A batch takes 400 ms of one core."""
    phase = planned(job(waiting=400.0), "--cores", "2")
    for strategy, most in (("dp", 80), ("ddp", 160)):
        assert row(phase, strategy, 8)["bottleneck"] == "loader"
        assert 0.7 * most < row(phase, strategy, 8)["samples_per_s"] < 1.1 * most
    roomy = planned(job(waiting=400.0), "--gpus", "1")["advice"]
    assert roomy["workers"] == 3
    assert "Set `num_workers=3` at train.py:41 (it is 0 now)." in roomy["changes"]


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [("SGD", "from 0.1 to 0.4"), ("AdamW", "from 0.1 to 0.2"), ("LBFGS", "No rule is known")],
)
def test_the_learning_rate_follows_the_optimizer(optimizer, words):
    run = job(optimizer=optimizer, megabytes=300, ready=1.0)  # too much for a split batch
    advice = planned(run, "--gpus", "4", "--link", "pcie3")["advice"]
    assert advice["total_batch"] == 128 and words in advice["learning_rate"]
    assert any("can cost accuracy" in warning for warning in advice["warnings"])


def test_a_smaller_card_shrinks_the_batch_and_marks_what_does_not_fit():
    phase = planned(job(), "--memory", "2.2GB", "--gpus", "1")
    assert phase["advice"]["largest_batch"] == phase["advice"]["total_batch"] == 16
    assert "accumulate gradients over 2 passes" in phase["text"]
    assert row(phase, "ddp", 1)["fits"] is False and "too much" in phase["text"]
    assert "Not even the smallest batch fits" in planned(job(), "--memory", "1GB")["text"]


def test_counts_fill_machines_of_eight_and_data_parallel_stays_in_one():
    phase = planned(job(), "--gpus", "8,64,1024", "--network", "ib400")
    assert [row(phase, "ddp", n)["nodes"] for n in (1, 8, 64, 1024)] == [1, 1, 8, 128]
    assert {r["gpus"] for r in phase["rows"] if r["strategy"] == "dp"} == {1, 8}
    assert max(r["gpus"] for r in phase["rows"] if r["fixed"] == "total") == 8  # of 32 samples
    assert phase["advice"]["total_batch"] <= 32 * 32
    assert "--nnodes 8 " in phase["advice"]["command"]


def test_an_odd_count_gets_equal_machines():
    phase = planned(job(), "--gpus", "20", "--link", "nvlink4", "--network", "ib400")
    assert "--nnodes 4 " in phase["advice"]["command"]
    assert "--nproc-per-node 5 " in phase["advice"]["command"]


def test_keras_is_not_told_to_set_workers():
    run = job(waiting=400.0)
    run.ranks[0].loaders[0].by_keras = True
    assert not any("workers" in change for change in planned(run)["advice"]["changes"])


def test_no_batch_is_listed_beyond_the_data_set():
    phase = planned(job(epoch=4))
    assert phase["advice"]["largest_batch"] > 1000
    assert [each["total_batch"] for each in phase["batches"]] == [8, 16, 32, 64, 128]


def test_a_doctors_run_is_extrapolated_and_says_so():
    run = job()
    run.ranks[0].phases[0].sizing = None
    phase = planned(run)
    assert "other batch sizes are extrapolated" in phase["text"]
    assert "memory is extrapolated" in phase["text"].lower()
    assert phase["observed"]["gradient_bytes"] == 10 * MB
    assert 32 < phase["advice"]["largest_batch"] < 32 * 80


def test_ranks_are_reduced_to_one_gpu():
    phases = [make_phase({**HEALTHY, "communication": 30.0}) for _ in range(2)]
    phase = planned(run_of([make_rank(n, 2, [each]) for n, each in enumerate(phases)]))
    assert row(phase, "ddp", 1)["step_ms"] == pytest.approx(20)
    assert row(phase, "ddp", 2, "total")["batch_per_gpu"] == 32
    assert "derived from a run on 2 devices" in phase["text"]


@pytest.mark.parametrize(
    ("command", "script"),
    [
        (["python", "-m", "pkg.train", "--name", "a b"], "-m pkg.train --name 'a b'"),
        (["paceline", "run", "--report", "r.json", "train.py", "-m", "3"], "train.py -m 3"),
        (["torchrun", "--nproc-per-node", "2", "-m", "paceline", "run", "t.py"], "t.py"),
        (["python", "train"], "train"),
    ],
)
def test_the_command_keeps_the_script_and_drops_its_launcher(command, script):
    run = job()
    run.command = command
    assert planned(run, "--gpus", "1")["advice"]["command"] == f"python {script}"


def test_a_plan_can_be_planned_again_and_reported():
    first = planned(job())
    again = CliRunner().invoke(plan, ["--cores", "32", "plan.json"])
    assert " ".join(again.output.split()) == first["text"]
    assert runs.load("plan.json") == job()


def test_links_and_memory_come_from_a_hardware_file():
    cards = [Card(n, memory_bytes=11 * 2**30, nvlinks=12) for n in range(2)]
    wiring = {"GPU0": {"GPU1": "NV12"}}
    machine_file.save("box.json", Machine("box", cards=cards, wiring=wiring), [])
    whole = planned(job(), "--hardware", "box.json")["whole"]
    assert (whole["link"]["name"], whole["memory_bytes"]) == ("12 NVLinks", 11 * 2**30)
    assert planned(job(), "--hardware", "box.json", "--link", "7")["whole"]["link"]["gb_s"] == 7


def test_the_page_has_curves_and_shows_the_users_text_as_text():
    hostile = "<script>alert(1)</script>\x1b[2J"
    run = job(optimizer=hostile)
    run.command = ["python", "train.py", hostile]
    result = invoke(run, "--html", "plan.html")
    with open("plan.html") as file:
        page = Page(file.read())
    assert "\x1b" not in result.output and "<script>alert(1)</script>" in page.text
    assert not [each for each in page.elements if each["tag"] == "script"]
    lines = [each["class"] for each in page.elements if each["tag"] == "path"]
    assert lines == 2 * ["dp range", "ddp range", "paceline range", "dp", "ddp", "paceline"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--link", "sli"], "unknown link 'sli'; valid are nvlink1"),
        (["--network", "ib"], "unknown network"),
        (["--gpus", "0"], "from 1 to 1,024"),
        (["--gpus", "2048"], "from 1 to 1,024"),
        (["--gpus", "1,,2"], "with commas between"),
        (["--gpus", "64", "--nodes", "32"], "--gpus counts those in each machine"),
        (["--memory", "lots"], "valid are such as 11GB"),
        (["--memory", "0GB"], "is no size of a card"),
        (["--hardware", "run.json"], "not saved by `paceline hardware --json`"),
        (["--json", "run.json"], "would overwrite"),
        (["--steps", "5"], "without --steps"),
    ],
)
def test_a_mistake_gets_one_clear_error(options, words):
    result = invoke(job(), *options)
    assert result.exit_code == 2 and words in result.output


def test_a_run_without_steps_has_no_plan():
    result = invoke(run_of([]))
    assert result.exit_code == 2 and "no steady step was seen" in result.output
