"""One case under one variant, as a record that can be saved as JSON."""

import json
import math
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from runner import process, tuning
from runner.cases import WARMUP

PEERS = ("graphs", "compile")
LONG = "paceline-long"
LONG_FACTOR = 10
TUNE, TUNED = "tune", "tuned"  # with empty caches, and again with what that run left in them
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


def time_limit(variant, options):
    if variant == TUNE:
        return options.time_limit + tuning.allowance_s(options.tune_budget)
    return options.time_limit * (LONG_FACTOR if variant == LONG else 1)


def submit(pool, case, options, has_gpu, caches):
    """A future record for each column. `caches` is the environment that the tuning runs share."""
    runs = {}

    def start_cached():
        # A pool takes its work in order, so the run waited for here has already begun.
        if TUNE not in runs or runs[TUNE].result()["status"] == "ok":
            return measure(case, TUNED, options, has_gpu, caches)
        return untuned(case)

    for variant in options.columns:
        if variant == TUNED:
            runs[variant] = pool.submit(start_cached)
        else:
            environment = caches if variant == TUNE else None
            runs[variant] = pool.submit(measure, case, variant, options, has_gpu, environment)
    return list(runs.values())


def untuned(case):
    cause = "the first tuning did not finish"
    return {"case": case.name, "variant": TUNED, "status": "not run", "cause": cause}


def measure(case, variant, options, has_gpu, environment=None, starter=None):
    """`starter` is a script that runs the one that follows it on the command line."""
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
            flags = tuning.flags(options.tune_budget) if variant in (TUNE, TUNED) else ()
            command = process.paceline_command(case.workload, options.replay, report, flags=flags)
        if starter is not None:
            command.insert(1 if variant in PEERS else -1, starter)
        command += [*script_arguments(case, variant, options), "--timing", timing]
        limit = time_limit(variant, options)
        record |= asdict(process.execute(command, limit, environment=environment))
        if record["status"] == "ok":
            record |= json.loads(timing.read_text())
        if report.exists():
            saved = json.loads(report.read_text())
            record |= {name: saved[name] for name in ("regions", "replicas")}
    return record
