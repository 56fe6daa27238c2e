"""The figures that this process speaks for: its own, and those of the ranks that it started."""

from __future__ import annotations

import atexit
import os
import sys

from paceline.launch import ranks
from paceline.launch.shadowing import OwnImports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from paceline.launch.relay import Tally

    Home = tuple[str, int]

# The folder in which ranks leave their figures, and the process that collects them. The first rank
# makes the folder. Children inherit this.
home: Home | None = None
_relayer: int | None = None  # this process, if it is such a rank
_inherited: list[object] = []  # freeing it in a fork could touch the parent's CUDA context


def host() -> None:
    """Collect from the ranks that this process starts, unless one that started it does."""
    # A forked worker runs no exit handlers, so it would never remove the folder.
    if home is None and not _is_worker():
        given = [os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP")]
        usable = (each for each in given if each and os.access(each, os.W_OK | os.X_OK))
        parent = os.path.abspath(next(usable, "/tmp"))
        settle((os.path.join(parent, f"paceline-ranks-{os.urandom(12).hex()}"), os.getpid()))


def settle(given: Home | None) -> None:
    global home
    if home is None and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disown_figures)
    home = given


def joined(rank: int) -> None:
    """This process has joined a group. If the script started it, the script speaks for it."""
    global _relayer
    ranks.joined = rank
    if home is None or home[1] == os.getpid():
        return
    with OwnImports():
        from paceline.launch import relay

    relay.arrive(home[0], rank)
    if _relayer != os.getpid():
        _relayer = os.getpid()
        if _is_worker():  # a forked one runs only these
            sys.modules["multiprocessing.util"].Finalize(None, _leave, exitpriority=0)
        else:
            atexit.unregister(_leave)  # a fork inherits its parent's
            atexit.register(_leave)


def take() -> Tally | None:
    """None if it is for another process to speak. The ranks' figures can be taken only once."""
    with OwnImports():
        from paceline.launch import relay

    started, tally = set[int](), relay.Tally()
    if home is not None and home[1] == os.getpid():
        started, tally = relay.collect(home[0])
    # A spawned worker imports the script again, with any `enable()` at its top.
    if os.getpid() == _relayer or _is_worker():
        return None
    # One that only starts ranks is the first if they include rank 0, whatever its environment says.
    is_first = ranks.is_first_rank() and (ranks.joined is not None or not started)
    if not is_first and 0 not in started:
        return None
    tally.add(_own())
    return tally


def is_empty() -> bool:
    """Whether there is nothing to take. Finding out imports nothing."""
    ledger = sys.modules.get("paceline.replay.ledger")
    return not (ledger and ledger.entries()) and not (home and os.path.isdir(home[0]))


def _leave() -> None:
    if os.getpid() == _relayer and home is not None and ranks.joined is not None:
        relay = sys.modules["paceline.launch.relay"]
        relay.leave(*home, ranks.joined, _own() if ranks.joined == 0 else relay.Tally())


def _own() -> Tally:
    with OwnImports():
        from paceline.launch.relay import Tally
        from paceline.parallel import figures
        from paceline.replay import ledger

    entries = [entry for entry in ledger.entries() if entry.calls]
    return Tally(entries, figures.collect())


def _disown_figures() -> None:
    if ledger := sys.modules.get("paceline.replay.ledger"):
        ledger.clear()
    if figures := sys.modules.get("paceline.parallel.figures"):
        _inherited.extend(figures.meters.values())
        figures.meters.clear()


def _is_worker() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return process is not None and process.parent_process() is not None
