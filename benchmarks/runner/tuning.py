"""What a run with `--tune` needs: its options, its time, and caches of its own."""

import contextlib
import tempfile
from pathlib import Path

FIRST_TUNING_S = 180
CACHES = {
    "PACELINE_CACHE": "choices",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
}


def flags(budget):
    return ["--tune"] if budget is None else ["--tune", "--tune-budget", f"{budget:g}"]


def allowance_s(budget):
    """What to add to a run's time limit."""
    return max(FIRST_TUNING_S, budget or 0)


@contextlib.contextmanager
def folder(kept):
    """The home of every case's caches: `kept`, or else a temporary folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        yield Path(kept or temporary).resolve()


def environment(home, case):
    """Cases share nothing, or one would find kernels that another had compiled."""
    return {variable: str(home / case.name / name) for variable, name in CACHES.items()}
