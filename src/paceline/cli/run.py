"""`paceline run`."""

import click

from paceline.launch import checks
from paceline.launch.interpreter import become_python
from paceline.replay.settings import MODES, MOST_REPLICAS, Settings


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept `-mMODULE` for `-m MODULE`, as Python does."""
        valued = {
            name
            for parameter in self.params
            if isinstance(parameter, click.Option) and not parameter.is_flag
            for name in parameter.opts
        }
        at = 0
        while at < len(args) and args[at].startswith("--") and args[at] != "--":
            at += 2 if args[at] in valued else 1
        if at < len(args) and args[at].startswith("-m") and args[at] != "-m":
            args = [*args[:at], "-m", args[at][2:], *args[at + 1 :]]
        return super().parse_args(ctx, args)


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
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
    target = words[0]
    try:
        if is_module:
            checks.check_module(target)
            arguments = ["-m", *words]
        else:
            checks.check_script(target)
            arguments = ["--", *words] if target.startswith("-") and target != "-" else [*words]
        if report is not None:
            report = checks.resolve_report(report, None if is_module else target)
        become_python(arguments, Settings(mode, frozenset(skip), replicas), report)
    except checks.LaunchError as error:
        raise click.UsageError(str(error)) from None
