"""Read the profiler's trace into the few kinds of event that matter. Times are microseconds."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from paceline.observe import spool

Interval = tuple[float, float]
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_NAN_CHECKS = ("aten::isnan", "aten::_is_any_true", "aten::item")
_BUCKET_COPY = "torch::distributed::reducer::mul_out"
_NODE = "autograd::engine::evaluate_function"
_NORM_NODE = f"{_NODE}: SyncBatchNormBackward"
_WAITS_OF_A_SEARCH = ("cudaEventSynchronize", "cudaDeviceSynchronize", "cudaFree")
_CONVOLUTIONS = ("aten::cudnn_convolution", "aten::convolution_backward")


class _Arguments(msgspec.Struct, gc=False):
    correlation: int | None = None
    device: int | str | None = None
    bytes: int | float = 0
    sequence: int = msgspec.field(default=-1, name="Sequence number")


class Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    ts: float | str = 0.0
    dur: float = 0.0
    tid: int | str = 0
    args: _Arguments = msgspec.field(default_factory=_Arguments)

    @property
    def start(self) -> float:
        return float(self.ts)

    @property
    def end(self) -> float:
        return float(self.ts) + self.dur


class _File(msgspec.Struct):
    events: list[Event] = msgspec.field(name="traceEvents")


@dataclass
class Trace:
    clock: list[Event] = field(default_factory=list)
    operations: list[Event] = field(default_factory=list)  # outermost, on any thread
    differentiable: list[Event] = field(default_factory=list)  # that made a node, or ran one
    nan_checks: list[Event] = field(default_factory=list)
    bucket_copies: list[Event] = field(default_factory=list)
    norm_nodes: list[Event] = field(default_factory=list)
    searches: list[Event] = field(default_factory=list)  # convolutions, until cuDNN has chosen
    calls: list[Event] = field(default_factory=list)  # to CUDA, in order; not those of searches
    work: dict[int | None, list[Event]] = field(default_factory=dict)  # on GPUs, by its call


def read(path: str) -> Trace:
    with open(path, encoding="utf-8", errors="replace") as file:
        events = msgspec.json.decode(file.read(), type=_File).events
    trace, threads = Trace(), dict[int | str, list[Event]]()
    for event in sorted(events, key=lambda event: (event.start, -event.dur)):
        if event.cat == "cpu_op":
            threads.setdefault(event.tid, []).append(event)
        elif event.cat in ("cuda_runtime", "cuda_driver"):
            trace.calls.append(event)
        elif event.cat in _ON_GPU:
            trace.work.setdefault(event.args.correlation, []).append(event)
        elif event.cat == "user_annotation" and event.name == spool.CLOCK:
            trace.clock.append(event)
    # Every operation is given the next node's number, so the last to get one is its maker.
    makers: dict[int, Event] = {}
    nodes: list[Event] = []
    for operations in threads.values():
        around: list[Event] = []
        for operation in operations:
            while around and around[-1].end <= operation.start:
                around.pop()
            if not around:
                trace.operations.append(operation)
            if operation.name.startswith(_NODE):
                nodes.append(operation)
            elif not (around and around[0].name.startswith(_NODE)):
                makers[operation.args.sequence] = operation
            elif len(around) == 1 and operation.name in _NAN_CHECKS:
                trace.nan_checks.append(operation)
            elif operation.name == _BUCKET_COPY:
                trace.bucket_copies.append(operation)
            around.append(operation)
    makers.pop(-1, None)
    made = [makers[node.args.sequence] for node in nodes if node.args.sequence in makers]
    trace.differentiable = nodes + made
    trace.norm_nodes = [node for node in nodes if node.name == _NORM_NODE]
    _set_searches_apart(trace, threads)
    return trace


def _set_searches_apart(trace: Trace, operations: dict[int | str, list[Event]]) -> None:
    """In benchmark mode cuDNN times its kernels with events: waits that are not the script's."""
    calls: dict[int | str, list[Event]] = {}
    for call in trace.calls:
        calls.setdefault(call.tid, []).append(call)
    trials: set[int] = set()
    for thread, own in calls.items():
        if thread not in operations:  # the profiler sees none on a thread such as a replica's
            trials.update(id(call) for call in own if call.name in _WAITS_OF_A_SEARCH)
        starts = [call.start for call in own]
        for each in operations.get(thread, ()):
            if not each.name.startswith(_CONVOLUTIONS):
                continue
            inside = own[bisect.bisect_left(starts, each.start) : bisect.bisect(starts, each.end)]
            if not any(call.name == "cudaEventSynchronize" for call in inside):
                continue
            end = max(call.end for call in inside if call.name in _WAITS_OF_A_SEARCH)
            trace.searches.append(Event(ts=each.start, dur=end - each.start))
            trials.update(id(call) for call in inside if call.start < end)
    trace.calls = [call for call in trace.calls if id(call) not in trials]


def union(intervals: Iterable[Interval], gap: float = 0.0) -> list[Interval]:
    joined: list[Interval] = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def length(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in union(intervals))
