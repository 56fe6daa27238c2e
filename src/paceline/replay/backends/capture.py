"""Capture a tape as CUDA graphs.

An operation that involves the host (a changing Python number, a CPU tensor) cannot be in a graph,
and a collective must not. It stays an ordinary call between two graphs, so it runs the very kernel
that plain Python would.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.backends import copies, pools, streams
from paceline.replay.backends.copies import Port
from paceline.replay.backends.program import Handover, HostStep, Origin, Program
from paceline.replay.garbage import no_collection
from paceline.replay.lanes.plan import Plan
from paceline.replay.tape import Op, Ref, Tape

aten = torch.ops.aten


class NotCapturable(Exception):
    def __init__(self, op: Op) -> None:
        super().__init__(str(op.func))
        self.func = op.func


class Outputs(NamedTuple):
    results: int  # those after these are kept for a backward pass
    are_leased: bool  # whether the kept ones stay in the pool
    early: Sequence[int]


@no_collection()
def capture(
    tape: Tape,
    outputs: Outputs,
    inputs: Sequence[Any],
    resident: Sequence[bool],
    pool: pools.Pool,
    on_host: set[Any],
    plan: Plan | None,
) -> Program:
    """Nothing runs, so no state changes. A `plan` is one for this very tape."""
    program = Program(draws_on=pool.device if tape.generators else None)
    lanes = streams.Streams(plan, pool.device) if plan else None
    with pools.capture_lock(pool.device), _recording_graphs(pool, program, lanes) as graphs:
        builder = _Builder(tape, program, graphs, on_host)
        builder.build(outputs, inputs, resident)
    if not compat.pool_is_unallocated(pool.device, pool.handle):
        raise RuntimeError("an operation kept GPU memory for itself")
    return program


class _Graphs:
    """A run of captures into one pool."""

    def __init__(self, pool: pools.Pool, program: Program) -> None:
        self.lanes: streams.Streams | None = None
        self._pool, self._program = pool, program
        self._open: torch.cuda.CUDAGraph | None = None
        self._listed = False
        self._empty: list[torch.cuda.CUDAGraph] = []

    def begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # The generator's state outlives the graph, so it must not be an inference tensor.
        with torch.inference_mode(False):
            graph.capture_begin(self._pool.handle, capture_error_mode="thread_local")
        self._open, self._listed = graph, False
        self._empty.append(graph)
        if self.lanes:
            self.lanes.begin_graph()

    def before_kernel(self) -> None:
        steps = self._program.steps
        if self._listed and steps[-1] is not self._open:
            self.end()
            self.begin()
        if not self._listed:
            assert self._open is not None
            steps.append(self._open)
            self._listed = True

    def end(self) -> torch.cuda.CUDAGraph | None:
        graph, self._open = self._open, None
        if graph is not None:
            try:
                if self.lanes:
                    self.lanes.end_graph()
            finally:
                graph.capture_end()
        return graph


@contextlib.contextmanager
def _recording_graphs(
    pool: pools.Pool, program: Program, lanes: streams.Streams | None
) -> Iterator[_Graphs]:
    graphs = _Graphs(pool, program)
    # Beginning a capture writes the generator's state, which a running graph may be reading.
    torch.cuda.synchronize(pool.device)
    pools.capturing = True
    try:
        with torch.cuda.stream(streams.of(pool.device, 0)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            if pool.anchor is None:
                graphs.begin()
                pool.anchor = graphs.end()
            # A new cuBLAS workspace comes from the pool and goes back to it, like any temporary.
            compat.clear_cublas_workspaces()
            try:
                graphs.lanes = lanes
                graphs.begin()
                yield graphs
                graphs.end()
            except BaseException:
                _recover(graphs, pool)
                raise
            finally:
                compat.clear_cublas_workspaces()
    finally:
        pools.capturing = False
        torch.cuda.synchronize(pool.device)


def _recover(graphs: _Graphs, pool: pools.Pool) -> None:
    """A broken capture leaves the allocator and the generator thinking that it goes on."""
    try:
        graphs.end()
    except RuntimeError:
        compat.abandon_pool(pool.device, pool.handle)
    fresh = _Graphs(pools.Pool(pool.device), Program())
    fresh.begin()
    fresh.end()


def _on_gpu(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_cuda


class _Builder:
    def __init__(self, tape: Tape, program: Program, graphs: _Graphs, on_host: set[Any]) -> None:
        self._tape, self._program, self._graphs, self._on_host = tape, program, graphs, on_host
        self._env: dict[int, Any] = {}  # the values on the GPU

    def build(self, outputs: Outputs, inputs: Sequence[Any], resident: Sequence[bool]) -> None:
        handovers, lanes = self._makers(outputs.early), self._graphs.lanes
        try:
            written = self._take_inputs(inputs, resident)
            if lanes:
                lanes.take_inputs(self._env)
            for number, dead in enumerate(self._tape.dead_after):
                op = self._tape.ops[number]
                is_capturable = self._is_capturable(op)
                if is_capturable and not op.is_view:
                    self._graphs.before_kernel()
                with lanes.placed(number, self._env) if lanes else contextlib.nullcontext():
                    (self._add if is_capturable else self._add_host_step)(op)
                if (index := handovers.get(id(op))) is not None:
                    tensor = compat.unowned(self._env[self._tape.outputs[index]])
                    self._program.steps.append(Handover(index, tensor))
                for slot in dead:
                    self._env.pop(slot, None)
            self._program.written = Port({p: compat.unowned(t) for p, t in written.items()})
            self._give_outputs(outputs, resident, set(handovers.values()))
        finally:
            self._env.clear()
            if lanes:
                lanes.close()

    def _makers(self, early: Sequence[int]) -> dict[int, int]:
        """The early outputs that nothing changes later, by the id of each one's operation."""
        tape, found = self._tape, {}
        for index in early:
            slot = tape.outputs[index]
            value = tape.tensor(slot)
            for op in reversed(tape.ops) if value.device.type == "cuda" else ():
                if slot in op.outs:
                    found[id(op)] = index
                if slot in op.outs or value.storage in tape.storages(op.writes):
                    break
        return found

    def _take_inputs(self, inputs: Sequence[Any], resident: Sequence[bool]) -> dict[int, Tensor]:
        tape, staged = self._tape, {}
        used = {*tape.outputs, *(slot for op in tape.ops for slot in op.reads)}
        for position, (slot, item) in enumerate(zip(tape.inputs, inputs, strict=True)):
            if slot not in used:
                continue
            if not _on_gpu(item):
                self._program.host_inputs.append((slot, position))
            elif resident[position]:
                self._env[slot] = item
            else:
                self._env[slot] = staged[position] = copies.like(item)
        self._program.staged = Port({p: compat.unowned(t) for p, t in staged.items()})
        return {position: staged[position] for position in tape.written if position in staged}

    def _add(self, op: Op) -> None:
        compat.set_grad_enabled(op.grad)
        try:
            op.run(self._env)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise NotCapturable(op) from error
        for slot in op.outs:  # attention returns a few placeholders on the host
            if slot is not None and not _on_gpu(self._env[slot]):
                self._program.constants[slot] = self._env.pop(slot)

    def _is_capturable(self, op: Op) -> bool:
        if op.is_collective or op.func in self._on_host:
            return False
        if not all(slot in self._env for slot in op.reads):
            return False
        if any(isinstance(item, torch.Generator) for item in op.arguments()):
            return False
        values = [self._tape.values[slot] for slot in (*op.outs, *op.writes) if slot is not None]
        if not values:
            return bool(op.reads)
        return any(value is not None and value.device.type == "cuda" for value in values)

    def _add_host_step(self, op: Op) -> None:
        def bound(ref: Ref) -> Any:
            return compat.unowned(self._env[ref.slot]) if ref.slot in self._env else ref

        step = HostStep(op.substituted(bound), {})
        for slot in op.outs:
            value = None if slot is None else self._tape.values[slot]
            if slot is not None and value is not None and value.device.type == "cuda":
                room = copies.allocate(value.shape, value.stride, value.dtype, value.device, 0)
                self._env[slot], step.targets[slot] = room, compat.unowned(room)
        if op.func is aten.scalar_tensor.default and step.targets:  # saves a launch
            step = HostStep(Op(aten.fill_.Scalar, (*step.targets.values(), *op.args)), {})
        self._program.steps.append(step)

    def _give_outputs(self, outputs: Outputs, resident: Sequence[bool], handed: set[int]) -> None:
        results, leased = outputs.results, outputs.are_leased
        tape, program, cloned = self._tape, self._program, {}
        positions = {slot: position for position, slot in enumerate(tape.inputs)}
        lasting = tape.storages(slot for slot, p in positions.items() if resident[p])
        for index, slot in enumerate(tape.outputs):
            tensor, position, is_kept = self._env.get(slot), positions.get(slot), index >= results
            in_place = tensor is not None and is_kept and tape.tensor(slot).storage in lasting
            program.outputs.append(None)
            if is_kept:
                is_own = tensor is not None and position is None
                program.resident.append(in_place or (leased and is_own))
            if tensor is None:
                program.host_outputs.append((index, slot))
            elif is_kept and position is not None:
                program.passed.append((index, position))
            elif in_place:
                program.outputs[index] = tensor
            elif is_kept and leased:
                program.outputs[index] = compat.unowned(tensor)
                program.lent.add(index - results)
            elif index not in handed:
                cloned[index] = compat.unowned(tensor)
        program.cloned = Port(cloned)
        program.origin = Origin(frozenset(index - results for index, _ in program.passed))
