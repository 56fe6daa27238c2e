"""Time the framework examples as written and under Paceline, or compare their weights.

The exit status is 1 if a run failed, a target was missed, weights differ or nothing was replayed.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common.options import positive
from common.results import differences
from runner import process, table
from runner.measure import machine
from runner.targets import Verdict, speed

EXAMPLES = process.BENCHMARKS.parent / "examples"


@dataclass(frozen=True)
class Example:
    script: str
    model: str  # the class that must be replayed
    target: float
    arguments: tuple[str, ...] = ()


BERT = "BertForSequenceClassification"
CASES = {
    "lightning": Example("with_lightning.py", "ResNet18", 1.5),
    "transformers": Example("with_transformers.py", BERT, 1.5),
    "transformers-bf16": Example("with_transformers.py", BERT, 1.5, ("--precision", "bf16")),
    "transformers-varying": Example("with_transformers.py", BERT, 0.97, ("--lengths", "varying")),
    "accelerate": Example("with_accelerate.py", "VisionTransformer", 0.97),
    "keras": Example("with_keras.py", "Functional", 0.97),
}


def run(example, launcher, arguments, time_limit):
    """The milliseconds a step that it prints."""
    command = [sys.executable, *launcher, EXAMPLES / example.script, *example.arguments, *arguments]
    with tempfile.TemporaryFile("w+") as stdout:
        outcome = process.execute(command, time_limit, stdout)
        if outcome.status != "ok":
            raise SystemExit(f"{outcome.stderr_tail}\n{example.script}: {outcome.cause}")
        stdout.seek(0)
        return float(re.findall(r"([\d.]+) ms a step", stdout.read())[-1])


def judge(name, options, arguments, folder):
    example, report = CASES[name], folder / "report.json"
    files = [folder / "plain.pt", folder / "paced.pt"]
    launchers = [[], ["-m", "paceline", "run", "--replay", options.replay, "--report", report]]
    times = [
        run(example, launcher, arguments + ["--save", file] * options.same, options.time_limit)
        for _ in range(options.repeats)
        for launcher, file in zip(launchers, files, strict=True)
    ]
    plain_ms, paced_ms = statistics.median(times[::2]), statistics.median(times[1::2])
    regions = json.loads(report.read_text())["regions"]
    print(f"{name}: {times[::2]} -> {times[1::2]} ms a step; {table.replayed(regions)}", flush=True)
    replays = sum(region["replayed"] for region in regions if region["name"] == example.model)
    yield Verdict(f"{name} replays", str(replays), "some", replays > 0)
    if options.same:
        gap = max(differences(*files).values())
        yield Verdict(f"{name} largest difference", f"{gap:.3g}", "none", gap == 0)
    else:
        yield speed(f"{name} speed-up", plain_ms / paced_ms, example.target)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other options go to the examples.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--case", action="append", choices=CASES, help="may be repeated (all)")
    add("--repeats", type=positive, default=1, help="pairs of runs, whose medians count (1)")
    add("--same", action="store_true", help="compare weights, with deterministic kernels")
    add("--replay", choices=("auto", "always"), default="auto", help="Paceline's mode")
    add("--time-limit", type=float, default=180, metavar="S", help="for each run (180)")
    options, arguments = parser.parse_known_args()
    process.exit_on_sigterm()
    host, verdicts = machine(), []
    print(f"Measured on {host['gpu'] or 'the CPU'}, torch {host['torch']}", flush=True)
    for name in options.case or CASES:
        with tempfile.TemporaryDirectory() as folder:
            verdicts += judge(name, options, arguments, Path(folder))
    print(f"\n{table.verdicts(verdicts)}")
    return int(not all(verdict.met for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
