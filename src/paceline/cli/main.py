"""The `paceline` command: its verbs, and how mistakes are reported."""

from collections.abc import Sequence

import click

from paceline import __version__
from paceline.cli.compare import compare
from paceline.cli.demo import demo
from paceline.cli.doctor import doctor
from paceline.cli.hardware import hardware
from paceline.cli.plan import plan
from paceline.cli.report import report
from paceline.cli.run import run


@click.group(
    commands=[run, doctor, plan, hardware, report, compare, demo],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="paceline %(version)s")
@click.pass_context
def paceline(context: click.Context) -> None:
    """Make an unchanged PyTorch or Keras training script faster, with the same results."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help(), err=True)
        context.exit(2)


def main(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status. A mistake gets one line, not a usage page."""
    try:
        if arguments and arguments[0].endswith(".py"):
            raise click.UsageError(f"the verb is missing; try: paceline run {arguments[0]}")
        status = paceline.main(list(arguments), prog_name="paceline", standalone_mode=False)
    except click.ClickException as error:
        click.echo(f"paceline: {' '.join(error.format_message().splitlines())}", err=True)
        return error.exit_code
    except click.Abort:
        return 130
    return status if isinstance(status, int) else 0
