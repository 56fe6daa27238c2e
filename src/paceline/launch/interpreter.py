"""Replace this process with a Python interpreter that runs the script under Paceline."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from paceline.launch import booting, startup
from paceline.launch.checks import LaunchError
from paceline.replay.settings import Settings


def become_python(arguments: Sequence[str], settings: Settings, report: str | None) -> NoReturn:
    """Run `python ARGUMENTS` with this interpreter's own options, and never return."""
    command = python_command(arguments)
    environment, restore = booting_environment()
    options = (settings.mode, settings.skip, settings.replicas, settings.tune)
    environment[startup.HANDOVER] = startup.encode(options, report, restore)
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    # Windows has no exec that keeps the process. Its console sends Ctrl-C to the child as well.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command, env=environment))


def python_command(arguments: Sequence[str]) -> list[str]:
    return [sys.executable, *_options_for_script(), *arguments]


def _options_for_script() -> list[str]:
    if sys.flags.no_site:
        raise LaunchError("cannot start under python -S; leave that option out")
    options = booting.interpreter_options(sys.orig_argv)
    if sys.flags.isolated:
        if sys.version_info < (3, 11):
            raise LaunchError("cannot start under python -I before Python 3.11; use -E -s instead")
        options += ["-s", "-P"]
    # These two would make Python ignore PYTHONPATH. `booting_environment` stands in for them.
    return [option for option in options if option not in ("-E", "-I")]


def booting_environment() -> tuple[dict[str, str], dict[str, str | None]]:
    """One in which Python loads Paceline at start-up, and the variables changed for that."""
    environment = dict(os.environ)
    restore: dict[str, str | None] = {"PYTHONPATH": environment.get("PYTHONPATH")}
    if sys.flags.ignore_environment:
        for name in os.environ:
            if name.startswith("PYTHON"):
                restore[name] = environment.pop(name)
    if _locale_was_coerced(environment):
        environment["LC_CTYPE"] = "C"
    environment["PYTHONPATH"] = booting.path_before(environment.get("PYTHONPATH"))
    return environment, restore


def _locale_was_coerced(environment: dict[str, str]) -> bool:
    """In the C locale Python turns UTF-8 mode on and overwrites LC_CTYPE (PEPs 538 and 540).

    The next interpreter must see the C locale too, or it would leave UTF-8 mode off.
    """
    asked = "utf8" in sys._xoptions or environment.get("PYTHONUTF8") or environment.get("LC_ALL")
    coerced = environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8")
    return sys.version_info < (3, 15) and bool(sys.flags.utf8_mode) and coerced and not asked
