"""`paceline plan`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from paceline.cli.outputs import resolve_outputs, show, writing
from paceline.cli.scripts import AFTER_DASHES, ScriptCommand, observed_command
from paceline.launch.checks import LaunchError

if TYPE_CHECKING:
    from paceline.observe.record import Run
    from paceline.plan.planner import Question

_MOST_GPUS, _MOST_BATCH = 1024, 10**9


def _numbers(most: int) -> Callable[..., tuple[int, ...]]:
    def parse(context: click.Context, option: click.Parameter, text: str) -> tuple[int, ...]:
        words = [word.strip() for word in text.split(",")] if text is not None else []
        if not all(w.isdecimal() and len(w) < 12 and 1 <= int(w) <= most for w in words):
            valid = f"whole numbers from 1 to {most:,}, with commas between them"
            raise click.BadParameter(f"{text!r:.80}; valid are {valid}")
        return tuple(map(int, words))

    return parse


@click.command(cls=ScriptCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--gpus",
    default="1,2,4,8",
    callback=_numbers(_MOST_GPUS),
    metavar="N,...",
    help="Counts to predict (1,2,4,8). With --nodes, those in each machine.",
)
@click.option("--link", metavar="KIND", help="Between GPUs: pcie4, nvlink3, pcie3-nop2p, or GB/s.")
@click.option("--nodes", type=click.IntRange(1, _MOST_GPUS), metavar="N", help="Machines.")
@click.option("--network", metavar="KIND", help="Between machines: tcp25, ib400, or GB/s.")
@click.option("--hardware", metavar="FILE", help="Plan for the machine in this `hardware --json`.")
@click.option("--memory", metavar="SIZE", help="Of another card, such as 11GB.")
@click.option("--cores", type=click.IntRange(1, 10**5), metavar="N", help="Of each machine.")
@click.option(
    "--batch",
    "batches",
    callback=_numbers(_MOST_BATCH),
    metavar="N,...",
    help="Predict these batch sizes on one GPU too.",
)
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop after N steady steps.")
@click.option("--json", "json_path", metavar="FILE", help="Save the plan and its run.")
@click.option("--html", "html_path", metavar="FILE", help="Write the plan as one offline page.")
@click.option("-m", "is_module", is_flag=True, help="Run a module, as python -m does.")
@click.argument(
    "words",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="(SCRIPT | -m MODULE | -- COMMAND) [ARG]... | RUN.json",
)
@click.pass_context
def plan(
    context: click.Context,
    /,
    steps: int | None,
    json_path: str | None,
    html_path: str | None,
    is_module: bool,
    words: tuple[str, ...],
    **options: Any,
) -> None:
    """Say how many GPUs and what batch size are worth using, from a run on one.

    A script is stopped after about 30 s of steps, and its plan goes to standard error. The plan of
    a file from `plan --json` or `doctor --json` goes to standard output.
    """
    from paceline.launch import supervisor
    from paceline.plan import planner
    from paceline.plan.errors import PlanError
    from paceline.report import plans, runs, terminal
    from paceline.report.plan_text import describe

    if not words:
        raise click.UsageError("nothing to plan; give a script, or a file from `doctor --json`")
    is_saved = words[0].lower().endswith(".json") and not is_module
    if is_saved and (words[1:] or steps):
        raise click.UsageError(
            "a saved run comes last and alone, after the options, without --steps"
        )
    inputs = [words[0], *filter(None, [options["hardware"]])]
    outputs = resolve_outputs({"--json": json_path, "--html": html_path}, inputs)
    status = 0
    try:
        question = _question(**options)
        if is_saved:
            run = runs.load(words[0])
        else:
            run = _observe(words, is_module, context.meta[AFTER_DASHES], steps)
            status = run.status or 0
        made = planner.plan(run, question)
    except (PlanError, LaunchError, runs.RunFileError) as error:
        if not status:
            raise click.UsageError(terminal.printable(str(error))) from None
        terminal.say(f"paceline: {terminal.printable(str(error))}\n")
    else:
        try:
            for option, write in (("--json", plans.save), ("--html", plans.write_page)):
                if path := outputs.get(option):
                    with writing(path):
                        write(path, run, made)
        finally:
            stream, put = (sys.stdout, show) if is_saved else (sys.stderr, terminal.say)
            put(terminal.render(describe(made), stream))
    supervisor.share_fate(status)
    context.exit(status)


def _question(
    link: str | None, network: str | None, memory: str | None, hardware: str | None, **counts: Any
) -> "Question":
    from paceline.plan import links, planner
    from paceline.plan.memory import parse as parse_size
    from paceline.report import runs

    return planner.Question(
        link=None if link is None else links.parse(link),
        network=None if network is None else links.parse(network, "network"),
        memory_bytes=None if memory is None else parse_size(memory),
        machine=None if hardware is None else runs.load_machine(hardware),
        **counts,
    )


def _observe(
    words: tuple[str, ...], is_module: bool, after_dashes: bool, steps: int | None
) -> "Run":
    from paceline.launch import supervisor

    command, shown = observed_command(words, is_module, after_dashes)
    return supervisor.observe(command, shown, steps, sizes=True, one_gpu=command != list(words))
