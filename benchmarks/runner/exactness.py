"""Takes one step of a case three ways, and judges Paceline's gradients against plain Python's."""

import json
import re
import tempfile
from pathlib import Path

import torch

from runner import gradients, process, tuning
from runner.cases import CASES, MAIN_MODELS, WARMUP
from runner.sameness import RunFailed
from runner.targets import Verdict

MOST_ERROR = 2  # times plain Python's
TRIES = 4  # steps in which to find one that is replayed
START = "start.pt"


def training_case(workload):
    return CASES["condensenet-train" if workload == "condensenet" else workload]


def not_replayed(workload, written, replayed):
    """The main models that ran as written in a step. The counts are by a region's kind and name.

    A model has no calls of its own if the function that calls it is replayed.
    """
    as_written, as_replays = (
        {word for _, name in counts for word in re.findall(r"\w+", name)}
        for counts in (written, replayed)
    )
    may_be_inside = any(kind == "function" for kind, _ in replayed)
    return [
        model
        for model in MAIN_MODELS[workload]
        if model in as_written or not (model in as_replays or may_be_inside)
    ]


def compare(workload, options, caches):
    """Paceline goes first, since only it can tell which of its steps were replayed."""
    case = training_case(workload)
    arguments = [workload, *case.ordinary_steps(options.warmup + TRIES, options.size)]
    with tempfile.TemporaryDirectory() as folder:

        def saved(name, command, role, step, *extra, limit=options.time_limit, environment=None):
            file = Path(folder, f"{name}.pt")
            command = [*command, role, file, step, *arguments, *extra]
            outcome = process.execute(command, limit, environment=environment)
            if outcome.status != "ok":
                summary = f"{workload}, {name}: {outcome.status}: {outcome.cause}"
                raise RunFailed(f"{outcome.stderr_tail}\n{summary}")
            return torch.load(file)

        report = Path(folder, "report.json")
        flags = [] if options.mode == "default" else tuning.flags(options.tune_budget)
        command = process.paceline_command("save_step", "always", report, flags=flags)
        limit = options.time_limit + (tuning.allowance_s(options.tune_budget) if flags else 0)
        environment = tuning.environment(caches, case)
        ours = saved(
            "paceline", command, "lead", options.warmup, limit=limit, environment=environment
        )
        regions = json.loads(report.read_text())["regions"]

        # Where nothing in a step depends on its number, the others need not go as far.
        step = 0 if case.plain_warmup < WARMUP else ours["step"]
        command = process.plain_command("save_step")
        plain = saved("plain", command, "follow", step)
        reference = saved("float64", command, "follow", step, "--float64")
    return {"workload": workload, **errors(ours, plain, reference), "regions": regions}


def errors(ours, plain, reference):
    """The two errors, or under "unsound" why they would mean nothing."""
    record = {name: ours[name] for name in ("step", "not_replayed", "lapses")}
    for name, run in (("plain Python", plain), ("Paceline", ours)):
        if (made := len(run["updates"])) != (due := len(reference["updates"])):
            return record | {"unsound": f"{name} made {made} updates, and the reference {due}"}
        if run["next_draws"] != reference["next_draws"]:
            return record | {"unsound": f"{name} and the reference drew different random numbers"}
    for name, run in (("plain_error", plain), ("paceline_error", ours)):
        record[name] = gradients.error(run["updates"], reference["updates"])
    if not 0 < MOST_ERROR * record["plain_error"] < 1:  # gradients of zero have an error of 1
        return record | {"unsound": f"plain Python's own error is {record['plain_error']:.3g}"}
    return record | {"unsound": None}


def judge(record):
    subject, target = f"{record['workload']} gradient error", f"at most {MOST_ERROR}x plain's"
    if record["not_replayed"]:
        return Verdict(subject, f"not replayed: {', '.join(record['not_replayed'])}", target, False)
    if record["unsound"]:
        return Verdict(subject, f"not judged: {record['unsound']}", target, False)
    ours, plain = record["paceline_error"], record["plain_error"]
    measured = f"{ours:.3g} against {plain:.3g}, {ours / plain:.2f}x"
    return Verdict(subject, measured, target, ours <= MOST_ERROR * plain)
