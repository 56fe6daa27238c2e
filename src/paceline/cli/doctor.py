"""`paceline doctor`."""

import click

from paceline.cli import gate
from paceline.cli.outputs import resolve_outputs
from paceline.cli.scripts import AFTER_DASHES, ScriptCommand, observed_command
from paceline.launch.checks import LaunchError


@click.command(cls=ScriptCommand, context_settings={"allow_interspersed_args": False})
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop after N steady steps.")
@click.option("--json", "json_path", metavar="FILE", help="Save the run and its verdict.")
@click.option("--html", "html_path", metavar="FILE", help="Write the report as one offline page.")
@click.option("--trace", "trace_path", metavar="FILE", help="Write a timeline for Perfetto.")
@gate.option
@click.option("-m", "is_module", is_flag=True, help="Run a module, as python -m does.")
@click.argument(
    "words", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE | -- COMMAND) [ARG]..."
)
@click.pass_context
def doctor(
    context: click.Context,
    steps: int | None,
    json_path: str | None,
    html_path: str | None,
    trace_path: str | None,
    fail_on: frozenset[str],
    is_module: bool,
    words: tuple[str, ...],
) -> None:
    """Say why a script is slow: cause, line, milliseconds and remedy.

    After -- comes any command that starts Python, such as torchrun or paceline run. Standard output
    and the exit status are the command's; the verdict goes to standard error.
    """
    from paceline.launch import supervisor
    from paceline.report.delivery import deliver
    from paceline.report.terminal import say

    if not words:
        raise click.UsageError(
            "nothing to observe; give a script, -m and a module, or -- a command"
        )
    given = {"--json": json_path, "--html": html_path, "--trace": trace_path}
    outputs = resolve_outputs(given, words[:1])
    try:
        command, shown = observed_command(words, is_module, context.meta[AFTER_DASHES])
        run = supervisor.observe(command, shown, steps)
    except LaunchError as error:
        raise click.UsageError(str(error)) from None
    status = run.status or 0
    verdict, is_saved = deliver(run, *map(outputs.get, given))
    if reason := gate.failure(verdict, fail_on):
        say(f"paceline: {reason}\n")
    supervisor.share_fate(status)
    context.exit(status or (gate.STATUS if reason else 0 if is_saved else 2))
