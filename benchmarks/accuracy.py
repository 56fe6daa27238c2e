"""Check that Paceline's gradients are at most twice as far from float64's as plain Python's are.

Each workload trains under `paceline run --tune` until a step is replayed. Plain Python, as written
and in float64, then takes that step from the same weights, buffers, optimizer state, batch and
random numbers. The exit status is 1 if the target is missed, a main model was not replayed in
that step, or the three steps cannot be compared.
"""

import argparse
import json
import sys
from concurrent.futures import as_completed
from dataclasses import asdict
from pathlib import Path

from runner import process, table, tuning
from runner.cases import MAIN_MODELS, WARMUP
from runner.exactness import compare, judge
from runner.sameness import RunFailed


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(MAIN_MODELS)} (all)")
    add("--mode", choices=("tune", "default"), default="tune", help="with --tune, or without")
    add("--tune-budget", type=float, metavar="S", help="passed to Paceline with --tune")
    add("--caches", type=Path, metavar="FOLDER", help="start from what run.py --caches kept")
    add("--warmup", type=int, default=WARMUP, help=f"steps before the one compared ({WARMUP})")
    add("--size", choices=("full", "tiny"), default="full")
    add("--jobs", type=int, default=1, help="workloads at once")
    add("--json", type=Path, metavar="FILE", help="rewritten after every workload")
    add("--time-limit", type=float, default=240, metavar="S", help="a run, tuning aside (240)")
    options = parser.parse_intermixed_args()
    options.workloads = list(dict.fromkeys(options.workloads or MAIN_MODELS))
    if unknown := [name for name in options.workloads if name not in MAIN_MODELS]:
        parser.error(f"no workload named {unknown[0]!r}; choose from {', '.join(MAIN_MODELS)}")
    for name in ("jobs", "warmup"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"no folder {options.json.parent} to write {options.json.name} in")
    return options


def describe(record):
    yield f"{record['workload']}, step {record['step']}: {judge(record).measured}"
    yield f"  Replayed over the run: {table.replayed(record['regions'])}"
    if record["lapses"]:
        yield f"  Replayed before, but not throughout that step: {', '.join(record['lapses'])}"
    for region in record["regions"] if record["not_replayed"] else ():
        if region["reason"]:
            yield f"  {region['name']}: {region['reason']}"


def main():
    options = parse()
    process.exit_on_sigterm()
    records, failures = [], []
    with tuning.folder(options.caches) as caches, process.pool(options.jobs) as pool:
        runs = [pool.submit(compare, name, options, caches) for name in options.workloads]
        for run in as_completed(runs):
            try:
                records.append(run.result())
                print(*describe(records[-1]), sep="\n", flush=True)
            except RunFailed as error:
                print(error, file=sys.stderr, flush=True)
                failures.append(str(error).splitlines()[-1])
            records.sort(key=lambda record: options.workloads.index(record["workload"]))
            verdicts = [judge(record) for record in records]
            if options.json:
                document = {"schema": 1, "mode": options.mode, "size": options.size}
                document |= {"measurements": records, "failures": failures}
                document |= {"targets": [asdict(verdict) for verdict in verdicts]}
                options.json.write_text(json.dumps(document, indent=1))

    print(f"\n{table.verdicts(verdicts)}", *failures, sep="\n")
    return int(bool(failures) or not all(verdict.met for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
