"""Long-lived threads, one for each replica, and how their exceptions reach the script."""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from paceline import tracebacks
from paceline.parallel.devices import CPU
from paceline.parallel.modes import Modes
from paceline.replay import compat, signals

T = TypeVar("T")

_LOOK_SECONDS = 0.5  # between two looks for a handler that has waited long enough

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
    return signals.held(lambda: _conduct(work))


def _conduct(work: Callable[[], T]) -> T:
    future = submit(0, work)
    try:
        while not (wait([future], _LOOK_SECONDS).done or signals.are_overdue()):
            pass
        return signals.through(future.result, (), {})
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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)
