"""Predict one row of a plan: a job, on so many GPUs, at such a batch."""

import dataclasses
import math
from dataclasses import dataclass

from paceline.plan import model
from paceline.plan.job import Job
from paceline.plan.links import Link
from paceline.plan.model import Cluster, Estimate, Strategy
from paceline.plan.record import Row
from paceline.plan.timing import Times

# Shares by which one GPU's step may be off, from the benchmarks of the doctor and the plan.
_NOISE, _TRIED, _EXTRAPOLATED, _SAVING = 0.03, 0.1, 0.3, 0.25
_LOADER_DOUBT = 1.15
_NOTABLE = 0.15  # of the step


@dataclass(frozen=True)
class Setting:
    """The machines that are asked about."""

    link: Link
    network: Link
    memory_bytes: int | None
    cores: float

    def cluster(self, gpus: int, nodes: int = 1) -> Cluster:
        return Cluster(gpus, self.link, nodes, self.network)


def row(
    job: Job,
    setting: Setting,
    strategy: Strategy,
    cluster: Cluster,
    total_batch: int,
    tune_loader: bool = False,
) -> Row:
    batch = -(-total_batch // cluster.gpus)
    is_one_process = strategy != "ddp" and cluster.nodes == 1
    scale = (total_batch if is_one_process else batch) / job.batch  # of one loader's batches
    cores = setting.cores / (1 if is_one_process else cluster.gpus_per_node)
    replayed = strategy == "paceline"
    estimate = model.estimate(job.work(batch, replayed), strategy, cluster)
    estimate = _with_own_doubt(estimate, job, batch, job.times(batch, replayed))
    workers = None
    if (supply := job.supply) is not None:
        workers = supply.workers_for(estimate.ms, scale, cores) if tune_loader else supply.workers
        ms = supply.step_ms(estimate.ms, scale, workers, cores)
        estimate = Estimate(
            ms,
            supply.step_ms(estimate.least_ms, scale / _LOADER_DOUBT, workers, cores),
            supply.step_ms(estimate.most_ms, scale * _LOADER_DOUBT, workers, cores),
            "loader" if ms - estimate.ms > _NOTABLE * ms else estimate.bottleneck,
        )
    needed, capacity = _memory(job, strategy, cluster, batch), setting.memory_bytes
    rate, low, high = estimate.rates(total_batch)
    return Row(
        strategy=strategy,
        gpus=cluster.gpus,
        nodes=cluster.nodes,
        batch_per_gpu=batch,
        total_batch=total_batch,
        step_ms=estimate.ms,
        samples_per_s=rate,
        low=low,
        high=high,
        epoch_s=job.epoch_samples and max(job.epoch_samples, total_batch) / rate,
        memory_bytes=needed,
        fits=None if needed is None or capacity is None else needed <= capacity,
        bottleneck=estimate.bottleneck,
        workers=workers,
    )


def _with_own_doubt(estimate: Estimate, job: Job, batch: int, times: Times) -> Estimate:
    """That of one GPU's step, which is independent of the scaling model's."""
    scale, saved_ms = batch / job.batch, job.times(batch, False).step_ms - times.step_ms
    is_tried = job.timing.curve.is_measured(scale) and job.devices == 1
    share = (_NOISE if scale == 1 else _TRIED) if is_tried else _EXTRAPOLATED
    idle_ms = max(0.0, times.step_ms - (times.gpu_ms or 0.0))  # no more than that can go
    below = (share * times.step_ms, min(_SAVING * saved_ms, idle_ms / 2))
    above = (share * times.step_ms, _SAVING * saved_ms)
    return dataclasses.replace(
        estimate,
        least_ms=estimate.ms - math.hypot(estimate.ms - estimate.least_ms, *below),
        most_ms=estimate.ms + math.hypot(estimate.most_ms - estimate.ms, *above),
    )


def _memory(job: Job, strategy: Strategy, cluster: Cluster, batch: int) -> int | None:
    if job.memory is None:
        return None
    scale, more_bytes = batch / job.batch, 0.0
    if cluster.gpus > 1 and job.trains:  # DDP's buckets, or gradients on their way to GPU 0
        more_bytes += sum({each.name: each.weights.trained_bytes for each in job.calls}.values())
    return job.memory.needed(scale, strategy == "paceline" and job.timing.can_replay, more_bytes)
