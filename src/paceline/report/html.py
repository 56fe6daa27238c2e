"""The report as one HTML file that needs no network and runs no script."""

import shlex

import jinja2
from markupsafe import Markup

from paceline import __version__
from paceline.diagnose.verdict import Verdict
from paceline.observe.record import Run
from paceline.report import charts, machine, page, saved, words
from paceline.report.terminal import printable


def write(path: str, run: Run, verdict: Verdict) -> None:
    saved.write_text(path, render(run, verdict))


def fill(template: str, run: Run, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("paceline.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    common = {"run": run, "words": words, "version": __version__}
    return environment.get_template(template).render(
        common, command=shlex.join(run.command), **values
    )


def render(run: Run, verdict: Verdict) -> str:
    grid = charts.columns(run)
    return fill(
        "report.html",
        run,
        verdict=verdict,
        page=page,
        several=words.has_several_ranks(run),
        ranks={rank.rank: rank for rank in run.ranks},
        colours=page.phase_colours(run, verdict),
        costliest_lines=page.costliest_lines(run),
        step_times=charts.step_times(grid, run.ranks),
        host_memory=charts.memory(grid, lambda column: column.host_bytes),
        gpu_memory=charts.memory(grid, lambda column: column.gpu_bytes),
        devices=[(rank, device) for rank in run.ranks for device in rank.devices],
        machines=[(each.host, machine.facts(each), machine.matrix(each)) for each in run.machines],
    )


def _visible(value: object) -> object:
    """Surrogates cannot be written as UTF-8, and direction marks would reorder a source line."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
