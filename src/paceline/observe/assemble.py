"""Make a Run of what a job's processes left in the spool."""

import dataclasses
import linecache
import os
import re
import signal
from collections.abc import Iterator, Sequence
from typing import Any

from paceline.hardware.record import Machine
from paceline.observe import digest, fetching, keeper, sites, spool, traces
from paceline.observe.record import Rank, Run, Site, Slice
from paceline.observe.spool import Snapshot

_LARGEST_TRACE = 2 << 30
_CRASHES = (-9, -signal.SIGSEGV, -signal.SIGABRT)  # SIGKILL, which Windows lacks
_CONTEXT, _LONGEST_LINE, _MOST_SITES = 3, 240, 600
_SECRET = r"[\w-]*(?:token|secret|passw|api[_-]?key|access[_-]?key|credential)(?!iz|s\b)[\w-]*"


def assemble(folder: str, command: Sequence[str], status: int | None, machine: Machine) -> Run:
    ranks = [_rank(folder, snapshot) for snapshot in _chosen(spool.snapshots(folder))]
    problems = sorted({spool.read(path) for path in spool.files(folder, spool.PROBLEM)})
    sizings = [phase.sizing for rank in ranks for phase in rank.phases if phase.sizing]
    if status in _CRASHES and any(each.trying for each in sizings):
        status = 0  # the script had ended well, and the crash is Paceline's
    run = Run(redact(command), status, ranks, [machine], problems=problems[:4])
    for site in list(dict.fromkeys(_sites_in(ranks)))[:_MOST_SITES]:
        for line in range(max(1, site.line - _CONTEXT), site.line + _CONTEXT + 1):
            if text := _line(site.file, line):
                run.sources.setdefault(site.file, {})[line] = text.rstrip()[:_LONGEST_LINE]
    return run


def redact(command: Sequence[str]) -> list[str]:
    """A saved run is made to be shared, and `env NAME=value` or `--token X` may start a job."""
    words = []
    for before, word in zip(["", *command], command, strict=False):
        word = re.sub(r"(^|\s)([A-Z][A-Z0-9_]*)=('[^']*'|\"[^\"]*\"|\S*)", r"\1\2=...", word)
        word = re.sub(rf"(--{_SECRET}[= ])\S+", r"\1...", word, flags=re.IGNORECASE)
        words.append("..." if re.fullmatch(f"--{_SECRET}", before, re.IGNORECASE) else word)
    return words


def _chosen(snapshots: list[Snapshot]) -> list[Snapshot]:
    """One process a rank: a launcher, an evaluator or a restarted rank may have taken steps too."""

    def merit(snapshot: Snapshot) -> tuple[float, float]:
        phases = snapshot.rank.phases
        training = sum(phase.steady_ms for phase in phases if phase.kind == "training")
        return training, sum(phase.steady_ms for phase in phases)

    ordered = sorted(snapshots, key=merit, reverse=True)
    by_rank: dict[int, Snapshot] = {}
    for snapshot in ordered:
        if snapshot.rank.world == ordered[0].rank.world:
            by_rank.setdefault(snapshot.rank.rank, snapshot)
    chosen = [by_rank[rank] for rank in sorted(by_rank)]
    if others := sum(any(merit(each)) for each in snapshots if all(each is not c for c in chosen)):
        chosen[0].rank.gaps.append(f"{others} other process(es) took steps too, and are left out")
    return chosen


def _rank(folder: str, snapshot: Snapshot) -> Rank:
    rank, origin = snapshot.rank, snapshot.origin
    for track, name, start, end, where in snapshot.slices:
        start_ms, ms = 1000 * (start - origin), 1000 * max(0.0, end - start)
        rank.slices.append(Slice(track, name, start_ms, ms, sites.site(where)))
    for phase, stem in snapshot.windows.items():
        try:
            if os.path.getsize(stem + spool.TRACE) > _LARGEST_TRACE:
                raise ValueError("it is too large")
            trace, marks = traces.read(stem + spool.TRACE), spool.read(stem + spool.MARKS)
            is_for_plan = rank.phases[phase].sizing is not None and rank.world == 1
            rank.phases[phase].window, busy = digest.digest(trace, marks, in_parts=is_for_plan)
        except (OSError, ValueError) as error:
            rank.gaps.append(f"the profiler's trace could not be read ({type(error).__name__})")
            continue
        digest.place_gaps(rank.phases[phase])
        for start, end in busy:
            rank.slices.append(
                Slice("gpu", "kernels", 1000 * (start - origin), 1000 * (end - start))
            )
    for loader in rank.loaders:
        if loader.workers:
            fetching.credit_workers(folder, rank.pid, loader)
    if rank.retention is not None:
        rank.retention.kept_at = keeper.find(rank.retention.made_at, _text)
    return rank


def _line(file: str, line: int) -> str:
    return linecache.getline(file, line) if os.path.isfile(file) or file in linecache.cache else ""


def _text(file: str) -> str:
    return "".join(linecache.getlines(file)) if _line(file, 1) else ""


def _sites_in(value: Any) -> Iterator[Site]:
    if isinstance(value, Site):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _sites_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Slice):
        yield from _sites_in(list(vars(value).values()))
