"""Run one script under `python` and under `paceline run`, to compare the two."""

import contextlib
import os
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

import paceline

SOURCE = str(Path(paceline.__file__).parents[1])
PATIENCE = 500  # seconds; pytest's own timeout does not reach a thread that waits for a process

# Gives the summary something to say without the cost of importing torch. It does nothing under
# plain Python.
ONE_REGION = """
import sys
if "paceline" in sys.modules:
    from paceline.replay import ledger
    entry = ledger.entry("Net", "module", False, "model.py", 7)
    entry.calls, entry.replayed, entry.backend = 10, 6, "loop"
"""
ONE_REGION_SUMMARY = (
    "paceline: replayed 1 of 1 region\n  Replayed: Net, 6 of 10 calls (loop, no graph)\n"
)

# Stands in for the engine, and prints what the launcher asks of it.
SPY = """
import sys, types
import paceline
spy = types.ModuleType("paceline.replay.patch")
spy.install = lambda s: print("install", s.mode, sorted(s.skip), sys.modules["torch"].COMPLETE)
spy.install_keras = lambda: print("install_keras", sys.modules["keras"].COMPLETE)
spy.uninstall = lambda: print("uninstall")
sys.modules[spy.__name__] = spy
quiet = types.ModuleType("paceline.parallel.patch")
quiet.install = quiet.uninstall = lambda *settings: None
sys.modules[quiet.__name__] = quiet
alone = types.ModuleType("paceline.parallel.ranks.membership")
alone.listen = alone.forget = id
sys.modules[alone.__name__] = alone
"""


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str


def write(folder: Path, name: str, *parts: str) -> Path:
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)), encoding="utf-8")
    return path


def write_stand_ins(folder: Path) -> None:
    """A `torch` and a `keras` that import at once, for use with `SPY`."""
    write(folder, "torch.py", "print('torch runs')\nCOMPLETE = True\n")
    write(folder, "keras.py", "import torch\nprint('keras runs')\nCOMPLETE = True\n")


def environment(changes: Mapping[str, str | None] | None = None) -> dict[str, str]:
    """This process's, with Paceline importable from any folder. None removes a variable."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join([SOURCE, *map(os.path.abspath, inherited)])
    merged = {**os.environ, "PYTHONPATH": path, "FORCE_COLOR": None, **(changes or {})}
    return {name: value for name, value in merged.items() if value is not None}


def python(
    folder: Path, *arguments: str, stdin: str = "", env: Mapping[str, str | None] | None = None
) -> Outcome:
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment(env),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="backslashreplace",
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin, PATIENCE)
        except BaseException:
            _kill_family(process.pid)
            raise
    return Outcome(process.returncode, stdout, stderr)


def _kill_family(pid: int) -> None:
    """Ranks are in sessions of their own, so a signal to the group would miss them."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def run(
    folder: Path, *arguments: str, stdin: str = "", env: Mapping[str, str | None] | None = None
) -> Outcome:
    return python(folder, "-m", "paceline", "run", *arguments, stdin=stdin, env=env)


def same(
    folder: Path,
    *arguments: str,
    flags: Sequence[str] = (),
    options: Sequence[str] = (),
    summary: str = "",
    stdin: str = "",
    env: Mapping[str, str | None] | None = None,
) -> Outcome:
    """Assert that nothing but `summary` tells the two apart, and return Python's outcome."""
    plain = python(folder, *flags, *arguments, stdin=stdin, env=env)
    launcher = [*flags, "-m", "paceline", "run", *options]
    paced = python(folder, *launcher, *arguments, stdin=stdin, env=env)
    assert paced.stderr == plain.stderr + summary, f"{paced.stderr}\nis not\n{plain.stderr}"
    assert paced.stdout == plain.stdout, f"{paced.stdout}\nis not\n{plain.stdout}"
    assert paced.status == plain.status, f"{paced.status} is not {plain.status}"
    return plain
