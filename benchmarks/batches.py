"""Check `paceline plan` against the workloads on a GPU, at batch sizes that it did not measure.

Each is planned at its own batch size. It then runs as plain Python at three times that, where the
step must be as predicted; at the largest batch predicted for a smaller card, where it must fit;
and at a quarter more, where it must not. The exit status is 1 if a target is missed.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from runner.process import BENCHMARKS, execute, exit_on_sigterm, plain_command, pool

FACTOR, TOLERANCE, BEYOND = 3, 0.1, 1.25
# The batch must fit in what a real card leaves the allocator, and fail even in the whole of it.
CARD_GIB, CONTEXT_GIB = 11, 0.5


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    steps: int  # that are timed
    warmup: int = 4
    after: int = 0  # steps after those; without any, condensenet prunes among the timed ones
    arguments: tuple[str, ...] = ()
    batches_a_step: int = 1
    multiple: int = 1  # that its batch must be


WORKLOADS = {
    each.name: each
    for each in (
        Workload("resnet1001", 64, 12),
        Workload("condensenet", 64, 100, warmup=10, after=3),
        Workload("darts", 64, 6, warmup=2),
        Workload("contragan", 64, 16, warmup=6, batches_a_step=5),
        Workload("progan", 32, 30, arguments=("--resolution", "8"), multiple=4),
        Workload("faceswap", 16, 100, warmup=10),
    )
}


def run(command, time_limit):
    outcome = execute(command, time_limit)
    if outcome.status != "ok":
        raise RuntimeError(f"{outcome.cause}\n{outcome.stderr_tail}")


def plan(workload, folder, time_limit):
    file, samples = folder / f"{workload.name}.json", workload.batch * workload.batches_a_step
    options = ["--steps", workload.steps, "--memory", CARD_GIB, "--batch", FACTOR * samples]
    script = [BENCHMARKS / f"{workload.name}.py", *workload.arguments, "--steps", 1000]
    run([sys.executable, "-m", "paceline", "plan", *options, "--json", file, *script], time_limit)
    phase = json.loads(file.read_text())["phases"][0]
    (row,) = (each for each in phase["batches"] if each["total_batch"] == FACTOR * samples)
    return {
        "observed_ms": phase["observed"]["step_ms"],
        "predicted_ms": row["step_ms"],
        "largest": phase["advice"]["largest_batch"] // workload.batches_a_step,
    }


def at_batch(workload, batch, warmup, steps, after=0):
    lengths = ["--warmup", warmup, "--steps", steps, "--after", after]
    return [*plain_command(workload.name), *workload.arguments, "--batch", batch, *lengths]


def step_ms(workload, folder, time_limit):
    file = folder / f"{workload.name}-timing.json"
    lengths = (workload.warmup, workload.steps, workload.after)
    command = at_batch(workload, FACTOR * workload.batch, *lengths)
    run([*command, "--timing", file], time_limit)
    return json.loads(file.read_text())["mean_ms"]


def fate(workload, batch, gib, time_limit):
    outcome = execute([*at_batch(workload, batch, 1, 3), "--memory", gib], time_limit)
    if outcome.status == "ok":
        return "runs"
    return "out of memory" if "out of memory" in outcome.stderr_tail else outcome.cause


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the plans and timings")
    parser.add_argument("--jobs", type=int, default=1, help="memory checks that share the card")
    parser.add_argument("--time-limit", type=float, default=300, help="seconds a process (300)")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    workloads, limit = [WORKLOADS[name] for name in options.names or WORKLOADS], options.time_limit
    exit_on_sigterm()
    is_missed, checks = False, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for workload in workloads:
            planned, true_ms = plan(workload, folder, limit), step_ms(workload, folder, limit)
            error = planned["predicted_ms"] / true_ms - 1
            is_missed |= abs(error) > TOLERANCE
            print(
                f"{workload.name}: {planned['observed_ms']:.1f} ms at batch {workload.batch}; at "
                f"{FACTOR * workload.batch}, predicted {planned['predicted_ms']:.1f} and measured "
                f"{true_ms:.1f}, {error:+.1%}{' MISSED' * (abs(error) > TOLERANCE)}",
                flush=True,
            )
            larger = math.ceil(BEYOND * planned["largest"] / workload.multiple) * workload.multiple
            checks.append((workload, planned["largest"], CARD_GIB - CONTEXT_GIB, "runs"))
            checks.append((workload, larger, CARD_GIB, "out of memory"))
    with pool(options.jobs) as executor:
        fates = executor.map(lambda check: fate(*check[:3], limit), checks)
        for (workload, batch, gib, expected), seen in zip(checks, fates, strict=True):
            is_missed |= seen != expected
            missed = " MISSED" * (seen != expected)
            print(f"{workload.name}: batch {batch} in {gib:g} GiB: {seen}{missed}", flush=True)
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
