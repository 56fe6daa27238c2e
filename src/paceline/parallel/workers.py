"""Long-lived threads, one for each replica, with the modes that PyTorch gives its new ones."""

import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from paceline import tracebacks
from paceline.parallel.devices import CPU
from paceline.replay import compat

T = TypeVar("T")
_STALLED_SECONDS, _STALLED_SHARE = 0.2, 0.01  # of that time spent computing
_LONGEST_TURN = 120.0  # seconds, in case it waits by spinning

_Task = tuple["Future[Any]", Callable[[], Any]]
_workers: list[tuple[threading.Thread, "queue.SimpleQueue[_Task | None]"]] = []


def submit(replica: int, work: Callable[..., T], *args: Any) -> "Future[T]":
    """Python's own executors would refuse work from an exit handler."""
    while len(_workers) <= replica:
        tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        name = f"paceline-replica-{len(_workers)}"
        thread = threading.Thread(target=_serve, args=(tasks,), name=name, daemon=True)
        thread.start()
        _workers.append((thread, tasks))
    future: Future[T] = Future()
    _workers[replica][1].put((future, functools.partial(work, *args)))
    return future


def _serve(tasks: "queue.SimpleQueue[_Task | None]") -> None:
    while (task := tasks.get()) is not None:
        future, work = task
        try:
            report = functools.partial(future.set_result, work())
        except BaseException as error:
            report = functools.partial(future.set_exception, error)
        del task, work, future  # the call's tensors go before the script carries on
        report()
        del report


def conduct(work: Callable[[], T]) -> T:
    """Run it on the first replica's thread, which also records and replays for all the others."""
    future = submit(0, work)
    try:
        return future.result()
    finally:
        wait([future])  # after Ctrl-C: the script's handler must not meet a call that is half done
        del future  # an exception's traceback leads back to this frame


def stop() -> None:
    while _workers:
        thread, tasks = _workers.pop()
        tasks.put(None)
        if thread is not threading.current_thread():
            thread.join()  # or it might still be freeing CUDA handles as the process exits


@dataclass(frozen=True)
class Modes:
    """What replicas take over from the calling thread. They start without any other mode."""

    ids: tuple[int, ...]
    streams: tuple[torch.cuda.Stream | None, ...]
    grad: bool
    gpu_autocast: bool  # PyTorch hands on the switch but not the type, so a replica uses float16
    cpu_autocast: torch.dtype | None
    threads: int

    @staticmethod
    def now(ids: tuple[int, ...]) -> "Modes":
        streams = {each: torch.cuda.current_stream(each) for each in set(ids) - {CPU}}
        return Modes(
            ids,
            tuple(map(streams.get, ids)),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cuda"),
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            torch.get_num_threads(),
        )

    def take_streams(self) -> None:
        """For the rest of this thread's life, or until the next call."""
        for stream in filter(None, reversed(self.streams)):
            torch.cuda.set_stream(stream)

    @contextlib.contextmanager
    def of(self, replica: int) -> Iterator[None]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if (stream := self.streams[replica]) is not None:
                stack.enter_context(compat.on_device(self.ids[replica]))
                torch.cuda.set_stream(stream)
                stream.query()  # gives a new thread its CUDA context, or cuBLAS would warn
                if self.gpu_autocast:
                    stack.enter_context(torch.autocast("cuda"))
            else:
                if self.cpu_autocast is not None:
                    stack.enter_context(torch.autocast("cpu", self.cpu_autocast))
                if any(self.streams) and (keras := sys.modules.get("keras")) is not None:
                    stack.enter_context(keras.device("cpu"))
            yield


@dataclass(frozen=True)
class Failure:
    """A replica's exception, to be raised once they have all finished."""

    reraise: Callable[[], Any]


def attempt(modes: Modes, replica: int, work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Exception as error:
        tracebacks.strip(error)
        place = "cpu" if modes.ids[replica] == CPU else modes.ids[replica]
        return Failure(compat.failure(f"in replica {replica} on device {place}"))


def results(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if type(outcome) is Failure:
            outcome.reraise()
    return outcomes


class Thread(NamedTuple):
    ident: int
    clock: int | None  # of its processor time, which only the thread itself can safely ask for

    @staticmethod
    def current() -> "Thread":
        ident, ask = threading.get_ident(), getattr(time, "pthread_getcpuclockid", None)
        return Thread(ident, ask and ask(ident))


class Turns:
    """Replicas that share a device run in order, so that they draw random numbers in order and
    do not fight for the GIL. One that waits, perhaps for another, loses its turn."""

    def __init__(self, ids: Sequence[int], first: int = 0) -> None:
        last: dict[int, int] = {}
        self._before: dict[int, int | None] = {}
        for replica in range(first, len(ids)):
            self._before[replica], last[ids[replica]] = last.get(ids[replica]), replica
        self._threads: dict[int, Thread] = {}
        self._begun = [threading.Event() for _ in ids]
        self._done = [threading.Event() for _ in ids]

    @contextlib.contextmanager
    def of(self, replica: int) -> Iterator[None]:
        if (before := self._before[replica]) is not None:
            self._begun[before].wait()
            wait_unless_stalled(self._done[before], self._threads[before], _STALLED_SECONDS)
        self._threads[replica] = Thread.current()
        self._begun[replica].set()
        try:
            yield
        finally:
            self._done[replica].set()


def wait_unless_stalled(event: threading.Event, thread: Thread, seconds: float) -> None:
    """Wait for `thread` to set `event`, unless it waits itself or does nothing for that long."""
    for share in (0.05, 0.2):  # replicas that meet usually do so early
        if event.wait(share * _STALLED_SECONDS) or _is_waiting(thread):
            return
    worked = _seconds_worked(thread)
    for _ in range(int(_LONGEST_TURN / seconds)):
        if event.wait(seconds):
            return
        before, worked = worked, _seconds_worked(thread)
        if worked - before < _STALLED_SHARE * seconds:
            return


def _is_waiting(thread: Thread) -> bool:
    frame = sys._current_frames().get(thread.ident)
    return frame is not None and frame.f_code is threading.Condition.wait.__code__


def _seconds_worked(thread: Thread) -> float:
    try:
        return time.process_time() if thread.clock is None else time.clock_gettime(thread.clock)
    except OSError:  # it has just ended
        return 0.0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)
