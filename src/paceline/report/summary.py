"""The exit summary: what was replayed, what that gained, and what was not replayed and why."""

import os
import sys
from collections.abc import Sequence

from rich.text import Text

from paceline.replay.ledger import Entry
from paceline.report.terminal import printable

_MOST_LINES = 5  # of each sort
_MOST_NAMES = 3  # in one line
_LONGEST_TRIAL = 16  # replays
_BACKENDS = {"cuda-graph": "CUDA graph", "loop": "loop, no graph"}


def summarize(entries: Sequence[Entry]) -> list[Text]:
    """A few lines, however many entries there are. None if no region was called."""
    called = [entry for entry in entries if entry.calls and (_is_kept(entry) or not entry.found)]
    if not called:
        return []
    return [_heading(called), *_capped(_replayed_lines(called)), *_capped(_refused_lines(called))]


def _is_kept(entry: Entry) -> bool:
    """Not so for a region whose only replays were a trial that it lost."""
    if entry.reason is None or entry.plain_ms is not None:
        return entry.replayed > 0
    if entry.found and entry.replayed <= _LONGEST_TRIAL:  # its later calls are not counted
        return False
    return 5 * entry.replayed >= entry.calls


def _heading(entries: Sequence[Entry]) -> Text:
    replayed = sum(map(_is_kept, entries))
    text = f" replayed {replayed} of {_count(len(entries), 'region')}"
    setup_s = sum(entry.setup_s for entry in entries)
    if setup_s >= 0.05:
        text += f"; set-up and audits took {setup_s:.1f} s (measured)"
    return Text.assemble(("paceline:", "bold"), text)


def _replayed_lines(entries: Sequence[Entry]) -> list[Text]:
    replayed = sorted(filter(_is_kept, entries), key=_saved_ms, reverse=True)
    groups = [[entry] for entry in replayed if not entry.nested]
    if nested := [entry for entry in replayed if entry.nested]:
        groups.append(nested)
    return [_replayed_line(group) for group in groups]


def _replayed_line(group: Sequence[Entry]) -> Text:
    replayed = sum(entry.replayed for entry in group)
    calls = sum(entry.calls for entry in group)
    text = f", {replayed:,} of {_count(calls, 'call')}"
    if group[0].nested:
        text += " inside other regions"
    backends = {_BACKENDS.get(entry.backend, entry.backend) for entry in group if entry.backend}
    if backends:
        text += f" ({', '.join(sorted(backends))})"
    text += _gain(group) + _tuning(group, "with")
    return Text.assemble(("  Replayed: ", "green"), (_names(group), "bold"), text)


def _tuning(group: Sequence[Entry], opening: str) -> str:
    tuned = sorted({change for entry in group for change in entry.tuned})
    return f"; {opening} {', '.join(map(printable, tuned))}" if tuned else ""


def _gain(group: Sequence[Entry]) -> str:
    """Mean times of a call, weighted by how often each region was replayed."""
    timed = [(e.replayed, e.plain_ms, e.replay_ms) for e in group if e.plain_ms and e.replay_ms]
    if not timed:
        return ""
    calls = sum(count for count, _, _ in timed)
    plain = sum(count * ms for count, ms, _ in timed) / calls
    replay = sum(count * ms for count, _, ms in timed) / calls
    times = f"{milliseconds(plain)} -> {milliseconds(replay)} ms"
    call = "a forward pass" if group[0].kind == "replicas" else "a call"
    return f": {times} {call}, {plain / replay:.2f}x (measured)"


def _refused_lines(entries: Sequence[Entry]) -> list[Text]:
    """One line for each reason and place. Nested regions with one reason share a line."""
    groups: dict[tuple[object, ...], list[Entry]] = {}
    for entry in sorted(entries, key=lambda e: (e.nested, e.reason is None, e.replayed - e.calls)):
        if entry.reason is None and entry.replayed:
            continue
        place = (entry.reason, entry.file, entry.line)
        shared = place not in groups and (entry.nested or entry.reason is None)
        groups.setdefault((entry.reason,) if shared else place, []).append(entry)
    return [_refused_line(group) for group in groups.values()]


def _refused_line(group: Sequence[Entry]) -> Text:
    first = group[0]
    label = "  Not replayed: "
    if first.replayed:
        label = "  Partly replayed: " if _is_kept(first) else "  Tried and dropped: "
    if first.reason is None:
        return Text.assemble((label, "yellow"), (_names(group), "bold"), ": too few calls")
    # A nested region that is blamed for the same line adds nothing to the one around it.
    named = [entry for entry in group if entry.nested == first.nested]
    place = _place(first)
    if place and any(_place(entry) != place for entry in named):
        place += " and elsewhere"
    return Text.assemble(
        (label, "yellow"),
        (_names(named), "bold"),
        f" ({place}) " if place else " ",
        printable(first.reason),
        _tuning([e for e in named if e.kind == "optimizer" and not _is_kept(e)], "it runs as"),
    )


def _capped(lines: list[Text]) -> list[Text]:
    if len(lines) <= _MOST_LINES:
        return lines
    kept = lines[: _MOST_LINES - 1]
    return [*kept, Text(f"  ... and {len(lines) - len(kept)} more; --report lists them all", "dim")]


def _names(group: Sequence[Entry]) -> str:
    names = list(dict.fromkeys(printable(entry.name) for entry in group))
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _place(entry: Entry) -> str:
    if entry.file is None:
        return ""
    file = printable(_cell(entry.file) or _shorten(entry.file))
    return file if entry.line is None else f"{file}:{entry.line}"


def _cell(file: str) -> str | None:
    """`In[3]` for a notebook's cell, whose file's name is a hash."""
    try:
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(file)[1])
    except (KeyError, AttributeError, TypeError):  # no shell, an old one, or no cell
        return None


def _shorten(file: str) -> str:
    """From the package's name for an installed file, else relative to the working directory."""
    for folder in ("site-packages", "dist-packages"):
        if inside := file.partition(os.sep + folder + os.sep)[2]:
            return inside
    try:
        return file.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the script removed it
        return file


def _saved_ms(entry: Entry) -> tuple[float, int]:
    return entry.replayed * ((entry.plain_ms or 0) - (entry.replay_ms or 0)), entry.replayed


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
