"""Run one tape, call after call, on the best backend that is open to each call."""

import array
import itertools
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.backends import capture, eviction, loop, pools
from paceline.replay.backends.program import Origin, Program
from paceline.replay.refusal import Refusal, first_line
from paceline.replay.tape import Tape

# A call that keeps less than this has it copied out, and so needs no pool of its own.
_COPIED_BYTES, _COPIED_TENSORS = 8 << 20, 32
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


class Ran(NamedTuple):
    outputs: list[Any]
    kept: Kept
    in_graph: bool
    is_steady: bool  # whether later calls will take as long
    setup: float = 0.0  # seconds spent on capture


def addresses(inputs: Sequence[Any], resident: Sequence[bool]) -> bytes:
    """As bytes, whose hash Python remembers."""
    found = array.array("Q", map(Tensor.data_ptr, itertools.compress(inputs, resident)))
    return bytes(resident) + found.tobytes()


class Runner:
    """The last `kept` of the tape's outputs are only for a backward pass.

    The `early` outputs are handed over as soon as they are complete: see `program.ready_event`.
    """

    def __init__(
        self, tape: Tape, kept: int = 0, owner: int | None = None, early: Sequence[int] = ()
    ) -> None:
        self.tape = tape
        self._early = early
        self._results = len(tape.outputs) - kept
        self._owner = owner
        self._on_host: set[Any] = set()
        self._has_failed = False
        given = tape.storages(tape.inputs)
        values = [tape.tensor(slot) for slot in tape.outputs[self._results :]]
        own = [value for value in values if value.storage not in given]
        self._kept_bytes = sum({value.storage: value.nbytes for value in own}.values())
        self._leases = self._kept_bytes > _COPIED_BYTES or len(own) > _COPIED_TENSORS
        self.peak_bytes = tape.peak_bytes() if tape.gpu else 0

    def run(
        self, inputs: Sequence[Any], resident: Sequence[bool] | None, key: Hashable = None
    ) -> Ran:
        """`resident` marks the inputs that will be at the same address next time. A caller that
        knows more about those addresses can pass a `key` that is equal only when they all are.

        A `Refusal` means that nothing has run.
        """
        with compat.as_recorded(), compat.below_autograd():
            if self.tape.gpu is None or self._has_failed or pools.script_has_graphs:
                return self._loop(inputs, True)
            if resident is None:
                return self._loop(inputs, False)
            device = self.tape.gpu.index
            with _lock, compat.on_device(device):
                return self._graph(inputs, resident, pools.of(device), key)

    def _loop(self, inputs: Sequence[Any], is_steady: bool) -> Ran:
        outputs = compat.with_python_warnings(lambda: loop.run(self.tape, inputs))
        return Ran(outputs[: self._results], Kept(outputs[self._results :]), False, is_steady)

    def _graph(
        self, inputs: Sequence[Any], resident: Sequence[bool], stream: pools.Stream, key: Hashable
    ) -> Ran:
        key = addresses(inputs, resident) if key is None else key
        found = stream.find(self, key, self._leases)
        is_steady = found is not None
        if found is None:
            if self._owner is not None and not eviction.is_calm(self.peak_bytes, self._owner):
                return self._loop(inputs, False)
            found = self._capture(inputs, resident, key, stream)
            if found is None:
                return self._loop(inputs, True)
        pool, program = found
        lease = pools.Lease(pool)  # also keeps a scratch pool from being freed under this run
        outputs = program.run(inputs)
        loan = Loan(lease, program.lent, self._kept_bytes) if self._leases else None
        results = outputs[: self._results]
        del outputs[: self._results]
        kept = Kept(outputs, program.resident, loan, program.origin)
        return Ran(results, kept, True, is_steady, 0.0 if is_steady else program.seconds)

    def _capture(
        self, inputs: Sequence[Any], resident: Sequence[bool], key: Hashable, stream: pools.Stream
    ) -> tuple[pools.Pool, Program] | None:
        if stream.count(self) >= _MOST_PROGRAMS:
            return None
        if eviction.is_thrashing():
            raise Refusal(NO_ROOM)
        pools.release(everything=False)
        while True:
            pool = stream.spare(self._kept_bytes) if self._leases else stream.scratch
            if pool is None:
                return None
            begun = time.perf_counter()
            outcome = self._attempt(inputs, resident, pool)
            if isinstance(outcome, Program):
                outcome.seconds = time.perf_counter() - begun
                pool.needed = max(pool.needed, self._kept_bytes)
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
        self, inputs: Sequence[Any], resident: Sequence[bool], pool: pools.Pool
    ) -> Program | Refusal | None:
        """None asks for another attempt."""
        pools.drop_cache(pool.device)
        before = torch.cuda.memory_reserved(pool.device)
        try:
            outputs = capture.Outputs(self._results, self._leases, self._early)
            options = (outputs, inputs, resident, pool, self._on_host)
            program = compat.with_python_warnings(lambda: capture.capture(self.tape, *options))
        except torch.OutOfMemoryError:
            return Refusal(NO_ROOM)
        except capture.NotCapturable as error:
            if len(self._on_host) < _MOST_HOST_KINDS:
                self._on_host.add(error.func)
                return None
            return Refusal(f"could not be captured as a CUDA graph ({error})")
        except Exception as error:
            return Refusal(f"could not be captured as a CUDA graph ({first_line(error)})")
        pool.reserved += max(0, torch.cuda.memory_reserved(pool.device) - before)
        return program if pools.has_room(pool.device) else Refusal(NO_ROOM)
