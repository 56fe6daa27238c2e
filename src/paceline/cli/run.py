"""`paceline run`."""

import click

from paceline.cli.scripts import ScriptCommand, python_arguments
from paceline.launch import checks
from paceline.launch.interpreter import become_python
from paceline.replay.settings import MODES, MOST_REPLICAS, TUNE_SECONDS, Settings, tuning_budget


@click.command(cls=ScriptCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--replay",
    "mode",
    type=click.Choice(MODES),
    default="auto",
    show_default=True,
    help="auto keeps a replay only if it measures faster; always skips that check.",
)
@click.option(
    "--replicas",
    type=click.IntRange(1, MOST_REPLICAS),
    metavar="N",
    help="Run every DataParallel as N replicas, sharing devices or the CPU if need be.",
)
@click.option(
    "--tune",
    is_flag=True,
    help="Also try other kernels for the same mathematics. Last bits may change.",
)
@click.option(
    "--tune-budget",
    type=float,
    metavar="SECONDS",
    help=f"The time that --tune may take.  [default: {TUNE_SECONDS:.0f}]",
)
@click.option(
    "--skip",
    multiple=True,
    metavar="NAME",
    help="Run this class or function as written. May be repeated.",
)
@click.option("--report", metavar="FILE", help="Save what happened to each region, as JSON.")
# A flag, so that the module's name ends the options just as a script's name does.
@click.option("-m", "is_module", is_flag=True, help="Run a module, as python -m does.")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE) [ARG]...")
def run(
    mode: str,
    replicas: int | None,
    tune: bool,
    tune_budget: float | None,
    skip: tuple[str, ...],
    report: str | None,
    is_module: bool,
    words: tuple[str, ...],
) -> None:
    """Run a script as python would, only faster.

    Options end at the script's name. Standard output and the exit status are the script's; a
    summary goes to standard error at exit.
    """
    if not words:
        raise click.UsageError("nothing to run; give a script, or -m and a module")
    try:
        settings = Settings(mode, frozenset(skip), replicas, tuning_budget(tune, tune_budget))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        arguments = python_arguments(words, is_module)
        if report is not None:
            report = checks.resolve_report(report, None if is_module else words[0])
        become_python(arguments, settings, report)
    except checks.LaunchError as error:
        raise click.UsageError(str(error)) from None
