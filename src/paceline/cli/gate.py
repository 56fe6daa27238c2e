"""`--fail-on`, which makes a verdict pass or fail a CI job."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from paceline.diagnose.verdict import Verdict

ANY = "any"
STATUS = 1  # of a gate that fails


def _parse(context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> frozenset[str]:
    if not given:
        return frozenset()
    import difflib

    from paceline.diagnose.verdict import IDS

    names = [name.strip() for each in given for name in each.split(",") if name.strip()]
    if not names:  # such as an unset variable, which must not open the gate
        raise click.UsageError(f"--fail-on needs ids such as input-bound,host-sync, or {ANY}")
    for name in names:
        if name != ANY and name not in IDS:
            near = difflib.get_close_matches(name.lower(), [*IDS, ANY], n=1, cutoff=0.5)
            hint = f"did you mean {near[0]}?" if near else f"use {ANY}, or: {', '.join(IDS)}"
            raise click.UsageError(f"--fail-on: no finding has the id {name!r}; {hint}")
    return frozenset(names)


option = click.option(
    "--fail-on",
    "fail_on",
    multiple=True,
    callback=_parse,
    metavar="ID,...",
    help=f"Exit with status {STATUS} if one of these is found; '{ANY}' stands for all.",
)


def failure(verdict: "Verdict", fail_on: frozenset[str]) -> str | None:
    """One line that says why the gate fails, or None if it passes."""
    from paceline.diagnose.verdict import NEED_KERNELS

    found = [each.id for each in verdict.findings if each.id in fail_on or ANY in fail_on]
    if found:
        return f"--fail-on: found {', '.join(dict.fromkeys(found))}"
    if fail_on and not verdict.phases:
        return "--fail-on: no steady step was seen, so nothing could be checked"
    unchecked = sorted(fail_on & {ANY, *NEED_KERNELS})
    if unchecked and verdict.phases[0].name in verdict.unprofiled:
        return f"--fail-on: no kernels were profiled, so {unchecked[0]!r} could not be checked"
    return None
