"""What the verbs that start a script share."""

import os
import shutil
from collections.abc import Sequence

import click

from paceline.launch import checks
from paceline.launch.checks import LaunchError
from paceline.launch.interpreter import python_command

AFTER_DASHES = "after_dashes"  # in the context's `meta`: whether `--` ended the options


class ScriptCommand(click.Command):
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
        ctx.meta[AFTER_DASHES] = args[at : at + 1] == ["--"]
        if at < len(args) and args[at].startswith("-m") and args[at] != "-m":
            args = [*args[:at], "-m", args[at][2:], *args[at + 1 :]]
        return super().parse_args(ctx, args)


def python_arguments(words: Sequence[str], is_module: bool) -> list[str]:
    """What to give Python, once the script or module is known to exist."""
    target = words[0]
    if is_module:
        checks.check_module(target)
        return ["-m", *words]
    checks.check_script(target)
    return ["--", *words] if target.startswith("-") and target != "-" else [*words]


def observed_command(
    words: Sequence[str], is_module: bool, after_dashes: bool
) -> tuple[list[str], list[str]]:
    """What to start, and how a report shows it."""
    name = words[0]
    is_program = not name.endswith(".py") and shutil.which(name) is not None
    if not is_module and is_program and (after_dashes or not os.path.exists(name)):
        return list(words), list(words)
    if after_dashes and not os.path.exists(name):
        raise LaunchError(f"command {name!r} was not found")
    if after_dashes and os.path.isfile(name) and not name.endswith(".py"):
        raise LaunchError(f"cannot run {name!r}: it is not executable, or needs ./ before its name")
    shown = ["python", *["-m"] * is_module, *words]
    return python_command(python_arguments(words, is_module)), shown
