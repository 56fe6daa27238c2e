"""How the reports of a run spell figures, places and activities."""

import contextlib
import os
from collections.abc import Sequence

from paceline.diagnose.verdict import PhaseSummary, RankSummary, Verdict
from paceline.observe.record import Activity, Run

ACTIVITIES: dict[Activity, str] = {
    "input": "waiting for batches",
    "restart": "restarting the loader",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "step": "the replayed step",
    "replicate": "copying the model",
    "communication": "communication",
    "syncbn": "synchronized batch norm",
    "checkpoint": "saving checkpoints",
    "gc": "garbage collection",
    "cleanup": "forced clean-up",
    "anomaly": "anomaly mode",
    "gpu": "waiting for the GPU",
    "script": "the script's other lines",
    "unplaced": "not placed",
}


def figure(value: float) -> str:
    """About three digits, and never an exponent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{round(value, 3):.3g}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{figure(seconds * 1000)} ms"
    if seconds < 120:
        return f"{figure(seconds)} s"
    return f"{figure(seconds / 60)} min" if seconds < 7200 else f"{figure(seconds / 3600)} h"


def size(amount: float) -> str:
    return f"{figure(amount / 2**30)} GiB" if amount >= 2**30 else f"{figure(amount / 2**20)} MiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def place(file: str | None, line: int | None) -> str:
    """`file:line`, relative to the working folder if the file is beneath it."""
    if file is None:
        return ""
    with contextlib.suppress(OSError):  # the script may have removed the folder
        file = file.removeprefix(os.getcwd() + os.sep)
    return file if line is None else f"{file}:{line}"


def has_several_ranks(run: Run) -> bool:
    """In the job, even if this file holds only one of them."""
    return len(run.ranks) > 1 or any(rank.world > 1 for rank in run.ranks)


def without_findings(run: Run, verdict: Verdict) -> str:
    """The verdict on measured steps in which no cause was found."""
    if verdict.unprofiled:
        return "cannot tell, since kernels were not profiled; the host alone shows no cause"
    was_cut_short = any(rank.ending in ("running", "failed") for rank in run.ranks)
    return "nothing to fix" + " in the steps that were seen" * was_cut_short


def batch(phase: PhaseSummary) -> str:
    if not phase.batch:
        return "unknown"
    sizes = {rank.batch for rank in phase.ranks}
    if len(phase.ranks) < 2:
        return f"{phase.batch:,}"
    if len(sizes) == 1:
        return f"{phase.batch:,} ({len(phase.ranks)} ranks x {sizes.pop():,})"
    return f"{phase.batch:,} (over {len(phase.ranks)} ranks)"


def gpu_share(ranks: Sequence[RankSummary]) -> float | None:
    """Of the step. The profiled steps are not the timed ones, so the ratio can pass 1."""
    shares = [r.gpu_ms / r.step_ms for r in ranks if r.gpu_ms is not None and r.step_ms]
    return min(1.0, sum(shares) / len(shares)) if shares else None


def mean_breakdown(phase: PhaseSummary) -> dict[Activity, float]:
    """Milliseconds a step, as the mean of the ranks, largest first."""
    means: dict[Activity, float] = {}
    for rank in phase.ranks:
        for activity, ms in rank.breakdown.items():
            means[activity] = means.get(activity, 0.0) + ms / len(phase.ranks)
    return {a: ms for a, ms in sorted(means.items(), key=lambda item: -item[1]) if ms > 0}
