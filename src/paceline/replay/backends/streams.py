"""Carry out a plan of lanes while its tape is captured."""

import collections
import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.lanes.plan import Plan

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NON_BLOCKING = 1  # or no thread could use the default stream during a capture


class OffPlan(Exception):
    """Tensors share memory in another way than the tape says, so only their order is safe."""


@functools.cache
def of(device: int, lane: int) -> torch.cuda.Stream:
    """A stream to capture on, which nobody else can have. Never ask for one during a capture.

    `torch.cuda.Stream()` deals out the same 32 in turn. What another thread did on one that we were
    capturing would go into our graph, and not run.
    """
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes the GPU's context this thread's
        if status := ctypes.CDLL(_DRIVER).cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"CUDA error {status} in making a stream")
    return torch.cuda.ExternalStream(handle.value, device)


class Streams:
    """Graphs begin and end on the first lane. All lanes meet at a graph's end."""

    def __init__(self, plan: Plan, device: int) -> None:
        self._plan = plan
        self._streams = [of(device, lane) for lane in range(len(plan.peaks))]
        self._awaited = {index for step in plan.steps if step for index in step.waits}
        self._held: dict[int, list[Tensor]] = collections.defaultdict(list)  # by block
        self._events: dict[int, torch.cuda.Event] = {}  # those within the open graph
        self._start: Any = None  # an event at the beginning of that graph
        self._forked: set[int] = set()

    def begin_graph(self) -> None:
        self._start, self._events = self._streams[0].record_event(), {}

    def end_graph(self) -> None:
        forked, self._forked = self._forked, set()
        torch.cuda.set_stream(self._streams[0])
        for lane in forked:
            self._streams[0].wait_stream(self._streams[lane])

    def take_inputs(self, env: Mapping[int, Tensor]) -> None:
        plan = self._plan
        written = plan.memory.blocks(slot for op in plan.tape.ops for slot in op.writes)
        spans = set()
        for slot, tensor in env.items():
            block, storage = plan.memory.block[slot], tensor.untyped_storage()
            self._held[block].append(tensor)
            spans.add((storage.data_ptr(), storage.data_ptr() + storage.nbytes(), block))
        open_spans: list[tuple[int, int]] = []
        for start, end, block in sorted(spans) if written else ():
            open_spans = [span for span in open_spans if span[0] > start]
            if any(other != block and written & {other, block} for _, other in open_spans):
                raise OffPlan
            open_spans.append((end, block))

    @contextlib.contextmanager
    def placed(self, index: int, env: Mapping[int, Any]) -> Iterator[None]:
        """Around the operation with this index, which finds and leaves its tensors in `env`."""
        op, step = self._plan.tape.ops[index], self._plan.steps[index]
        if step is None:
            yield
            return
        stream = self._streams[step.lane]
        if step.lane and step.lane not in self._forked:
            self._forked.add(step.lane)
            stream.wait_event(self._start)
        for earlier in step.waits:
            if earlier in self._events:
                stream.wait_event(self._events[earlier])
        for block in step.frees:
            self._held.pop(block, None)
        torch.cuda.set_stream(stream)
        addresses = [env[slot].data_ptr() for slot in op.writes if slot in env]
        yield
        if addresses != [env[slot].data_ptr() for slot in op.writes if slot in env]:
            raise OffPlan  # it was resized
        self._hold_results(op.reads, op.outs, env)
        if index in self._awaited:
            self._events[index] = stream.record_event()

    def _hold_results(self, reads: Any, outs: Any, env: Mapping[int, Any]) -> None:
        block = self._plan.memory.block
        known = {compat.storage_id(env[slot]): block[slot] for slot in reads if slot in env}
        for slot in outs:
            if slot in env and isinstance(env[slot], Tensor):
                if known.setdefault(compat.storage_id(env[slot]), slot) != block[slot]:
                    raise OffPlan
                self._held[block[slot]].append(env[slot])

    def close(self) -> None:
        self._held.clear()
