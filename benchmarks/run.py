"""Measure the workloads side by side: speed, extra start-up and peak reserved GPU memory.

Each measurement is a process of its own. The column `tune` is `paceline run --tune` with empty
caches, and `tuned` is the same again with what that left in them. The exit status is 1 if a plain
or Paceline run failed or a target was missed.

With --windows, a case's columns warm up side by side, and then alternate on the card. That is
quicker, and a host whose speed drifts slows them alike. --jobs then counts cases, times are still
judged, and the time limit includes the waits.
"""

import argparse
import functools
import json
import sys
from concurrent.futures import as_completed
from dataclasses import asdict
from pathlib import Path

from runner import process, sharing, table, tuning
from runner.cases import CASES, WARMUP
from runner.measure import LONG, PEERS, SINGLE, TUNE, TUNED, machine, submit
from runner.targets import SHARED_CARD, judge, judge_replicas

COLUMNS = ("plain", "paceline", TUNE, TUNED, SINGLE, *PEERS)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (all)")
    add("--columns", default="plain,paceline", help=f"any of {','.join(COLUMNS)}, or all")
    add("--long", action="store_true", help="also run Paceline ten times as long, for its memory")
    add("--jobs", type=int, default=1, help="runs at once; above 1, only memory is judged")
    add("--windows", type=int, metavar="N", help="take turns on the card, for N windows each")
    add("--json", type=Path, metavar="FILE", help="rewritten after every measurement")
    add("--time-limit", type=float, default=180, metavar="S", help="a run, tuning aside (180)")
    add("--tune-budget", type=float, metavar="S", help="passed to Paceline with --tune")
    add("--caches", type=Path, metavar="FOLDER", help="where tune leaves, and tuned finds, them")
    add("--replay", choices=("auto", "always", "off"), default="auto", help="Paceline's mode")
    add("--size", choices=("full", "tiny"), default="full")
    add("--device-ids", default="0", help="GPUs to use, such as 0,1 or 0,0,0,0")
    add("--steps", type=int, help="steps in the timed window (each case has its own)")
    add("--warmup", type=int, help=f"steps before it ({WARMUP}; fewer for slow plain runs)")
    add("--after", type=int, help="steps after it (each case has its own)")
    options = parser.parse_intermixed_args()

    options.cases = list(dict.fromkeys(options.cases or CASES))
    every = [name for name in COLUMNS if name != SINGLE or "," in options.device_ids]
    columns = every if options.columns == "all" else options.columns.split(",")
    for kind, given, known in (("case", options.cases, CASES), ("column", columns, COLUMNS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"no {kind} named {unknown[0]!r}; choose from {', '.join(known)}")
    for name, least in (("jobs", 1), ("windows", 1), ("steps", 1), ("warmup", 0), ("after", 0)):
        if getattr(options, name) is not None and getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if options.windows and "," in options.device_ids:
        parser.error("--windows is for one device")
    if options.long and "paceline" not in columns:
        parser.error("--long needs the paceline column to compare with")
    has_caches = options.caches is not None and options.caches.exists()
    if TUNED in columns and TUNE not in columns and not has_caches:
        parser.error("the tuned column needs the tune column, or the --caches that it filled")
    if TUNE in columns and has_caches:
        parser.error(f"{options.caches} exists, and a first tuning needs empty caches")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"no folder {options.json.parent} to write {options.json.name} in")
    options.columns = [name for name in COLUMNS if name in columns] + [LONG] * options.long
    return options


def write_atomically(file, document):
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(json.dumps(document, indent=1))
    partial.replace(file)


def main():
    options = parse()
    process.exit_on_sigterm()
    host = machine()
    has_gpu = host["gpu"] is not None
    is_shared = options.device_ids == SHARED_CARD and options.jobs == 1
    has_targets = (
        has_gpu and options.size == "full" and (is_shared or "," not in options.device_ids)
    )
    print(f"Measured on {host['gpu'] or 'the CPU'}, torch {host['torch']}", flush=True)

    wanted = [(case, variant) for case in options.cases for variant in options.columns]
    settings = {k: v for k, v in vars(options).items() if k not in ("json", "caches")}
    records, verdicts = [], []
    timed = options.jobs == 1 or options.windows is not None
    with (
        tuning.folder(options.caches) as caches,
        sharing.home() as home,
        process.pool(options.jobs * (len(options.columns) if options.windows else 1)) as pool,
    ):
        runs, start = [], functools.partial(sharing.submit, home) if options.windows else submit
        for case in (CASES[name] for name in options.cases):
            runs += start(pool, case, options, has_gpu, tuning.environment(caches, case))
        for run in as_completed(runs):
            print(table.one_line(run.result()), file=sys.stderr, flush=True)
            records.append(run.result())
            records.sort(key=lambda record: wanted.index((record["case"], record["variant"])))
            if has_targets:
                verdicts = judge_replicas(records) if is_shared else judge(records, timed=timed)
            if options.json:
                document = {"schema": 1, "machine": host, "options": settings}
                results = {"measurements": records, "targets": [asdict(v) for v in verdicts]}
                write_atomically(options.json, document | results)

    print(f"\n{table.measurements(records)}")
    if not timed:
        print("\nThe runs shared the machine, so their times mean nothing.")
    if verdicts:
        print(f"\n{table.verdicts(verdicts)}")
    elif not has_targets:
        print(f"\nThe targets are for full size on one GPU, or {SHARED_CARD}, so none was judged.")
    failed = any(r["status"] != "ok" and r["variant"] not in PEERS for r in records)
    return int(failed or not all(verdict.met for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
