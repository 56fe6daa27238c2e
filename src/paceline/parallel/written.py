"""Run the replicas' Python as written, each on its own thread."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any

import torch
from torch import Tensor

from paceline import keras_variables
from paceline.parallel import anywhere, devices, workers
from paceline.parallel.blueprint import Blueprint
from paceline.parallel.job import Copying, Job
from paceline.parallel.trees import Tree
from paceline.parallel.turns import Turns
from paceline.replay import compat


def copies(
    blueprint: Blueprint, ids: Sequence[int], copying: Copying, one_by_one: bool = False
) -> list[list[Tensor]]:
    """Each replica's parameters and buffers. Between GPUs they go PyTorch's own way, in flat
    pieces, unless they must come `one_by_one`: a tape could not tell apart what shares memory."""
    weights = blueprint.sources[: blueprint.weights]
    buffers = blueprint.sources[blueprint.weights :]
    is_own = one_by_one or not devices.are_separate_gpus(ids)
    broadcast = anywhere.broadcast if is_own else compat.Broadcast.apply
    with torch.set_grad_enabled(copying.differentiable):
        sent = broadcast(ids, *weights) if weights else ()
    with torch.no_grad():
        held = broadcast(ids, *buffers) if buffers else ()

    def row(tensors: Sequence[Tensor], size: int, replica: int) -> Sequence[Tensor]:
        return tensors[replica * size : (replica + 1) * size]

    first = [*(weights if copying.detached else sent[: len(weights)]), *buffers]
    others = range(1, len(ids))
    return [first, *([*row(sent, len(weights), i), *row(held, len(buffers), i)] for i in others)]


@contextlib.contextmanager
def inside(job: Job, replica: int, tree: Tree) -> Iterator[Callable[[], Any]]:
    """Sets this thread up for that replica, and gives its call."""
    args, kwargs = job.shares[replica]
    if job.is_seen:
        job.roots[replica] = tree.modules[0]
    keras_variables.local.lent = tree.variables
    try:
        with job.modes.of(replica):
            yield functools.partial(tree.modules[0], *args, **kwargs)
    finally:
        keras_variables.local.lent = None


class Stable:
    """One module's resident trees."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._trees: dict[int, Tree] = {}

    def run(self, job: Job) -> list[Any]:
        with job.reading.moving(job.modes):
            tensors = copies(self._blueprint, job.ids, job.copying)
        job.reading.note_copies(self._blueprint.sources, len(job.ids), job.copying.differentiable)
        return self.run_from(0, job, tensors)

    def run_from(self, first: int, job: Job, tensors: list[list[Tensor]]) -> list[Any]:
        """The results of that replica, on this thread, and of the later ones."""
        turns = Turns(job.ids, first)
        futures = [
            workers.submit(replica, self.run_one, job, replica, tensors[replica], turns)
            for replica in range(first + 1, len(job.ids))
        ]
        try:
            outcome = self.run_one(job, first, tensors[first], turns)
        finally:
            wait(futures)
        return workers.results([outcome, *(future.result() for future in futures)])

    def run_one(self, job: Job, replica: int, tensors: list[Tensor], turns: Turns) -> Any:
        with turns.of(replica):
            tree = self._trees.pop(replica, None) or Tree(self._blueprint)
            tree.dress(tensors, replica == 0)
            with inside(job, replica, tree) as call:
                outcome = workers.attempt(job.modes, replica, call)
            del call
        if tree.undress():
            self._trees[replica] = tree
        return outcome
