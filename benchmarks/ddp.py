"""Time workloads under DDP with one NCCL rank, and see in a trace when their buckets start.

The exit status is 1 if a run failed or a target was missed.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from runner import process, table
from runner.cases import CASES
from runner.measure import machine, measure
from runner.targets import Verdict, speed, speed_up

TARGETS = {"resnet1001": 2.3, "contragan": 0.97}  # contragan has SyncBatchNorm


def bucket_starts(events):
    """When each bucket could leave, and when backward ended, in ms from its first kernel.

    A bucket can leave once its all-reduce is issued and the GPU has done all that was launched
    before that. With one rank, NCCL then has no kernel of its own to show.
    """
    launches = {e["args"]["correlation"]: e for e in events if e.get("cat") == "cuda_runtime"}
    nodes = [e for e in events if e["name"].startswith("autograd::engine::evaluate_function")]
    begin, end = min(e["ts"] for e in nodes), max(e["ts"] + e["dur"] for e in nodes)
    kernels = [
        (launch, kernel["ts"], kernel["ts"] + kernel["dur"])
        for kernel in events
        if kernel.get("cat") == "kernel"
        and (launch := launches.get(kernel["args"]["correlation"]))
        and begin <= launch["ts"] <= end
    ]
    first = min(start for _, start, _ in kernels)
    last = max(stop for launch, _, stop in kernels if launch["name"].startswith("cudaGraphLaunch"))
    issued = sorted(e["ts"] for e in events if e["name"] == "c10d::allreduce_")
    starts = [max([at] + [stop for by, _, stop in kernels if by["ts"] < at]) for at in issued]
    return [(start - first) / 1000 for start in starts], (last - first) / 1000


def overlap(starts, backward_ms):
    early = sum(start < backward_ms for start in starts)
    times = ", ".join(f"{start:.1f}" for start in starts)
    measured = f"{times} ms into {backward_ms:.1f} ms of backward"
    return Verdict("buckets start", measured, "all but the last", 0 < early >= len(starts) - 1)


def judge(name, options, folder):
    trace = folder / f"{name}.json"
    case = replace(CASES[name], arguments=("--ddp",), after=0)
    # The step after the window is an epoch's short last one, which runs as written.
    traced = replace(case, arguments=("--ddp", "--trace", trace), after=4)
    records = [measure(case, "plain", options, True), measure(traced, "paceline", options, True)]
    print(table.measurements(records))
    if failed := [record for record in records if record["status"] != "ok"]:
        raise SystemExit(failed[0]["stderr_tail"])
    plain, paced = records
    print(f"Replayed {table.replayed(paced['regions'])}", flush=True)
    yield speed(f"{name} speed-up", speed_up(paced, plain), TARGETS[name])
    if name == "resnet1001":  # its step has one backward pass
        yield overlap(*bucket_starts(json.loads(trace.read_text())["traceEvents"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--case", action="append", choices=TARGETS, help="may be repeated (all)")
    add("--traces", type=Path, metavar="FOLDER", help="keep them there, for Perfetto")
    add("--time-limit", type=float, default=180, metavar="S", help="for each run (180)")
    parser.set_defaults(size="full", device_ids="0", replay="auto")
    parser.set_defaults(warmup=None, steps=None, after=None)
    options = parser.parse_args()
    process.exit_on_sigterm()
    host, verdicts = machine(), []
    if host["gpu"] is None:
        return "this needs a GPU"
    print(f"Measured on {host['gpu']}, torch {host['torch']}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.case or TARGETS:
            verdicts += judge(name, options, options.traces or Path(folder))
    print(f"\n{table.verdicts(verdicts)}")
    return int(not all(verdict.met for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
