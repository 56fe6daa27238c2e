"""`paceline demo`."""

import sys

import click


@click.command()
@click.option(
    "--steps",
    type=click.IntRange(min=50),
    metavar="N",
    default=400,
    show_default=True,
    help="Training steps in each of the two runs.",
)
@click.pass_context
def demo(context: click.Context, steps: int) -> None:
    """Train a small model with and without Paceline, and compare.

    Uses the GPU if there is one. The exit status is 1 if the results differ.
    """
    # Imported here so that `paceline run` does not wait for Rich to load.
    from paceline.demo import trial, verdict
    from paceline.report.terminal import render

    try:
        click.echo(f"Training {steps} steps as written ...", err=True)
        plain = trial.train(steps, under_paceline=False)
        click.echo("Training the same script under paceline run ...", err=True)
        paced = trial.train(steps, under_paceline=True)
    except trial.TrialError as error:
        raise click.ClickException(str(error)) from None
    click.echo(render(verdict.describe(plain, paced), sys.stdout), nl=False)
    context.exit(0 if verdict.results_match(plain, paced) else 1)
