"""The files of `paceline plan`: JSON, and a page with scaling curves."""

import math
from collections.abc import Callable

import msgspec

from paceline.observe.record import Run
from paceline.plan.record import Plan, Row
from paceline.report import charts, html, plan_words, runs, saved, words
from paceline.report.charts import Chart, Tick

_MOST_TICKS = 12
_WIDEST_LINEAR = 100  # ratio of speeds


def save(path: str, run: Run, plan: Plan) -> None:
    """With the run, so that other questions need no new one."""
    content = {"kind": runs.PLAN_KIND, **msgspec.to_builtins(plan), "run": msgspec.to_builtins(run)}
    saved.write(path, content, packed={"run"})


def write_page(path: str, run: Run, plan: Plan) -> None:
    saved.write_text(path, html.fill("plan.html", run, plan=plan, say=plan_words, curves=curves))


def curves(rows: list[Row]) -> Chart:
    """Samples a second by GPUs, which double along the axis. Each line lies in its range."""
    y_ticks, y = _vertical(min(row.low for row in rows), max(row.high for row in rows))
    counts = sorted({row.gpus for row in rows})

    def x(gpus: int) -> float:
        return round(100 * math.log2(gpus) / math.log2(counts[-1]), 2)

    def points(pairs: list[tuple[int, float]]) -> str:
        return "L".join(f"{x(gpus)},{y(rate):.2f}" for gpus, rate in pairs)

    ranges, lines = {}, {}
    for strategy in plan_words.STRATEGIES:
        own = [row for row in rows if row.strategy == strategy]
        outline = [(row.gpus, row.high) for row in own] + [(r.gpus, r.low) for r in own[::-1]]
        ranges[f"{strategy} range"] = f"M{points(outline)}Z"
        lines[strategy] = f"M{points([(row.gpus, row.samples_per_s) for row in own])}"
    x_ticks = [Tick(x(gpus), f"{gpus:,}") for gpus in counts[:: -(-len(counts) // _MOST_TICKS)]]
    return Chart(ranges | lines, x_ticks, y_ticks, [], [], "")


def _vertical(lowest: float, highest: float) -> tuple[list[Tick], Callable[[float], float]]:
    """The ticks, and where a speed lies. Over a wide span they go by powers of ten."""
    if highest < _WIDEST_LINEAR * lowest:
        ticks, top = charts.scale(highest)
        return ticks, lambda rate: 100 * (1 - rate / top)
    first, last = math.floor(math.log10(lowest)), math.ceil(math.log10(highest))

    def place(rate: float) -> float:
        return 100 * (last - math.log10(rate)) / (last - first)

    rates = [10.0**power for power in range(first, last + 1)]
    return [Tick(place(rate), words.figure(rate)) for rate in rates], place
