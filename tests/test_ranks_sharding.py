"""Models that are spread over two real ranks."""

import pytest
import torch
import torch.distributed as dist
from replaying import STEPS, Net, batch
from torch import nn

from paceline.replay import ledger

WIDTH = 16


def sharded(device, technique):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    if technique == "FSDP":
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
    elif technique == "DeepSpeed":
        model[0].weight.ds_id = 0  # how it marks a parameter that it has spread
    else:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh, plan)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(STEPS):
        loss = model(torch.randn(4, WIDTH).to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def reasons(device):
    return [(each.replayed, each.reason) for each in ledger.entries() if not each.found]


@pytest.mark.parametrize("technique", ["FSDP", "tensor parallelism", "DeepSpeed"])
def test_a_sharded_model_runs_as_written_with_the_reason(ranks, technique):
    ranks.compare(sharded, technique)
    expected = (0, f"is in a job that uses {technique}, which Paceline leaves alone")
    assert ranks.call(reasons) == [[expected] * 2] * 2


def piped(device):
    model, rank, seen = Net().to(device), dist.get_rank(), []
    for _ in range(STEPS):
        result = model(batch(device)).detach()
        (dist.recv if rank else dist.send)(result, 1 - rank)
        seen.append(result)
    return seen


def test_a_pipeline_runs_as_written_only_where_it_could_hang(ranks):
    ranks.compare(piped)
    for ((replayed, reason),) in ranks.call(reasons):
        assert (replayed == 0, "sends and receives" in str(reason)) == (ranks.device == "cuda",) * 2
