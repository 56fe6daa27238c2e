"""When the script ends: write the report and print the summary, leaving its exit status alone."""

from __future__ import annotations

import atexit
import os
import sys

from paceline.launch import gathering
from paceline.launch.shadowing import OwnImports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from paceline.launch.relay import Tally

_owner: int | None = None  # the process that will speak; a forked child inherits exit handlers
_under_run = False
_report: str | None = None


def expect() -> None:
    """Print the summary when this process exits."""
    global _owner
    if _owner is None:
        _owner = os.getpid()
        gathering.host()
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)


def expect_from_run(report: str | None) -> None:
    global _under_run, _report
    _under_run, _report = True, report
    expect()


def summarize_early() -> None:
    """Print the summary now and not at exit, unless `paceline run` is in charge of it."""
    global _owner
    if _under_run or _owner is None:
        return
    tally = gathering.take() if _owner == os.getpid() else None
    if tally is not None and tally.entries and sys.stderr is not None:
        sys.stderr.write(_summary(tally, sys.stderr))
    _owner = None  # the exit handler stays, to clear up after ranks that are still starting


def _at_exit() -> None:
    interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1")
    try:
        if _owner not in (None, os.getpid()) or (_report is None and gathering.is_empty()):
            return
        tally = gathering.take()
        if tally is None or _owner is None:
            return
        if _report is not None:
            _write_report(_report, tally)
        if tally.entries:
            _say(_summary(tally, sys.__stderr__))
    finally:
        if interrupted:
            _keep_dying_by_sigint()


def _summary(tally: Tally, stream: object) -> str:
    with OwnImports():
        import random

        state = random.getstate()  # Rich draws from the script's generator
        try:
            from paceline.report import replicas, summary, terminal

            lines = [*summary.summarize(tally.entries), *replicas.summarize(tally.replicas)]
            return terminal.render(lines, stream)
        finally:
            random.setstate(state)


def _write_report(path: str, tally: Tally) -> None:
    with OwnImports():
        from paceline.report import saved

        try:
            saved.write_regions(path, tally.entries, tally.replicas)
        except OSError as error:
            _say(f"paceline: cannot write report {path!r}: {error.strerror}\n")


def _say(text: str) -> None:
    """Write to the real stderr: `sys.stderr` may be the script's log, or closed by now.

    Bytes left in a stream's buffer by a failed write would turn the exit status into 120.
    """
    stream = sys.__stderr__
    if stream is None:
        return
    for earlier in (sys.__stdout__, stream):
        try:
            if earlier is not None:
                earlier.flush()
        except (OSError, ValueError):
            pass
    try:
        with open(2, "wb", closefd=False) as raw:
            raw.write(text.encode(stream.encoding, "backslashreplace"))
    except (OSError, ValueError):
        pass


def _keep_dying_by_sigint() -> None:
    """CPython ends by SIGINT if the last source text it ran raised KeyboardInterrupt.

    Defining a dataclass or a named tuple runs source text, so the imports above made it forget.
    """
    try:  # noqa: SIM105
        exec("raise KeyboardInterrupt")
    except KeyboardInterrupt:
        pass
