"""Runs a workload as written and under Paceline, and compares what the two saved."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common.results import differences
from runner import process
from runner.cases import MAIN_MODELS, WRAPPED_MODELS


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Comparison:
    differences: dict[str, float]  # the largest for each series of losses, weight and buffer
    regions: list[dict]
    not_replayed: list[str]  # the workload's main models that were never replayed
    noise: float | None  # the largest difference that `--nudge` makes in plain Python

    def beyond(self, tolerance):
        return {name: gap for name, gap in self.differences.items() if gap > tolerance}


def compare(
    workload,
    arguments,
    *,
    replay="always",
    time_limit=500,
    jobs=1,
    replicas=None,
    sequential=False,
    noise=False,
):
    """`replicas` share the first device. Their reference is nn.DataParallel, or `sequential`."""
    reference = process.sequential_command if sequential else process.plain_command
    if replicas:
        arguments = [*arguments, "--device-ids", ",".join("0" * replicas)]
    with tempfile.TemporaryDirectory() as folder:
        plain, replayed, report = (Path(folder, n) for n in ("plain.pt", "replayed.pt", "run.json"))
        ours = process.paceline_command(workload, replay, report, replicas)
        commands = {
            "plain": [*reference(workload), "--save", plain],
            "paceline": [*ours, "--save", replayed],
        }
        nudged = Path(folder, "nudged.pt")
        if noise:
            commands["nudged"] = [*reference(workload), "--nudge", "--save", nudged]
        with process.pool(jobs) as pool:
            runs = {
                name: pool.submit(process.execute, [*command, *arguments], time_limit)
                for name, command in commands.items()
            }
            for name, run in runs.items():
                outcome = run.result()
                if outcome.status != "ok":
                    raise RunFailed(
                        f"{outcome.stderr_tail}\n{workload}, {name}: "
                        f"{outcome.status}: {outcome.cause}"
                    )
        regions = json.loads(report.read_text())["regions"]
        missing = never_replayed(workload, regions, bool(replicas))
        floor = max(differences(plain, nudged).values()) if noise else None
        return Comparison(differences(plain, replayed), regions, missing, floor)


def never_replayed(workload, regions, as_replicas=False):
    wanted = MAIN_MODELS[workload]
    if as_replicas:
        wanted = WRAPPED_MODELS.get(workload, wanted)
        regions = [region for region in regions if region["kind"] == "replicas"]
    # Whole words, or a replayed GeneratorBlock would pass for its Generator.
    seen = {word for r in regions if r["replayed"] for word in re.findall(r"\w+", r["name"])}
    return [model for model in wanted if model not in seen]
