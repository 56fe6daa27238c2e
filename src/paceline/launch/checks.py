"""Mistakes on the command line that can be caught before the script starts."""

import importlib.util
import os
import sys
import tempfile
from importlib.machinery import PathFinder

from paceline.launch.ranks import is_first_rank


class LaunchError(Exception):
    """The script cannot be started. The message is one line, for the user."""


def check_script(path: str) -> None:
    if path == "-":
        return
    # Not opened here: it may be a pipe, which can be read only once.
    try:
        os.stat(path)
    except OSError as error:
        raise LaunchError(f"cannot open script {path!r}: {error.strerror}") from None
    if not os.access(path, os.R_OK):
        raise LaunchError(f"cannot open script {path!r}: Permission denied")
    if os.path.isdir(path) and PathFinder.find_spec("__main__", [path]) is None:
        raise LaunchError(f"cannot run folder {path!r}: it has no __main__.py")


def check_module(name: str) -> None:
    """Look for the top-level name only: finding a submodule would run its package's code."""
    top = name.partition(".")[0]
    safe_path = getattr(sys.flags, "safe_path", False)
    if top and not safe_path and PathFinder.find_spec(top, [os.getcwd()]):
        return
    if not top or top == "__main__" or importlib.util.find_spec(top) is None:
        hint = "; to run a file, leave out -m" if name.endswith(".py") else ""
        raise LaunchError(f"no module named {name!r}{hint}")


def resolve_report(path: str, script: str | None) -> str:
    """An absolute path that can be written, wherever the script moves the working directory."""
    resolved = os.path.realpath(path)
    # Other ranks write nothing, and may be on machines that lack the folder.
    if is_first_rank() and (problem := _report_problem(path, resolved, script)):
        raise LaunchError(f"cannot write report {path!r}: {problem}")
    return resolved


def _report_problem(path: str, resolved: str, script: str | None) -> str | None:
    if os.path.isdir(resolved) or path.endswith(os.sep):
        return "give a file name, not a folder"
    # `--report train.py data.csv` lacks the report's name, and would destroy the script.
    if resolved.endswith(".py") or (script and resolved == os.path.realpath(script)):
        return "that would overwrite a script; give a name such as report.json"
    if os.path.exists(path):
        if not os.path.isfile(path) or _is_standard_stream(path):
            return "give a regular file that is not the script's output"
        if not os.access(path, os.W_OK):
            return "Permission denied"
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(resolved)).close()
    except OSError as error:
        return error.strerror
    return None


def _is_standard_stream(path: str) -> bool:
    streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream is not None]
    return any(os.path.samestat(os.stat(path), os.fstat(stream.fileno())) for stream in streams)
