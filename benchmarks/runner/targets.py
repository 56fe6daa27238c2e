"""The figures derived from measurements, and whether they meet Paceline's targets."""

import statistics
from dataclasses import dataclass

from runner.cases import CASES
from runner.measure import LONG, SINGLE

GIB = 2**30
MEAN_SPEED_UP, MEAN_REPLICA_SPEED_UP = 2.0, 6.0
SHARED_CARD = "0,0,0,0"  # the device ids that the replicas' targets are for
EXTRA_START_UP_S = 30


@dataclass(frozen=True)
class Verdict:
    subject: str
    measured: str
    target: str
    met: bool


def finished(records, case, variant):
    """The record of a measurement that ran to its end, or None."""
    wanted = (case, variant, "ok")
    return next((r for r in records if (r["case"], r["variant"], r["status"]) == wanted), None)


def speed_up(record, plain):
    return plain["mean_ms"] / record["mean_ms"]


def start_up_s(record):
    """The time before the window that its warm-up steps, at full speed, do not account for."""
    return record["before_window_s"] - record["warmup_steps"] * record["mean_ms"] / 1000


def extra_start_up_s(record, plain):
    return start_up_s(record) - start_up_s(plain)


def judge(records, *, timed):
    """A verdict for each target whose figures are there. Without `timed`, only those on memory."""
    verdicts, speed_ups = [], []
    for case in CASES.values():
        plain, paceline, long = (
            finished(records, case.name, v) for v in ("plain", "paceline", LONG)
        )
        if plain and paceline and timed:
            ratio = speed_up(paceline, plain)
            verdicts.append(speed(f"{case.name} speed-up", ratio, case.target))
            verdicts.append(_start_up(case.name, extra_start_up_s(paceline, plain)))
            if not case.control:
                speed_ups.append(ratio)
        if plain and paceline:
            limit = 1.3 * plain["peak_reserved_bytes"] + GIB
            verdicts.append(_memory(f"{case.name} peak memory", paceline, limit))
        if paceline and long:
            # The allocator's pools differ by a few blocks from run to run.
            limit = 1.02 * paceline["peak_reserved_bytes"] + 64 * 2**20
            verdicts.append(_memory(f"{case.name} peak memory, long run", long, limit))
    return verdicts + _mean(speed_ups, MEAN_SPEED_UP)


def judge_replicas(records):
    verdicts, speed_ups = [], []
    for case in CASES.values():
        plain, paceline, single = (
            finished(records, case.name, v) for v in ("plain", "paceline", SINGLE)
        )
        if plain and paceline and not case.control:
            speed_ups.append(speed_up(paceline, plain))
            verdicts.append(speed(f"{case.name} speed-up", speed_ups[-1], case.replica_target))
        if single and paceline and case.single_target:
            ratio = speed_up(paceline, single)
            verdicts.append(speed(f"{case.name} over no replicas", ratio, case.single_target))
    return verdicts + _mean(speed_ups, MEAN_REPLICA_SPEED_UP)


def _mean(speed_ups, least):
    if len(speed_ups) < sum(not case.control for case in CASES.values()):
        return []
    return [speed("geometric mean speed-up", statistics.geometric_mean(speed_ups), least)]


def speed(subject, ratio, least):
    return Verdict(subject, f"{ratio:.3f}x", f"at least {least:g}x", ratio >= least)


def _start_up(case, seconds):
    target, met = f"at most {EXTRA_START_UP_S} s", seconds <= EXTRA_START_UP_S
    return Verdict(f"{case} extra start-up", f"{seconds:.1f} s", target, met)


def _memory(subject, record, limit):
    peak = record["peak_reserved_bytes"]
    return Verdict(
        subject, f"{peak / GIB:.2f} GiB", f"at most {limit / GIB:.2f} GiB", peak <= limit
    )
