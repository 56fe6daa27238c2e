"""The `--ddp` option: a process for each device id."""

import gc
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import _functions as functions


def add_option(parser):
    parser.add_argument(
        "--ddp", action="store_true", help="a process for each device id, not nn.DataParallel"
    )


class LoneSyncBatchNorm(nn.SyncBatchNorm):
    """PyTorch's makes no collectives on one rank. This one does, so that they can be timed."""

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        self.num_batches_tracked.add_(1)
        state = (self.weight, self.bias, self.running_mean, self.running_var)
        return functions.SyncBatchNorm.apply(
            x, *state, self.eps, self.momentum, dist.group.WORLD, 1
        )


def with_sync_batch_norm(model):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in model.modules() if dist.get_world_size() == 1 else ():
        if isinstance(module, nn.SyncBatchNorm):
            module.__class__ = LoneSyncBatchNorm
    return model


def start(train, parser, options, batch):
    """Call `train(rank, options, folder)`, here or in each rank."""
    if options.ddp and batch % len(options.device_ids):
        parser.error("with --ddp, the number of devices must divide the batch")
    with tempfile.TemporaryDirectory() as folder:
        if options.ddp:
            arguments = (train, options, Path(folder))
            torch.multiprocessing.spawn(_serve, arguments, len(options.device_ids))
        else:
            train(0, options, Path(folder))


def _serve(rank, train, options, folder):
    train(rank, options, folder)
    gc.collect()  # PyTorch can deadlock if a DDP model outlives its Gloo group
    dist.barrier()
    dist.destroy_process_group()


def join(rank, options, device, folder):
    """Gives the number of ranks. From here on, `options` names only this rank's device."""
    if not options.ddp:
        return 1
    ranks = len(options.device_ids)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if len(set(options.device_ids)) < ranks:
        # NCCL lets ranks share a GPU only if they appear to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    options.device_ids = [options.device_ids[rank]]
    return ranks
