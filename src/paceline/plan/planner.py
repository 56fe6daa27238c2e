"""Make a plan of a run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paceline.diagnose import notes as run_notes
from paceline.diagnose.views import groups, total
from paceline.hardware.record import Machine
from paceline.observe.record import Run
from paceline.plan import advice, forecast, links, notes
from paceline.plan.errors import PlanError
from paceline.plan.forecast import Setting
from paceline.plan.job import Job
from paceline.plan.links import Link
from paceline.plan.model import MOST_GPUS, STRATEGIES, Cluster
from paceline.plan.record import Fixed, Observed, PhasePlan, Plan, Row

_GPUS_A_MACHINE = 8
_SCALES = (1 / 4, 1 / 2, 1, 2, 4, 8)
_EARLY = 0.9  # of a backward pass


@dataclass(frozen=True)
class Question:
    """What is not given is taken from `machine`, or else from the machine of the run."""

    gpus: tuple[int, ...] = (1, 2, 4, 8)  # in each machine if `nodes` is given, or else in all
    nodes: int | None = None
    link: Link | None = None
    network: Link | None = None
    memory_bytes: int | None = None
    cores: float | None = None
    batches: tuple[int, ...] = ()  # to predict on one GPU, besides the usual ones
    machine: Machine | None = None

    def __post_init__(self) -> None:
        if (most := max(self.gpus) * (self.nodes or 1)) > MOST_GPUS:
            raise PlanError(
                f"{self.nodes:,} machines of {max(self.gpus):,} GPUs are {most:,}; valid are 1 to "
                f"{MOST_GPUS:,} in all. With --nodes, --gpus counts those in each machine"
            )


def plan(run: Run, question: Question) -> Plan:
    try:
        return _plan(run, question)
    except ArithmeticError as error:  # an edited file, with figures that no machine gives
        raise PlanError(f"cannot plan the run: it is inconsistent ({error})") from None


def _plan(run: Run, question: Question) -> Plan:
    phases = groups(run)
    about_run = run_notes.about_seeing(run, phases)
    if not phases:
        raise PlanError(" ".join(["no steady step was seen, so there is no plan.", *about_run]))
    jobs = [Job(group) for group in phases]
    setting = _setting(jobs[0], question)
    clusters = _clusters(setting, question)
    plans = [_of_phase(job, setting, clusters, question.batches) for job in jobs]
    return Plan(
        link=setting.link,
        network=setting.network if any(each.nodes > 1 for each in clusters) else None,
        memory_bytes=setting.memory_bytes,
        cores=setting.cores,
        phases=plans,
        notes=[*about_run, *notes.about_run(jobs[0].view.rank, plans)],
    )


def _setting(job: Job, question: Question) -> Setting:
    rank, other = job.view.rank, question.machine
    own = next((each for each in job.view.run.machines if each.host == rank.host), None)
    sizes = [card.memory_bytes or 0 for card in other.cards] if other else []
    if not any(sizes):
        sizes = [device.total_bytes for device in rank.devices if device.computes]
    processor = other.processor if other else None
    counts = (processor.affinity, processor.quota) if processor else ()
    return Setting(
        link=question.link or links.inside(other or own),
        network=question.network or links.between(other or own),
        memory_bytes=question.memory_bytes or min((n for n in sizes if n > 0), default=None),
        cores=question.cores or min((n for n in counts if n and n > 0), default=job.cores),
    )


def _clusters(setting: Setting, question: Question) -> list[Cluster]:
    """One GPU is always among them, as the yardstick."""
    counts, nodes = sorted(set(question.gpus)), question.nodes
    shapes = [(n * nodes, nodes) if nodes else (n, _fewest_machines(n)) for n in counts]
    return [setting.cluster(*shape) for shape in dict.fromkeys([(1, 1), *shapes])]


def _fewest_machines(gpus: int) -> int:
    """Each with as many, as torchrun's command has it."""
    return gpus // max(each for each in range(1, _GPUS_A_MACHINE + 1) if gpus % each == 0)


def _of_phase(
    job: Job, setting: Setting, clusters: Sequence[Cluster], batches: Sequence[int]
) -> PhasePlan:
    advised = advice.advise(job, setting, clusters)
    largest = advised.largest_batch
    usual = [int(job.batch * scale) // job.unit * job.unit for scale in _SCALES]
    most = min(math.inf if largest is None else largest, job.epoch_samples or math.inf)
    usual = [size for size in (*usual, largest or 0) if size <= most]
    sizes = {*usual, *batches} if job.view.phase.batch else set()
    alone = setting.cluster(1)
    return PhasePlan(
        name=job.name,
        kind=job.view.phase.kind,
        observed=_observed(job),
        advice=advised,
        rows=list(_rows(job, setting, clusters)),
        batches=[
            forecast.row(job, setting, "ddp", alone, n) for n in sorted(sizes | {job.batch}) if n
        ],
        notes=notes.about_phase(job, setting, clusters),
    )


def _rows(job: Job, setting: Setting, clusters: Sequence[Cluster]) -> Iterator[Row]:
    ways: tuple[Fixed, ...] = ("total", "per_gpu")
    for fixed in ways:
        alone: dict[str, float] = {}
        for cluster, strategy in ((c, s) for c in clusters for s in STRATEGIES):
            batch = job.total_batch if fixed == "total" else job.batch * cluster.gpus
            if batch < cluster.gpus * job.unit or (strategy == "dp" and cluster.nodes > 1):
                continue
            row = forecast.row(job, setting, strategy, cluster, batch)
            rate_alone = alone.setdefault(strategy, row.samples_per_s)
            row.fixed, row.efficiency = fixed, row.samples_per_s / cluster.gpus / rate_alone
            yield row


def _observed(job: Job) -> Observed:
    view, work, supply = job.view, job.work(job.batch), job.supply
    buckets = [bucket for exchange in work.exchanges for bucket in exchange.buckets]
    gradient_bytes = int(sum(exchange.bytes for exchange in work.exchanges))
    early_bytes = sum(bucket.bytes for bucket in buckets if bucket.ready < _EARLY)
    host_ms = view.step_ms - total(view.of("input", "gpu"))
    if (pace := view.pace) is not None:
        host_ms = sum(s.host_ms for s in pace.stretches if s.activity != "input") / pace.steps
    return Observed(
        devices=job.devices,
        batch=view.phase.batch * view.rank.world,
        step_ms=view.step_ms,
        samples_per_s=1000 * job.total_batch / view.step_ms,
        steady_steps=view.phase.steady_steps,
        host_ms=host_ms,
        gpu_ms=view.gpu_ms,
        loader_samples_per_s=1000 * job.batch / supply.making_ms
        if supply and supply.making_ms
        else None,
        workers=supply.workers if supply else None,
        memory_bytes=int(job.memory.sizing.peak_bytes(1)) if job.memory else None,
        model_calls=work.calls,
        exchanges=len(work.exchanges),
        gradient_bytes=gradient_bytes,
        early_share=early_bytes / gradient_bytes if buckets and gradient_bytes else None,
        collectives=work.collectives + 2 * work.sync_norms,
    )
