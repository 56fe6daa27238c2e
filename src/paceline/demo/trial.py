"""Run the demo's script once, in a process of its own, and collect what it measured."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path


class TrialError(Exception):
    """The script failed. It has already shown why."""


@dataclass(frozen=True)
class Trial:
    device: str
    step_ms: list[float]
    losses: list[float]
    weights: list[float]
    replayed: list[str]  # names of the regions that were replayed on most of their calls


def train(steps: int, *, under_paceline: bool) -> Trial:
    with tempfile.TemporaryDirectory(prefix="paceline-demo-") as name:
        # Outside the package, the script is a user's file like any other.
        folder = Path(name)
        shutil.copyfile(Path(__file__).with_name("train.py"), folder / "train.py")
        launcher = ["-m", "paceline", "run", "--report", "report.json"] if under_paceline else []
        command = [sys.executable, *launcher, "train.py", str(steps), "results.json"]
        if status := subprocess.call(command, cwd=folder, env=_environment()):
            how = "under paceline run" if under_paceline else "as written"
            raise TrialError(f"the demo's script failed {how}, with exit status {status}")

        results = json.loads((folder / "results.json").read_bytes())
        report = json.loads((folder / "report.json").read_bytes()) if under_paceline else {}
    regions = report.get("regions", [])
    replayed = [region["name"] for region in regions if 2 * region["replayed"] > region["calls"]]
    return Trial(**results, replayed=replayed)


def _environment() -> dict[str, str]:
    """A relative PYTHONPATH must mean the same in the script's folder as it does here."""
    environment = dict(os.environ)
    if path := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    return environment
