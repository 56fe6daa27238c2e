"""What happened to each region: the figures behind the exit summary and `--report`."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Entry:
    """The regions of one class or function, taken together."""

    name: str
    kind: str  # "module", "optimizer", "function" or "replicas"
    nested: bool  # tried only because a region around it was refused
    file: str | None  # the line that `reason` blames, or else the region's definition
    line: int | None
    calls: int = 0
    replayed: int = 0
    reason: str | None = None  # why calls ran as written; None if only warm-up and audits did
    backend: str | None = None  # "cuda-graph" or "loop", once a call was replayed
    plain_ms: float | None = None  # measured, a call (forward and backward) as written
    replay_ms: float | None = None  # measured, the same call replayed
    setup_s: float = 0.0  # measured, spent on recording, capture and audits
    found: bool = False  # a function that Paceline chose to try
    tuned: list[str] = field(default_factory=list)  # what `--tune` has changed

    def note_tuning(self, changes: Iterable[str]) -> None:
        self.tuned = sorted({*self.tuned, *changes})


_entries: dict[tuple[object, ...], Entry] = {}


def entry(name: str, kind: str, nested: bool, file: str | None, line: int | None) -> Entry:
    """The entry for a definition, created at its first call."""
    key = (name, kind, nested, file, line)
    if key not in _entries:
        _entries[key] = Entry(name, kind, nested, file, line)
    return _entries[key]


def entries() -> list[Entry]:
    """Every entry of this process, in order of first call."""
    return list(_entries.values())


def setup_seconds() -> float:
    return sum(entry.setup_s for entry in _entries.values())


def clear() -> None:
    _entries.clear()
