"""Time a tape on a call's real inputs, and leave no trace of having run it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from paceline.replay import collectives, compat
from paceline.replay.backends import capture, loop, pools
from paceline.replay.lanes.plan import Plan
from paceline.replay.tape import Tape
from paceline.replay.undo import Undo

_RUNS, _ENOUGH_SECONDS = 7, 0.1  # whichever comes first, but at least two


class Timing(NamedTuple):
    seconds: float
    reserved: int  # bytes that its graphs needed


@contextlib.contextmanager
def undone(tape: Tape, inputs: Sequence[Any]) -> Iterator[Undo]:
    """Inside, the tape may be run. Its writes and draws are taken back, and no rank sees it."""
    if tape.gpu is not None:
        pools.drop_cache(tape.gpu.index)
    undo = Undo(tape, inputs)
    try:
        with collectives.rehearsal():
            yield undo
    finally:
        undo.apply()


def timed(
    tape: Tape, inputs: Sequence[Any], resident: Sequence[bool], plan: Plan | None = None
) -> Timing:
    """As a CUDA graph, or by the loop on the CPU. Call it below autograd, and `as_recorded`."""
    with undone(tape, inputs) as undo:
        if tape.gpu is None:
            return Timing(_best(lambda: loop.run(tape, inputs), undo, lambda: None), 0)
        device = tape.gpu.index
        pools.empty_cache()  # which also frees the last trial's pool
        before = torch.cuda.memory_reserved(device)
        outputs = capture.Outputs(len(tape.outputs), False, ())
        options: Any = (outputs, inputs, resident, pools.Pool(device), set(), plan)
        program = compat.with_python_warnings(lambda: capture.capture(tape, *options))
        reserved = torch.cuda.memory_reserved(device) - before
        seconds = _best(lambda: program.run(inputs), undo, lambda: torch.cuda.synchronize(device))
        return Timing(seconds, reserved)


def _best(run: Callable[[], Any], undo: Undo, wait: Callable[[], None]) -> float:
    """Noise only ever adds. Each run starts from the same state, which is known to be valid."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _RUNS and sum(times) < _ENOUGH_SECONDS):
        wait()
        begun = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - begun)
        undo.apply()
    return min(times)
