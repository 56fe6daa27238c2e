"""Mistakes on the command line that can be caught before the script starts."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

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
    """Follow a dotted name through the files alone: importing a package would run its code."""
    top, *rest = name.split(".")
    spec = _find_top_level(top)
    for part in rest:
        if spec is not None and _may_add_modules(spec):
            return
        spec = _find_inside(spec, part) if spec is not None else None
    if spec is None:
        hint = "; to run a file, leave out -m" if name.endswith(".py") else ""
        raise LaunchError(f"no module named {name!r}{hint}")
    is_package = spec.submodule_search_locations is not None
    if is_package and not _may_add_modules(spec) and _find_inside(spec, "__main__") is None:
        raise LaunchError(f"cannot run package {name!r}: it has no __main__.py")


def _find_top_level(name: str) -> ModuleSpec | None:
    if name in ("", "__main__"):
        return None
    here = [] if getattr(sys.flags, "safe_path", False) else [""]
    return PathFinder.find_spec(name, here + sys.path) or importlib.util.find_spec(name)


def _find_inside(package: ModuleSpec, name: str) -> ModuleSpec | None:
    folders = list(package.submodule_search_locations or [])
    return PathFinder.find_spec(name, folders) if name else None


def _may_add_modules(spec: ModuleSpec) -> bool:
    """If so, only running it can tell what it holds, and Python reports what is missing."""
    if not isinstance(spec.loader, SourceFileLoader):
        return True
    try:
        source = spec.loader.get_data(spec.loader.path)
    except OSError:
        return True
    return any(word in source for word in (b"__path__", b"sys.modules", b"meta_path"))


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
        with contextlib.suppress(FileNotFoundError):
            os.stat(resolved)  # a name that is too long, or a loop of links
        tempfile.TemporaryFile(dir=os.path.dirname(resolved)).close()
    except OSError as error:
        return error.strerror
    return None


def _is_standard_stream(path: str) -> bool:
    streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream is not None]
    return any(os.path.samestat(os.stat(path), os.fstat(stream.fileno())) for stream in streams)
