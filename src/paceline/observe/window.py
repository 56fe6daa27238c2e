"""Run a few steps under PyTorch's profiler, noting when each span and each user's line began.

The trace is only written here. `digest` reads it afterwards, outside the training process.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import Any, ClassVar

import torch

from paceline.observe import cupti, sites, spool
from paceline.observe.spool import Marks
from paceline.observe.steps import Key
from paceline.replay import compat
from paceline.replay.trace import variables

_MOST_MARKS = 400_000
_LOG_LEVEL = "KINETO_LOG_LEVEL"


@dataclass
class OpenWindow:
    on_gpu: bool
    inside_spans: bool  # whether to follow lines there too; replay and Dynamo would take offence
    marks: Marks = field(default_factory=Marks)
    _profiler: Any = None
    _follows_lines: bool = False
    _span: Key = ("script", None, "")
    ever_opened: ClassVar[bool] = False  # in this process or one that it was forked from

    def start(self, current: Key) -> None:
        OpenWindow.ever_opened = True
        with _quietly(), cupti.allowed_to_detach(self.on_gpu):
            profiler = torch.autograd.profiler.profile(
                use_kineto=True, use_device="cuda" if self.on_gpu else None
            )
            profiler.__enter__()
        self._profiler = profiler
        self._tell_time()
        self._follows_lines = sys.gettrace() is None  # a debugger or coverage has it otherwise
        self.switch(current, perf_counter())

    def switch(self, key: Key, now: float) -> None:
        self._span = key
        self.marks.events.append((now, key[0], key[1], False))
        if not self._follows_lines:
            return
        wanted = key[0] == "script" or (key[0] == "forward" and self.inside_spans)
        if not wanted:
            self._unfollow()
        elif sys.gettrace() in (None, self._on_call):
            sys.settrace(self._on_call)
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if frame.f_trace is None and _is_followed(frame):
                    frame.f_trace = self._on_line
                frame = frame.f_back

    def pause(self, key: Key, began: float, ended: float) -> None:
        _, activity, where, _ = self.marks.events[-1]
        self.marks.events += [(began, key[0], key[1], False), (ended, activity, where, False)]

    def end_step(self) -> None:
        self.marks.ends.append(perf_counter())

    def stop(self, stem: str | None) -> None:
        """Write the trace and the marks under `stem`, or drop them."""
        self._stop_following()
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        self._tell_time()
        with _quietly():
            with cupti.detaching(self.on_gpu):
                profiler.__exit__(None, None, None)
            if stem is not None and self.marks.ends:
                profiler.export_chrome_trace(stem + spool.TRACE)
                if os.path.exists(stem + spool.TRACE):
                    spool.write(stem + spool.MARKS, self.marks)

    def abandon(self) -> None:
        """In a forked child, such as a loader's worker, which would record until it ended."""
        self._stop_following()
        compat.mute_profiler()

    def _stop_following(self) -> None:
        self._follows_lines = False
        self._unfollow()
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_trace == self._on_line:
                frame.f_trace = None
                variables.drop_copy(frame)
            frame = frame.f_back

    def _tell_time(self) -> None:
        """The profiler has a clock of its own, so both clocks mark the same moments."""
        for _ in range(spool.CLOCK_READINGS):
            with torch.autograd.profiler.record_function(spool.CLOCK):
                self.marks.clock.append(perf_counter())

    def _unfollow(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    @variables.spared
    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        return self._on_line if _is_followed(frame) else None

    @variables.spared
    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._follows_lines:
            return None
        if len(self.marks.events) > _MOST_MARKS:  # what follows must not be the last line's
            self.marks.events.append((perf_counter(), self._span[0], None, False))
            self._stop_following()
            return None
        at: FrameType | None = frame
        if event == "return":  # a caller that is not followed would seem to stay on its line
            caller = sites.users_frame(frame.f_back)
            at = caller if caller is not None and variables.may_follow(caller) else None
        self.marks.events.append((perf_counter(), self._span[0], sites.of(at), event == "line"))
        return self._on_line


def kernels_ms(function: Callable[[], None]) -> float:
    """How long a call keeps the GPU busy."""
    with _quietly():
        with cupti.allowed_to_detach(True):
            profiler = torch.autograd.profiler.profile(
                use_kineto=True, use_device="cuda", use_cpu=False
            )
            profiler.__enter__()
        try:
            function()
        finally:
            with cupti.detaching(True):
                profiler.__exit__(None, None, None)
    results: Any = profiler.kineto_results
    on_gpu = (e for e in results.events() if e.device_type().name == "CUDA")
    return float(sum(event.duration_ns() for event in on_gpu)) / 1e6


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Kineto logs each start and stop to standard error."""
    is_ours = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if is_ours:
            del os.environ[_LOG_LEVEL]


def _is_followed(frame: FrameType) -> bool:
    return sites.standing(frame.f_code.co_filename) == sites.USERS and variables.may_follow(frame)


compat.hide_from_compiler(OpenWindow._on_call, callees=True)
compat.hide_from_compiler(OpenWindow._on_line, callees=True)
