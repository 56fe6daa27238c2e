"""Run one tape, call after call, on the best backend that is open to each call."""

import array
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat, settings
from paceline.replay.backends import capture, copies, draws, eviction, loop, pools
from paceline.replay.backends.program import Origin, Program
from paceline.replay.lanes.choice import Choice
from paceline.replay.refusal import Refusal, first_line
from paceline.replay.tape import Tape
from paceline.replay.tuning import layouts, tuner
from paceline.replay.tuning.layouts import Stride

# A call that keeps less than this has it copied out, and so needs no pool of its own.
_COPIED_BYTES, _COPIED_TENSORS = 8 << 20, 32
_MOST_AHEAD = 64 << 20  # bytes of results that may be allocated before they are due
_MOST_PROGRAMS = 64
_MOST_HOST_KINDS = 4
NO_ROOM = "does not fit in GPU memory as a CUDA graph"

_lock = threading.RLock()  # backward passes run on autograd's threads


class Loan(NamedTuple):
    """The kept tensors that lie in a pool, and are valid only while this lives."""

    lease: pools.Lease
    indices: set[int]
    nbytes: int


class Kept(NamedTuple):
    """The tensors that a call keeps for its backward pass."""

    values: list[Tensor]
    resident: list[bool] | None = None  # which stay at one address; None if no graph made them
    loan: Loan | None = None
    origin: Origin | None = None
    strides: Sequence[Stride] | None = None  # the recorded ones, if tuning may have changed any


class Ran(NamedTuple):
    outputs: list[Any]
    kept: Kept
    in_graph: bool
    is_steady: bool  # whether later calls will take as long
    setup: float = 0.0  # seconds spent on capture and tuning


def addresses(inputs: Sequence[Any], resident: Sequence[bool]) -> bytes:
    """As bytes, whose hash Python remembers."""
    found = array.array("Q", map(Tensor.data_ptr, itertools.compress(inputs, resident)))
    return bytes(resident) + found.tobytes()


