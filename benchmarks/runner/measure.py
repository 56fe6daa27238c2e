"""One case under one variant, as a record that can be saved as JSON."""

import json
import math
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from runner import process
from runner.cases import WARMUP

PEERS = ("graphs", "compile")
LONG = "paceline-long"
LONG_FACTOR = 10
SINGLE = "single"  # plain Python on the first device alone
_SLOW_SHARE = 3  # nn.DataParallel takes seconds a step, and builds nothing that lasts


def machine():
    """Describe the machine. Doing so loads torch's libraries, so no case reads them from disk."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "machine.json")
        outcome = process.execute([sys.executable, Path(__file__).with_name("probe.py"), file], 300)
        if outcome.status != "ok":
            raise SystemExit(f"torch does not work in {sys.executable}: {outcome.cause}")
        return json.loads(file.read_text())


def schedule(case, variant, options):
    """The steps before, in and after the window."""
    warmup = WARMUP if options.warmup is None else options.warmup
    if variant in ("plain", SINGLE) and case.plain_warmup < WARMUP:
        warmup = min(warmup, case.plain_warmup)
    steps = options.steps or case.steps
    if variant == "plain" and "," in options.device_ids and not options.steps:
        warmup, steps = (math.ceil(count / _SLOW_SHARE) for count in (warmup, steps))
    after = case.after if options.after is None else options.after
    if variant == LONG:
        after += (LONG_FACTOR - 1) * (warmup + steps + after)
    return warmup, steps, after


def script_arguments(case, variant, options):
    warmup, steps, after = schedule(case, variant, options)
    ids = options.device_ids.partition(",")[0] if variant == SINGLE else options.device_ids
    return [
        *case.arguments,
        *("--size", options.size, "--device-ids", ids),
        *("--warmup", warmup, "--steps", steps, "--after", after),
        *("--epoch-steps", warmup + steps + 1),
    ]


def why_not_applicable(case, variant, options, has_gpu):
    if variant in case.not_applicable:
        return case.not_applicable[variant]
    if variant == "graphs" and not has_gpu:
        return "CUDA graphs need a GPU"
    if variant in PEERS and "," in options.device_ids:
        return "the peers are set up for one device"
    return None


def measure(case, variant, options, has_gpu):
    record = {"case": case.name, "variant": variant}
    if reason := why_not_applicable(case, variant, options, has_gpu):
        return record | {"status": "not applicable", "cause": reason}
    with tempfile.TemporaryDirectory() as folder:
        timing, report = Path(folder, "timing.json"), Path(folder, "report.json")
        if variant in ("plain", SINGLE):
            command = process.plain_command(case.workload)
        elif variant in PEERS:
            command = process.peer_command(case.workload, variant)
        else:
            command = process.paceline_command(case.workload, options.replay, report)
        command += [*script_arguments(case, variant, options), "--timing", timing]
        time_limit = options.time_limit * (LONG_FACTOR if variant == LONG else 1)
        record |= asdict(process.execute(command, time_limit))
        if record["status"] == "ok":
            record |= json.loads(timing.read_text())
        if report.exists():
            saved = json.loads(report.read_text())
            record |= {name: saved[name] for name in ("regions", "replicas")}
    return record
