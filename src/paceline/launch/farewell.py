"""When the script ends: write the report and print the summary, leaving its exit status alone."""

from __future__ import annotations

import atexit
import os
import sys

from paceline.launch import ranks
from paceline.launch.shadowing import OwnImports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from paceline.parallel.figures import Figures
    from paceline.replay.ledger import Entry

_owner: int | None = None  # the process that will speak; a forked child inherits exit handlers
_under_run = False
_report: str | None = None
# For the ranks that the script starts. The first of them makes it.
folder = os.path.abspath(
    os.path.join(os.environ.get("TMPDIR") or "/tmp", f"paceline-ranks-{os.urandom(12).hex()}")
)
_relayer: int | None = None  # this process, if it is such a rank


def expect() -> None:
    """Print the summary when this process exits."""
    global _owner
    if _owner is None:
        _owner = os.getpid()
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
    if (entries := _to_tell()) and sys.stderr is not None:
        sys.stderr.write(_summary(entries, sys.stderr))
    _owner = None
    atexit.unregister(_at_exit)


def relay_as(rank: int) -> None:
    """This process is a rank that the script started, which will speak for it."""
    global _relayer
    with OwnImports():
        from paceline.launch import relay

    def leave() -> None:
        if os.getpid() == _relayer:
            relay.leave(folder, rank, _entries())

    relay.arrive(folder, rank)
    if rank == 0 and _relayer != os.getpid():
        atexit.register(leave)
        if util := sys.modules.get("multiprocessing.util"):  # a forked worker runs only these
            util.Finalize(None, leave, exitpriority=0)
    _relayer = os.getpid()


def _at_exit() -> None:
    interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1")
    try:
        entries = _to_tell()
        if _report is not None and entries is not None:
            _write_report(_report, entries)
        if entries:
            _say(_summary(entries, sys.__stderr__))
    finally:
        if interrupted:
            _keep_dying_by_sigint()


def _to_tell() -> list[Entry] | None:
    """None if it is for another process to speak."""
    # A spawned worker imports the script again, with any `enable()` at its top.
    process = sys.modules.get("multiprocessing.process")
    is_worker = process is not None and process.parent_process() is not None
    if os.getpid() != _owner or os.getpid() == _relayer or is_worker:
        return None
    started: set[int] = set()
    theirs: list[Entry] = []
    if os.path.isdir(folder):
        with OwnImports():
            from paceline.launch import relay

            started, theirs = relay.collect(folder)
    is_first = ranks.is_first_rank() and (ranks.joined is not None or not started)
    return [*theirs, *_entries()] if is_first or 0 in started else None


def _entries() -> list[Entry]:
    ledger = sys.modules.get("paceline.replay.ledger")
    return [entry for entry in ledger.entries() if entry.calls] if ledger else []


def _figures() -> list[Figures]:
    figures = sys.modules.get("paceline.parallel.figures")
    return figures.collect() if figures else []


def _summary(entries: list[Entry], stream: object) -> str:
    with OwnImports():
        import random

        state = random.getstate()  # Rich draws from the script's generator
        try:
            from paceline.report import replicas, summary, terminal

            lines = [*summary.summarize(entries), *replicas.summarize(_figures())]
            return terminal.render(lines, stream)
        finally:
            random.setstate(state)


def _write_report(path: str, entries: list[Entry]) -> None:
    with OwnImports():
        from paceline.report import saved

        try:
            saved.write_regions(path, entries, _figures())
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