class Runner:
    """The last `kept` of the tape's outputs are only for a backward pass.

    The `early` outputs are handed over as soon as they are complete: see `program.ready_event`.
    A large tape that `borrows` runs in a pool that is otherwise leased. That suits one with its own
    backward pass, whose activations would double those that the model's calls keep there.
    """

    def __init__(
        self,
        tape: Tape,
        kept: int = 0,
        owner: int | None = None,
        early: Sequence[int] = (),
        borrows: bool = False,
        tunes: bool = False,
    ) -> None:
        self.tape = tape
        self._early = early
        self._results = len(tape.outputs) - kept
        self._owner = owner
        self._on_host: set[Any] = set()
        self._has_failed = False
        self._lanes: Choice | None = None
        self._is_tunable = self._is_untuned = tunes and settings.active.tune is not None
        self.changes: tuple[str, ...] = ()  # that tuning has made
        given = tape.storages(tape.inputs)
        values = [tape.tensor(slot) for slot in tape.outputs[self._results :]]
        self._strides = [value.stride for value in values] if self._is_tunable else None
        own = [value for value in values if value.storage not in given]
        self._kept_bytes = sum({value.storage: value.nbytes for value in own}.values())
        self._leases = self._kept_bytes > _COPIED_BYTES or len(own) > _COPIED_TENSORS
        self.peak_bytes = tape.peak_bytes() if tape.gpu else 0
        self._borrows = borrows and self.peak_bytes > pools.LARGE
        self._needed = self.peak_bytes if self._borrows else self._kept_bytes
        sizes = [value.nbytes for slot in tape.outputs if (value := tape.values[slot])]
        self._has_many_results = not kept and len(sizes) > copies.MANY and sum(sizes) <= _MOST_AHEAD
        self._last_key: Hashable = None  # of a run with many results that found the GPU idle

    def run(
        self, inputs: Sequence[Any], resident: Sequence[bool] | None, key: Hashable = None
    ) -> Ran:
        """`resident` marks the inputs that will be at the same address next time. A caller that
        knows more about those addresses can pass a `key` that is equal only when they all are.

        A `Refusal` means that nothing has run.
        """
        with compat.as_recorded(), compat.below_autograd():
            if self.tape.gpu is None:
                setup = self._tune(inputs, ())
                return self._loop(inputs, not setup)._replace(setup=setup)
            if self._has_failed or pools.script_has_graphs:
                return self._loop(inputs, True)
            if resident is None:
                return self._loop(inputs, False)
            device = self.tape.gpu.index
            with _lock, compat.on_device(device):
                setup = self._tune(inputs, resident)
                ran = self._graph(inputs, resident, pools.of(device), key)
            return ran._replace(setup=ran.setup + setup) if setup else ran

    def allocate_ahead(self) -> None:
        """Allocate the next run's results while the GPU does the work that it has now.

        That pays only if the script then waits for the GPU, as it seems to have the last time.
        """
        if self._last_key is None or self.tape.gpu is None or pools.script_has_graphs:
            return
        device = self.tape.gpu.index
        with compat.as_recorded(), compat.below_autograd(), _lock, compat.on_device(device):
            # A program belongs to one stream, so its results come from that stream's memory.
            if (found := pools.of(device).find(self, self._last_key, False)) is not None:
                done = torch.cuda.current_stream().record_event()
                with contextlib.suppress(torch.OutOfMemoryError):
                    found[1].cloned.allocate_until(done.query)

    def _tune(self, inputs: Sequence[Any], resident: Sequence[bool]) -> float:
        """Once, and before any capture. Gives the seconds that it took."""
        if not self._is_untuned:
            return 0.0
        self._is_untuned, begun = False, time.perf_counter()
        with _lock:
            work = functools.partial(tuner.tuned, self.tape, self._results, inputs, resident)
            self.tape, self.changes = compat.with_python_warnings(work)
        return time.perf_counter() - begun

    def _laid_out(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Container[int]]:
        """Saved tensors come from tuned forward passes and from others. Also gives those copied."""
        misfits = layouts.misfits(self.tape, inputs) if self._is_tunable else {}
        if misfits:
            inputs = list(inputs)
            for position, stride in misfits.items():
                inputs[position] = layouts.with_stride(inputs[position], stride)
        return inputs, misfits

    def _loop(self, inputs: Sequence[Any], is_steady: bool) -> Ran:
        tape = layouts.converting(self.tape, inputs) if self._is_tunable else self.tape
        outputs = compat.with_python_warnings(lambda: loop.run(tape, inputs))
        kept = Kept(outputs[self._results :], strides=self._strides)
        return Ran(outputs[: self._results], kept, False, is_steady)

    def _graph(
        self, inputs: Sequence[Any], resident: Sequence[bool], stream: pools.Stream, key: Hashable
    ) -> Ran:
        if self.tape.generators and draws.state_is_swapped(stream.device):
            return self._loop(inputs, True)
        key = addresses(inputs, resident) if key is None else key
        found = stream.find(self, key, self._leases or self._borrows)
        is_steady, setup = found is not None, 0.0
        if found is None:
            if self._owner is not None and not eviction.is_calm(self.peak_bytes, self._owner):
                return self._loop(inputs, False)
            begun = time.perf_counter()
            found = self._capture(inputs, resident, key, stream)
            setup = time.perf_counter() - begun
            if found is None:
                return self._loop(inputs, True)
        pool, program = found
        if self._has_many_results:
            self._last_key = key if torch.cuda.current_stream().query() else None
        lease = pools.Lease(pool)  # also keeps a scratch pool from being freed under this run
        outputs = program.run(inputs)
        loan = Loan(lease, program.lent, self._kept_bytes) if self._leases else None
        results = outputs[: self._results]
        del outputs[: self._results]
        kept = Kept(outputs, program.resident, loan, program.origin, self._strides)
        return Ran(results, kept, True, is_steady, setup)

    def _capture(
        self, inputs: Sequence[Any], resident: Sequence[bool], key: Hashable, stream: pools.Stream
    ) -> tuple[pools.Pool, Program] | None:
        if stream.count(self) >= _MOST_PROGRAMS:
            return None
        if eviction.is_thrashing():
            raise Refusal(NO_ROOM)
        pools.release(everything=False)
        inputs, copied = self._laid_out(inputs)
        resident = [stays and position not in copied for position, stays in enumerate(resident)]
        lanes = self._lanes = self._lanes or Choice(self.tape, settings.active.mode == "auto")
        lanes.decide(inputs, resident)
        begun = time.perf_counter()
        while True:
            pool = stream.spare(self._needed) if self._leases or self._borrows else stream.scratch
            if pool is None:
                return None
            outcome = self._attempt(inputs, resident, pool, lanes)
            if isinstance(outcome, Program):
                outcome.seconds = time.perf_counter() - begun
                pool.needed = max(pool.needed, self._needed)
                pool.programs.setdefault(self, {})[key] = outcome
                return pool, outcome
            pools.discard(pool)
            del pool
            if outcome is not None:
                self._has_failed = True
                if outcome.reason == NO_ROOM:
                    pools.release()
                pools.empty_cache()
                raise outcome.detached()  # `outcome` itself would tie this frame into a cycle

    def _attempt(
        self, inputs: Sequence[Any], resident: Sequence[bool], pool: pools.Pool, lanes: Choice
    ) -> Program | Refusal | None:
        """None asks for another attempt."""
        pools.drop_cache(pool.device)
        before = torch.cuda.memory_reserved(pool.device)
        plan = lanes.plan_for(pool)
        tape = plan.tape if plan else lanes.tape
        try:
            outputs = capture.Outputs(self._results, self._leases, self._early)
            options = (outputs, inputs, resident, pool, self._on_host, plan)
            program = compat.with_python_warnings(lambda: capture.capture(tape, *options))
            pool.reserved += max(0, torch.cuda.memory_reserved(pool.device) - before)
            if pools.has_room(pool.device):
                lanes.note_room(pool, plan)
                return program
            refusal = Refusal(NO_ROOM)
        except torch.OutOfMemoryError:
            refusal = Refusal(NO_ROOM)
        except Exception as error:
            if isinstance(error, capture.NotCapturable) and len(self._on_host) < _MOST_HOST_KINDS:
                self._on_host.add(error.func)
                return None
            refusal = Refusal(f"could not be captured as a CUDA graph ({first_line(error)})")
        if plan is None:
            return refusal
        lanes.give_up()  # the next pool is a new one, so that attempt is on one lane
        return None
