"""Counts a workload's steps, and times a window of them."""

import contextlib
import gc
import json
import math
import os
import statistics
import time
from itertools import pairwise

import torch

# The runner passes its launch time, so that start-up includes the interpreter and the imports.
STARTED_AT = float(os.environ.get("BENCHMARK_LAUNCHED_AT", time.time()))
_LAUNCHED = time.perf_counter() - (time.time() - STARTED_AT)


class Clock:
    """A run is `warmup` steps, then the `steps` of the window, then `after` more.

    The clock waits for the GPU only at the window's two ends. Between them it asks only the host,
    so the workload overlaps host and GPU as it would without it.
    """

    def __init__(self, options, device):
        self.step = 0
        self.window_start = options.warmup
        self.window_end = options.warmup + options.steps
        self.total = self.window_end + options.after
        self.epochs = math.ceil(self.total / options.epoch_steps)
        self._gpus = sorted(set(options.device_ids)) if device.type == "cuda" else []
        self._file = options.timing
        self._trace = options.trace
        self._marks = []
        self._collections = []  # how many full ones Python had made at each mark
        self._before_window_s = None
        self._window_reserved = None
        self._epoch_steps = options.epoch_steps
        self._epoch_peaks = []

    @property
    def done(self):
        return self.step >= self.total

    def over(self, batches):
        """Yield from `batches`, a step for each, until they or the run come to an end."""
        if self.done:
            return
        if self.step == 0:
            self._mark()
        for batch in batches:
            with self._traced():
                yield batch
            self.step += 1
            self._mark()
            if self.step > self.window_end and self.step % self._epoch_steps == 0:
                self._epoch_peaks.append(self._largest(torch.cuda.max_memory_reserved))
            if self.done:
                return

    def report(self):
        """Print the figures of the finished run, and write them if `--timing` asked."""
        step_ms = [1000 * (end - start) for start, end in pairwise(self._marks)]
        collected = [i for i, (old, new) in enumerate(pairwise(self._collections)) if new > old]
        figures = {
            "warmup_steps": self.window_start,
            "total_steps": self.step,
            "mean_ms": statistics.fmean(step_ms),
            "median_ms": statistics.median(step_ms),
            "step_ms": step_ms,
            "steps_with_full_collection": collected,  # as indices of step_ms
            "before_window_s": self._before_window_s,
            "peak_reserved_bytes": self._largest(torch.cuda.max_memory_reserved),
            "peak_allocated_bytes": self._largest(torch.cuda.max_memory_allocated),
            "window_reserved_bytes": self._window_reserved,
            "epoch_peak_bytes": self._epoch_peaks,  # tells steady growth from a single step up
        }
        line = (
            f"{figures['mean_ms']:.2f} ms a step over {len(step_ms)} steps "
            f"(median {figures['median_ms']:.2f}), {self._before_window_s:.1f} s before them"
        )
        if self._gpus:
            line += f", peak {figures['peak_reserved_bytes'] / 2**30:.2f} GiB reserved"
        print(line)
        if self._file:
            self._file.write_text(json.dumps(figures))

    @contextlib.contextmanager
    def _traced(self):
        if self._trace is None or self.step != self.total - 1:
            yield
            return
        with torch.profiler.profile() as profile:
            yield
        profile.export_chrome_trace(str(self._trace))

    def _mark(self):
        if not self.window_start <= self.step <= self.window_end:
            return
        if self._is_at_edge():
            for gpu in self._gpus:
                torch.cuda.synchronize(gpu)
        self._marks.append(self._now())
        self._collections.append(gc.get_stats()[-1]["collections"])
        if self.step == self.window_start:
            self._before_window_s = self._marks[0] - _LAUNCHED
        elif self.step == self.window_end:
            self._window_reserved = self._largest(torch.cuda.memory_reserved)

    def _is_at_edge(self):
        return self.step in (self.window_start, self.window_end)

    def _now(self):
        return time.perf_counter()

    def _largest(self, statistic):
        return max((statistic(gpu) for gpu in self._gpus), default=None)
