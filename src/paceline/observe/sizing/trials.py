"""Time a phase's model calls at other batch sizes, once the script has no more use for them."""

import gc
import statistics
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

import psutil
import torch
from torch import nn

from paceline.observe import window
from paceline.observe.sizing.calls import KeptCall, results_in
from paceline.observe.sizing.quarantine import Refused
from paceline.observe.sizing.record import Calls, Sizing, Trial
from paceline.replay.refusal import first_line

_SCALES = (1, 2, 4, 1 / 2, 1 / 4, 8, 1 / 8, 16)  # the most useful first, in case time runs out
_HOST_SHARE = 0.25  # of its free memory; a host that runs out kills a process, and raises nothing
_CPU_TIMINGS, _CPU_ENOUGH_S = 5, 0.5


def run(
    sizing: Sizing, kept: Sequence[tuple[KeptCall, Calls]], on_gpu: bool, seconds: float
) -> Iterator[None]:
    """Add to `sizing`, and yield whenever there is something new to save."""
    deadline, too_large = perf_counter() + seconds, float("inf")
    for scale in _SCALES:
        if scale >= too_large or any((call.batch * scale) % 1 for call, _ in kept):
            continue
        if perf_counter() > deadline or not _has_room(sizing, scale, on_gpu):
            continue
        sizing.trying = scale
        yield
        try:
            times = (
                calls.count * _ms(call, int(call.batch * scale), on_gpu) for call, calls in kept
            )
            sizing.trials.append(Trial(scale, sum(times)))
        except (Exception, SystemExit) as error:
            if not _is_out_of_memory(error):
                sizing.gaps.append(f"a trial at {scale:g} times the batch failed{_why(error)}")
                deadline = deadline if scale < 1 else 0.0  # a small batch may not divide as needed
            else:
                sizing.trials.append(Trial(scale, None))
                too_large = scale
        sizing.trying = None
        gc.collect()
        torch.cuda.empty_cache()
    yield


def _ms(call: KeptCall, batch: int, on_gpu: bool) -> float:
    forward = call.prepare(batch)

    def both_ways() -> None:
        for weight in nn.Module.parameters(call.module):
            weight.grad = None
        if results := results_in(forward()):
            torch.autograd.backward(results, [torch.full_like(each, 1e-3) for each in results])

    both_ways()  # which may search for kernels
    return window.kernels_ms(both_ways) if on_gpu else _host_ms(both_ways)


def _host_ms(function: Callable[[], None]) -> float:
    seconds: list[float] = []
    while len(seconds) < _CPU_TIMINGS and sum(seconds) < _CPU_ENOUGH_S:
        began = perf_counter()
        function()
        seconds.append(perf_counter() - began)
    return 1000 * statistics.median(seconds)


def _has_room(sizing: Sizing, scale: float, on_gpu: bool) -> bool:
    more_bytes = sizing.peak_bytes(scale) - sizing.peak_bytes(1)
    if on_gpu:
        return more_bytes < torch.cuda.mem_get_info()[0]
    is_known = bool(sizing.footprints) or scale <= 1
    return is_known and more_bytes < _HOST_SHARE * psutil.virtual_memory().available


def _is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or any(each in str(error) for each in words)


def _why(error: BaseException) -> str:
    if isinstance(error, Refused):
        return (
            f": the model writes a file or reaches outside its process ({error}), which was refused"
        )
    return f" ({type(error).__name__}: {first_line(error)})"
