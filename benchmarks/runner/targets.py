"""The figures derived from measurements, and whether they meet Paceline's targets."""

import statistics
from dataclasses import dataclass

from runner.cases import CASES
from runner.measure import LONG, PEERS, SINGLE, TUNE, TUNED
from runner.tuning import FIRST_TUNING_S

GIB = 2**30
MEAN_SPEED_UP, MEAN_TUNED_SPEED_UP, MEAN_REPLICA_SPEED_UP = 2.8, 3.5, 6.0
SHARED_CARD = "0,0,0,0"  # the device ids that the replicas' targets are for
EXTRA_START_UP_S = {"paceline": 30, TUNE: FIRST_TUNING_S, TUNED: 30}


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
    verdicts, speed_ups, tuned_speed_ups = [], [], []
    for case in CASES.values():
        runs = {r["variant"]: r for r in records if (r["case"], r["status"]) == (case.name, "ok")}
        plain, paceline = runs.get("plain"), runs.get("paceline")
        tuned = runs.get(TUNED) or runs.get(TUNE)
        if timed and plain and paceline:
            ratio = speed_up(paceline, plain)
            verdicts.append(speed(f"{case.name} speed-up", ratio, case.target))
            speed_ups += [] if case.control else [ratio]
        if timed and plain and tuned:
            ratio = speed_up(tuned, plain)
            verdicts.append(speed(f"{case.name} speed-up with --tune", ratio, case.tuned_target))
            tuned_speed_ups += [] if case.control else [ratio]
        if timed and tuned and (peers := [runs[name] for name in PEERS if name in runs]):
            best = min(peers, key=lambda peer: peer["mean_ms"])
            subject = f"{case.name} with --tune over {best['variant']}"
            verdicts.append(speed(subject, speed_up(tuned, best), 1))
        if timed:
            verdicts += _start_ups(case.name, runs)
        verdicts += _memories(case.name, runs)
    verdicts += _mean(speed_ups, MEAN_SPEED_UP)
    return verdicts + _mean(tuned_speed_ups, MEAN_TUNED_SPEED_UP, " with --tune")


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


def _mean(speed_ups, least, mode=""):
    if len(speed_ups) < sum(not case.control for case in CASES.values()):
        return []
    return [speed(f"geometric mean speed-up{mode}", statistics.geometric_mean(speed_ups), least)]


def speed(subject, ratio, least):
    return Verdict(subject, f"{ratio:.3f}x", f"at least {least:g}x", ratio >= least)


def _start_ups(case, runs):
    for variant, most in EXTRA_START_UP_S.items():
        if "plain" in runs and variant in runs:
            seconds = extra_start_up_s(runs[variant], runs["plain"])
            subject = _in_column(f"{case} extra start-up", variant)
            yield Verdict(subject, f"{seconds:.1f} s", f"at most {most} s", seconds <= most)


def _memories(case, runs):
    for variant in ("paceline", TUNE, TUNED, LONG):
        if "plain" in runs and variant in runs:
            limit = 1.5 * runs["plain"]["peak_reserved_bytes"] + GIB
            yield _memory(_in_column(f"{case} peak memory", variant), runs[variant], limit)
    if "paceline" in runs and LONG in runs:
        # The allocator's pools differ by a few blocks from run to run.
        limit = 1.02 * runs["paceline"]["peak_reserved_bytes"] + 64 * 2**20
        yield _memory(f"{case} memory growth, long run", runs[LONG], limit)


def _in_column(subject, variant):
    return subject if variant == "paceline" else f"{subject}, {variant}"


def _memory(subject, record, limit):
    peak = record["peak_reserved_bytes"]
    return Verdict(
        subject, f"{peak / GIB:.2f} GiB", f"at most {limit / GIB:.2f} GiB", peak <= limit
    )
