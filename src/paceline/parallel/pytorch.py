"""PyTorch's own way: new replicas and new threads at every call."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from paceline.parallel import devices, workers
from paceline.parallel.job import Copying, Share
from paceline.parallel.modes import Modes
from paceline.parallel.turns import Turns
from paceline.replay import compat
from paceline.replay.engine import ENGINE

# Taken before `patch` replaces them.
_REPLICATE = compat.PARALLEL_MODULES["replicate"].replicate
PARALLEL_APPLY = compat.PARALLEL_MODULES["parallel_apply"].parallel_apply


def replicate(module: Any, ids: Sequence[Any], detach: bool) -> list[Any]:
    return _REPLICATE(module, devices.ids_of(ids), detach)  # type: ignore[no-any-return]


def parallel_apply(modules: Any, inputs: Any, kwargs: Any = None, ids: Any = None) -> list[Any]:
    """With CPU replicas, which PyTorch refuses, this does as it would."""
    placed = devices.ids_of([None] * len(modules) if ids is None else ids)
    with ENGINE.hushed():
        if devices.CPU not in placed:
            return PARALLEL_APPLY(modules, inputs, kwargs, placed)  # type: ignore[no-any-return]
        modes, calls = Modes.now(placed), shares(inputs, kwargs)
        if not len(modules) == len(calls) == len(placed):
            raise AssertionError("The numbers of modules, inputs and devices are not equal")
        return _on_new_threads(modes, modules, calls)


def _on_new_threads(modes: Modes, modules: Any, calls: list[Share]) -> list[Any]:
    turns, outcomes = Turns(modes.ids), {}

    def run(replica: int) -> None:
        with turns.of(replica):
            outcomes[replica] = _run(modes, replica, modules[replica], calls[replica])

    threads = [threading.Thread(target=run, args=(replica,)) for replica in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return workers.results([outcomes[replica] for replica in range(len(calls))])


def shares(inputs: Sequence[Any], kwargs: Sequence[dict[str, Any]] | None) -> list[Share]:
    """What `parallel_apply` would call each replica with."""
    named = [{}] * len(inputs) if kwargs is None else kwargs
    if len(named) != len(inputs):
        raise AssertionError("The numbers of inputs and of keyword arguments are not equal")
    listed = (tuple(each) if isinstance(each, list | tuple) else (each,) for each in inputs)
    return list(zip(listed, named, strict=True))


def in_order(module: Any, calls: Sequence[Share], modes: Modes, copying: Copying) -> list[Any]:
    """PyTorch's replicas, one after another on this thread, whose cuDNN kernels replays share."""

    def copy() -> list[Any]:
        modes.take_streams()
        with torch.set_grad_enabled(copying.differentiable):
            return replicate(module, modes.ids, copying.detached)

    replicas = workers.submit(1, copy).result()  # here it would change Keras state that guards read
    run = functools.partial(_run, modes)
    return workers.results(list(map(run, range(len(calls)), replicas, calls)))


def _run(modes: Modes, replica: int, module: Any, share: Share) -> Any:
    with modes.of(replica):
        return workers.attempt(modes, replica, functools.partial(module, *share[0], **share[1]))
