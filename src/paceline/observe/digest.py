"""Join a window's trace to its marks: what each of the user's lines made torch and the GPU do."""

import bisect
import copy
import math
from collections.abc import Iterable

from paceline.observe import kernels, sites, traces
from paceline.observe.record import Activity, Cost, Phase, Site, Stretch, Window
from paceline.observe.spool import Marks
from paceline.observe.traces import Event, Interval, Trace

_CALL_US = 10  # that an operation on next to no data takes under the profiler
_PYTHON_MS_AN_OPERATION = 1.0  # which not even Keras takes to prepare one
_MOST_IN_A_SPAN, _MOST_STRETCHES = 200, 3000
_PARTS = 64  # of a step


def digest(trace: Trace, marks: Marks, in_parts: bool = False) -> tuple[Window, list[Interval]]:
    """Also returns when the GPU was busy, in seconds on the clock of the marks.

    `in_parts` cuts long spans up, to show where in them the GPU's work lies. At a larger batch, it
    can fall behind in a model's wide layers and still wait in its narrow ones.
    """
    offset = _offset(trace, marks)
    stop = 1e6 * marks.ends[-1] + offset
    starts: list[float] = []
    pieces: list[Stretch] = []
    for when, activity, where, is_line in marks.events:
        start = max(1e6 * when + offset, starts[-1] if starts else 0.0)
        if start < stop:
            starts.append(start)
            pieces.append(Stretch(activity, sites.site(where), runs=int(is_line)))
    part_us = (stop - starts[0]) / len(marks.ends) / _PARTS if in_parts and starts else math.inf
    if in_parts:
        _cut_backward(starts, pieces, trace, part_us)
    for piece, start, end in zip(pieces, starts, [*starts[1:], stop], strict=True):
        piece.host_ms = (end - start) / 1000

    def piece_of(event: Event) -> Stretch:
        middle = event.start + event.dur / 2
        at = bisect.bisect_right(starts, middle) - 1
        return pieces[at] if at >= 0 and middle < stop else Stretch("unplaced", None)

    for operation in trace.operations:
        piece = piece_of(operation)
        piece.ops += 1
        piece.op_ms += operation.dur / 1000
        piece.bulk_ms += max(0.0, operation.dur - _CALL_US) / 1000
    for operation in trace.differentiable:
        piece_of(operation).differentiable = True
    for operation in trace.nan_checks:
        piece_of(operation).nan_check_ms += operation.dur / 1000
    for operation in trace.bucket_copies:
        piece_of(operation).bucket_ms += operation.dur / 1000
    for operation in trace.norm_nodes:
        piece_of(operation).norm_ms += operation.dur / 1000
    for start, end in traces.union((each.start, each.end) for each in trace.searches):
        piece_of(Event(ts=start, dur=end - start)).search_ms += (end - start) / 1000
    busy = kernels.charge(trace, piece_of, dict(zip(map(id, pieces), starts, strict=True)))
    python = _python_in_forward(pieces)
    window = Window(len(marks.ends), _condense(pieces, part_us / 1000), python)
    return window, [((start - offset) / 1e6, (end - offset) / 1e6) for start, end in busy]


def place_gaps(phase: Phase) -> None:
    """A gap too short for any stack sample is divided among its lines as it was in the window."""
    gaps: dict[tuple[Site | None, str], dict[Site | None, float]] = {}
    lines: dict[Site | None, float] = {}
    for stretch in phase.window.stretches if phase.window else ():
        if stretch.activity != "script":
            lines = gaps.setdefault((stretch.site, stretch.activity), {})
        elif stretch.host_ms:
            lines[stretch.site] = lines.get(stretch.site, 0.0) + stretch.host_ms
    costs = []
    for cost in phase.costs:
        lines = gaps.get((cost.site, cost.detail), {}) if cost.activity == "unplaced" else {}
        if not lines or cost.steps < 2:
            costs.append(cost)
            continue
        largest = sorted(lines, key=lines.__getitem__)[-4:]
        for site in largest:
            share = lines[site] / sum(lines[each] for each in largest)
            times = (share * each for each in (cost.ms, cost.worst_ms, cost.second_ms))
            costs.append(Cost("script", site, "", 0, cost.steps, *times))
    phase.costs = costs


def _cut_backward(starts: list[float], pieces: list[Stretch], trace: Trace, part_us: float) -> None:
    """It has no lines to divide it, so it is cut between operations."""
    for start in sorted(operation.start for operation in trace.operations):
        at = bisect.bisect_right(starts, start)
        is_inside = 0 < at < len(starts) and pieces[at - 1].activity == "backward"
        if is_inside and start - starts[at - 1] >= part_us:
            starts.insert(at, start)
            pieces.insert(at, Stretch("backward", pieces[at - 1].site))


def _offset(trace: Trace, marks: Marks) -> float:
    """From the marks' clock to the trace's, by the tightest reading of both."""
    pairs = zip(trace.clock, marks.clock, strict=True)
    event, reading = min(pairs, key=lambda pair: pair[0].dur)
    return event.start + event.dur / 2 - 1e6 * reading


def _python_in_forward(pieces: list[Stretch]) -> Stretch | None:
    lines = _by_line(copy.copy(piece) for piece in pieces if piece.activity == "forward")
    idle = [
        line
        for line in lines
        if line.runs and not (line.differentiable or line.waits)
        if line.host_ms > 2 * line.op_ms + _PYTHON_MS_AN_OPERATION * line.ops
    ]
    return max(idle, key=lambda line: line.host_ms, default=None)


def _condense(pieces: list[Stretch], part_ms: float) -> list[Stretch]:
    """One stretch a line in each gap. In a span only a line that waits for the GPU stays apart."""
    spans: list[list[Stretch]] = []
    for piece in pieces:
        if piece.activity == "unplaced":
            spans.append([])
        elif spans and spans[-1] and spans[-1][0].activity == piece.activity:
            spans[-1].append(piece)
        else:
            spans.append([piece])
    stretches: list[Stretch] = []
    for span in filter(None, spans):
        if span[0].activity == "script":
            stretches += _by_line(span)
            continue
        joined: list[Stretch] = []
        for piece in span:
            if not _waits(piece):
                piece.site, piece.runs = span[0].site, 0
            has_room = bool(joined) and joined[-1].host_ms < part_ms
            if has_room and not _waits(piece) and not _waits(joined[-1]):
                joined[-1].add(piece)
            else:
                joined.append(piece)
        stretches += joined if len(joined) <= _MOST_IN_A_SPAN else _by_line(joined)
    return stretches if len(stretches) <= _MOST_STRETCHES else _by_line(stretches)[:_MOST_STRETCHES]


def _waits(piece: Stretch) -> bool:
    return bool(piece.waits or piece.upload_bytes)


def _by_line(pieces: Iterable[Stretch]) -> list[Stretch]:
    lines: dict[tuple[Activity, Site | None], Stretch] = {}
    for piece in pieces:
        if (first := lines.setdefault((piece.activity, piece.site), piece)) is not piece:
            first.add(piece)
    return list(lines.values())
