"""One workload in one subprocess, under a time limit."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parent.parent
STDERR_LINES = 60

_running = set()
_interrupted = threading.Event()


@dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "failed" or "timed out"
    cause: str | None
    wall_s: float
    stderr_tail: str


def plain_command(workload):
    return [sys.executable, BENCHMARKS / f"{workload}.py"]


def sequential_command(workload):
    return [sys.executable, BENCHMARKS / "sequential.py", workload]


def paceline_command(workload, replay, report, replicas=None, flags=()):
    options = ["--replay", replay, "--report", report, *flags]
    options += ["--replicas", replicas] if replicas else []
    return [sys.executable, "-m", "paceline", "run", *options, BENCHMARKS / f"{workload}.py"]


def peer_command(workload, peer):
    return [sys.executable, BENCHMARKS / "peer.py", peer, workload]


def execute(command, time_limit, stdout=subprocess.DEVNULL, environment=None):
    started = time.time()
    # A file, unlike a pipe, needs no reader and is not held open by stray loader workers.
    with tempfile.TemporaryFile("w+", errors="replace") as stderr:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=os.environ | (environment or {}) | {"BENCHMARK_LAUNCHED_AT": repr(started)},
            start_new_session=True,
        )
        _running.add(process)
        try:
            code = process.wait(0 if _interrupted.is_set() else time_limit)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _kill(process)
            _running.discard(process)
        stderr.seek(0)
        lines = stderr.read().splitlines()
    if code is None:
        status, cause = "timed out", f"not finished in {time_limit:g} s"
    elif code:
        status, cause = "failed", _cause(lines, code)
    else:
        status, cause = "ok", None
    return Outcome(status, cause, time.time() - started, "\n".join(lines[-STDERR_LINES:]))


@contextlib.contextmanager
def pool(jobs):
    """Threads to call `execute` from. An interruption ends their subprocesses too."""
    with ThreadPoolExecutor(jobs) as executor:
        _interrupted.clear()
        try:
            yield executor
        except BaseException:
            _interrupted.set()
            executor.shutdown(wait=False, cancel_futures=True)
            for process in list(_running):
                _kill(process)
            raise


def exit_on_sigterm():
    """Unwind on SIGTERM as on Ctrl-C, so that no workload is left holding the GPU."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))


def _kill(process):
    """End the whole group: loader workers and compiler pools can outlive their parent."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _cause(lines, code):
    if code < 0:
        return f"killed by signal {-code}"
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception|Failed)\b", line)]
    return (errors or lines or [f"exit status {code}"])[-1].strip()[:300]
