"""What a reader of a plan must know beside its figures."""

import dataclasses
from collections.abc import Iterator, Sequence

from paceline.diagnose.notes import sentences
from paceline.observe.record import Rank
from paceline.plan import forecast, links
from paceline.plan.forecast import Setting
from paceline.plan.job import Job
from paceline.plan.model import Cluster
from paceline.plan.record import PhasePlan

_NVLINK = "nvlink3"
_WORTH_A_LINK = 0.1


def about_phase(job: Job, setting: Setting, clusters: Sequence[Cluster]) -> list[str]:
    gaps = job.view.phase.sizing.gaps if job.view.phase.sizing else []
    return sentences([*_nvlink(job, setting, clusters), *gaps, *_basis(job)])


def about_run(rank: Rank, phases: Sequence[PhasePlan]) -> list[str]:
    return sentences(_limits(rank, phases))


def _limits(rank: Rank, phases: Sequence[PhasePlan]) -> Iterator[str]:
    if len({each.advice.command for each in phases}) > 1:
        yield f"each phase is planned as if alone; in one job, follow that for {phases[0].name}"
    if not rank.on_gpu:
        yield (
            'no GPU was used, so a "GPU" here is a device as fast as this process, and gains '
            "nothing from replay"
        )
    if rank.ending == "stopped":
        yield (
            "the script was stopped early, so later phases, such as validation, may be missing. "
            "A larger `--steps` runs it for longer"
        )


def _basis(job: Job) -> Iterator[str]:
    view = job.view
    if not view.phase.batch:
        yield "the batch size is unknown, so each step counts as one sample"
    if job.devices > 1:
        yield f"one GPU's step is derived from a run on {job.devices} devices, so it is rough"
    if view.phase.sizing is not None and (scale := view.phase.sizing.trying):
        yield f"the process ended during a trial at {scale:g} times the batch, after the script"
    if not any(map(job.timing.curve.is_measured, (0.5, 2))):
        hint = "; `paceline plan SCRIPT` measures them" * (view.phase.sizing is None)
        yield f"times at other batch sizes are extrapolated from this one{hint}"
    if job.memory is None:
        yield "memory was not measured, so the largest batch is unknown"
    elif not job.memory.is_weighed:
        yield "memory is extrapolated from the whole run's peak, so the largest batch errs low"
    if view.on_gpu and view.pace is None:
        yield "no kernels were profiled, so no gain from replay is counted"
    if job.trains and job.micro_batches > len(job.work(job.batch).exchanges):
        yield "DDP is taken to exchange gradients once an update: accumulate under `no_sync()`"


def _nvlink(job: Job, setting: Setting, clusters: Sequence[Cluster]) -> Iterator[str]:
    nvlink = links.parse(_NVLINK)
    cluster = max((each for each in clusters if each.nodes == 1), key=lambda each: each.gpus)
    if not job.trains or cluster.gpus == 1 or setting.link.gb_s > nvlink.gb_s / 4:
        return
    now, then = (
        forecast.row(job, setting, "ddp", each, each.gpus * job.batch).samples_per_s
        for each in (cluster, dataclasses.replace(cluster, link=nvlink))
    )
    verdict = "would help" if then / now - 1 >= _WORTH_A_LINK else "is not needed"
    yield (
        f"NVLink {verdict}: DDP on {cluster.gpus} GPUs at {job.batch:,} each would be "
        f"{max(0.0, then / now - 1):.0%} faster on {_NVLINK} than on {setting.link.name}"
    )
