"""The geometry of the page's charts over a run's steps. Positions are percentages of the plot."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.diagnose.views import phase_names
from paceline.observe.record import Rank, Run
from paceline.report import words

_MOST_COLUMNS = 300
_HEADROOM = 4  # times the usual step, above which a step is drawn off the scale


@dataclass
class Column:
    """Consecutive steps, over all ranks."""

    first: int
    end: int
    steps: int = 0
    ms: float = 0.0
    worst_ms: float = 0.0
    host_bytes: int = 0  # of the rank with most; 0 where none was read
    gpu_bytes: int = 0
    phase: str = ""


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Band:
    start: float
    width: float
    label: str


@dataclass(frozen=True)
class Chart:
    lines: dict[str, str]  # SVG paths, by name
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bands: list[Band]  # the phases
    clipped: list[Tick]  # what lies above the scale
    caption: str


def columns(run: Run) -> list[Column]:
    """Ranks may have bins of different widths, so all are spread over one grid."""
    ranks = [rank for rank in run.ranks if rank.bins]
    if not ranks:
        return []
    total = max(each.first + each.steps for rank in ranks for each in rank.bins)
    usual = max(sorted(each.steps for each in rank.bins)[len(rank.bins) // 2] for rank in ranks)
    width = max(1, usual) * -(-total // (max(1, usual) * _MOST_COLUMNS))
    grid = [Column(first, min(first + width, total)) for first in range(0, total, width)]
    for rank in ranks:
        names = phase_names(rank)
        for each in rank.bins:
            end = each.first + each.steps
            for column in grid[each.first // width : -(-end // width)]:
                shared = min(end, column.end) - max(each.first, column.first)
                column.steps += shared
                column.ms += each.ms * shared / (each.steps or 1)
                column.worst_ms = max(column.worst_ms, each.worst_ms)
                column.host_bytes = max(column.host_bytes, each.host_bytes)
                column.gpu_bytes = max(column.gpu_bytes, each.gpu_bytes)
                column.phase = column.phase or names[each.phase]
    return [column for column in grid if column.steps]


def step_times(grid: Sequence[Column], ranks: Sequence[Rank]) -> Chart | None:
    """The scale follows the steady steps: warm-up can take a thousand times as long."""
    if not grid:
        return None
    means = [column.ms / column.steps for column in grid]
    worsts = [column.worst_ms for column in grid]
    steady = [p.steady_ms / p.steady_steps for r in ranks for p in r.phases if p.steady_steps]
    usual = max(steady or means)
    y_ticks, top = scale(max(ms for ms in [usual, *means, *worsts] if ms <= _HEADROOM * usual))
    over = [column for column in grid if column.worst_ms > top]
    clipped = [
        Tick(_x(grid, (c.first + c.end) / 2), f"{words.duration(c.worst_ms / 1000)} {_steps(c)}")
        for c in over
    ]
    caption = ""
    if over:
        slowest = max(over, key=lambda column: column.worst_ms)
        caption = (
            "Triangles mark steps above the scale; the slowest took"
            f" {words.duration(slowest.worst_ms / 1000)}, {_steps(slowest)}."
        )
    lines = {"worst": _path(grid, worsts, top), "mean": _path(grid, means, top)}
    return Chart(lines, _x_ticks(grid), y_ticks, _bands(grid), clipped, caption)


def memory(grid: Sequence[Column], read: Callable[[Column], int]) -> Chart | None:
    seen = [amount for amount in map(read, grid) if amount]
    if not seen:
        return None
    unit, name = (2**30, "GiB") if max(seen) >= 2**30 else (2**20, "MiB")
    y_ticks, top = scale(max(seen) / unit)
    line = _path(grid, [read(column) / unit or None for column in grid], top)
    caption = f"{name}, by step number. It ended at {words.size(seen[-1])}."
    return Chart({"mean": line}, _x_ticks(grid), y_ticks, [], [], caption)


def _steps(column: Column) -> str:
    if column.end - column.first == 1:
        return f"at step {column.first:,}"
    return f"in steps {column.first:,} to {column.end - 1:,}"


def _x(grid: Sequence[Column], step: float) -> float:
    return round(100 * step / grid[-1].end, 2)


def _path(grid: Sequence[Column], values: Sequence[float | None], top: float) -> str:
    """Level across each column, so that a single step shows too."""
    levels = [
        f"{_x(grid, column.first)},{100 * (1 - min(value / top, 1)):.2f}H{_x(grid, column.end)}"
        for column, value in zip(grid, values, strict=True)
        if value is not None
    ]
    return "M" + "L".join(levels)


def _interval(span: float) -> float:
    """A round distance between ticks, of which at most five cover `span`."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if 5 * power * factor >= span)


def scale(highest: float) -> tuple[list[Tick], float]:
    span = max(1.05 * highest, 0.005)
    interval = _interval(span)
    ticks = math.ceil(span / interval)
    labelled = [Tick(100 * (1 - n / ticks), words.figure(n * interval)) for n in range(ticks + 1)]
    return labelled, ticks * interval


def _x_ticks(grid: Sequence[Column]) -> list[Tick]:
    interval = max(1, round(_interval(grid[-1].end)))
    return [Tick(_x(grid, step), _short(step)) for step in range(0, grid[-1].end, interval)]


def _short(step: int) -> str:
    if step >= 10**6:
        return f"{step / 10**6:g}M"
    return f"{step / 1000:g}k" if step >= 1000 else str(step)


def _bands(grid: Sequence[Column]) -> list[Band]:
    bands = []
    for phase, group in itertools.groupby(grid, key=lambda column: column.phase):
        spanned = list(group)
        start, end = _x(grid, spanned[0].first), _x(grid, spanned[-1].end)
        bands.append(Band(start, round(end - start, 2), phase))
    return bands
