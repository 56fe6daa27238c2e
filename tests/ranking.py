"""Ranks that stay alive between tests, each comparing a scenario as written and replayed."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist
from replaying import compare

from paceline.parallel.ranks import takeover

TIMEOUT = 60


class Ranks:
    """Gloo ranks on the CPU, or NCCL ranks that share a GPU."""

    def __init__(self, device, count=2):
        self.device, self.count, self._workers = device, count, []

    def compare(self, scenario, *args, **options):
        """As `replaying.compare` on each rank, for `scenario(device, *args)`. Gives no result."""
        self.call(_compare, scenario, args, options)

    def call(self, function, *args):
        """Each rank's result of `function(device, *args)`."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args))
        results = []
        for rank, (_, pipe) in enumerate(self._workers):
            failure, result = _answer(pipe)
            results.append(result)
            if failure:
                others = [_answer(other, 1)[0] or "" for _, other in self._workers[rank + 1 :]]
                self.close()
                pytest.fail("\n".join([f"rank {rank}: {failure}", *others]), pytrace=False)
        return results

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = (rank, self.count, self.device, f"{self._folder.name}/store", theirs)
            self._workers.append(
                (context.Process(target=_serve, args=arguments, daemon=True), ours)
            )
            self._workers[-1][0].start()
            theirs.close()

    def close(self):
        while self._workers:
            process, _ = self._workers.pop()
            process.kill()
            process.join()


def _answer(pipe, seconds=3 * TIMEOUT):
    try:
        return pipe.recv() if pipe.poll(seconds) else ("it gave no answer", None)
    except (EOFError, ConnectionError):
        return "it died", None


def _compare(device, scenario, args, options):
    compare(lambda device: scenario(device, *args), device, **options)


def _serve(rank, count, device, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=f"rank{rank}")
    torch.set_num_threads(1)
    if rank == 0:  # the others keep PyTorch's reducer, as these models are small
        takeover.FEWEST_TENSORS = 1
    torch.backends.cudnn.deterministic = True
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        timeout=datetime.timedelta(seconds=TIMEOUT),
        store=dist.FileStore(store, count),
        rank=rank,
        world_size=count,
    )
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(device, *args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def own_batch(device, *shape):
    """Other numbers on each rank, from generators that stay alike."""
    return torch.randn(dist.get_world_size(), *shape)[dist.get_rank()].clone().to(device)
