"""What a record read from a file must satisfy, beyond its types, before it is diagnosed."""

from collections.abc import Iterator
from dataclasses import is_dataclass

from paceline.observe.record import Rank, Run

_LARGEST = 2**64  # above any count, size or time, and far below where products overflow
_SMALLEST = 1e-30  # likewise for quotients
_ROUNDING = 1e-6  # by which a difference of two equal times may fall below zero
_SIGNED = frozenset({"status", "prints", "machines"})


def problems(run: Run) -> Iterator[str]:
    """Each names its place in the file."""
    yield from _numbers(run, "run", signed=False)
    seen: set[int] = set()
    for at, rank in enumerate(run.ranks):
        if rank.rank in seen:
            yield f"rank {rank.rank} appears twice"
        seen.add(rank.rank)
        yield from (f"run.ranks[{at}].{problem}" for problem in _of_rank(rank))


def _numbers(value: object, path: str, signed: bool) -> Iterator[str]:
    if isinstance(value, int | float):
        if value and not _SMALLEST < abs(value) <= _LARGEST:  # NaN fails both comparisons
            yield f"{path} is out of range"
        elif value < -_ROUNDING and not signed:
            yield f"{path} is negative"
    elif isinstance(value, list | tuple):
        for at, each in enumerate(value):
            yield from _numbers(each, f"{path}[{at}]", signed)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _numbers(key, f"a key of {path}", signed)
            yield from _numbers(each, f"{path}[{key!r:.60}]", signed)
    elif is_dataclass(value):
        for name, each in vars(value).items():
            if not isinstance(each, str | None):
                yield from _numbers(each, f"{path}.{name}", signed or name in _SIGNED)


def _of_rank(rank: Rank) -> Iterator[str]:
    if rank.rank >= rank.world:
        yield f"rank is {rank.rank} in a world of {rank.world}"
    for at, phase in enumerate(rank.phases):
        if phase.steady_steps and phase.steady_ms <= 0:
            yield f"phases[{at}] has steady steps that took no time"
        if phase.window is not None and not phase.window.steps:
            yield f"phases[{at}].window has no steps"
        if phase.sizing is not None and not all(each.scale for each in phase.sizing.trials):
            yield f"phases[{at}].sizing has a trial without samples"
    for at, each in enumerate(rank.bins):
        if each.phase >= len(rank.phases):
            yield f"bins[{at}].phase is {each.phase}, and there is no such phase"
        if not each.steps:
            yield f"bins[{at}] has no steps"
