"""Ranks that a script starts leave their figures in a folder, for the script's own summary."""

import contextlib
import dataclasses
import json
import os
import shutil
import time
from dataclasses import dataclass, field

from paceline.parallel.figures import Figures
from paceline.replay.ledger import Entry
from paceline.report import saved


@dataclass
class Tally:
    """The figures of one process, or of several taken together."""

    entries: list[Entry] = field(default_factory=list)
    replicas: list[Figures] = field(default_factory=list)

    def add(self, later: "Tally") -> None:
        """A region has one entry, however many jobs the script ran."""
        known = {_identity(entry): entry for entry in self.entries}
        for entry in later.entries:
            if earlier := known.get(_identity(entry)):
                _add(earlier, entry)
            else:
                self.entries.append(dataclasses.replace(entry))
        self.replicas = list({e.name: e for e in (*self.replicas, *later.replicas)}.values())


def arrive(folder: str, rank: int) -> None:
    """This tells the script whether rank 0 is on its machine, even if that rank is killed."""
    with contextlib.suppress(OSError):
        os.mkdir(folder, 0o700)
    _write(folder, rank, Tally())


def leave(folder: str, script: int, rank: int, tally: Tally) -> None:
    if not _is_running(script):
        _remove(folder)
    elif tally.entries:
        _write(folder, rank, tally)


def collect(folder: str) -> tuple[set[int], Tally]:
    """The ranks that arrived, and what they left. The folder is removed."""
    ranks, tally = set(), Tally()
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder)) if _is_ours(folder) else []
        for name in (name for name in names if name.endswith(".json")):
            with open(os.path.join(folder, name), encoding="utf-8") as file:
                left = json.load(file)
            ranks.add(left["rank"])
            entries = [Entry(**fields) for fields in left["entries"]]
            tally.add(Tally(entries, [Figures(**fields) for fields in left["replicas"]]))
    _remove(folder)
    return ranks, tally


def _identity(entry: Entry) -> tuple[object, ...]:
    return entry.name, entry.kind, entry.nested, entry.file, entry.line


def _add(earlier: Entry, later: Entry) -> None:
    earlier.calls += later.calls
    earlier.replayed += later.replayed
    earlier.setup_s += later.setup_s
    earlier.reason = later.reason or earlier.reason
    earlier.backend = later.backend or earlier.backend
    if later.replay_ms is not None:
        earlier.plain_ms, earlier.replay_ms = later.plain_ms, later.replay_ms


def _write(folder: str, rank: int, tally: Tally) -> None:
    """Nothing is written if the script is ending, and has taken the folder away."""
    with contextlib.suppress(OSError):
        if _is_ours(folder):
            path = os.path.join(folder, f"{time.time_ns()}-{os.getpid()}.json")
            saved.write(path, {"rank": rank, **dataclasses.asdict(tally)})


def _remove(folder: str) -> None:
    with contextlib.suppress(OSError):
        if _is_ours(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _is_ours(folder: str) -> bool:
    return not hasattr(os, "getuid") or os.lstat(folder).st_uid == os.getuid()


def _is_running(process: int) -> bool:
    if os.name != "posix":  # on Windows, `os.kill` would do as it says
        return True
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
