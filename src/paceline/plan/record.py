"""A plan, as its reports show it. Only `Observed` is measured; the rest is predicted."""

from dataclasses import dataclass, field
from typing import Literal

from paceline.observe.record import Kind
from paceline.plan.links import Link
from paceline.plan.model import Bottleneck, Strategy

Fixed = Literal["total", "per_gpu"]  # which batch stays as it is when GPUs are added


@dataclass
class Observed:
    """A step as it ran."""

    devices: int
    batch: int  # in all; 0 if unknown
    step_ms: float
    samples_per_s: float
    steady_steps: int
    host_ms: float  # without waiting for batches or the GPU
    gpu_ms: float | None
    loader_samples_per_s: float | None  # that one worker makes
    workers: int | None
    memory_bytes: int | None  # in tensors, at the peak
    model_calls: float
    exchanges: int
    gradient_bytes: int  # in all of them
    early_share: float | None  # of those bytes, ready before the last tenth of their pass
    collectives: float  # SyncBatchNorm's and the script's own


@dataclass
class Row:
    strategy: Strategy
    gpus: int  # in all
    nodes: int
    batch_per_gpu: int
    total_batch: int
    step_ms: float
    samples_per_s: float
    low: float  # to `high`: the 80% range
    high: float
    epoch_s: float | None
    memory_bytes: int | None  # the smallest card that would do
    fits: bool | None
    bottleneck: Bottleneck
    workers: int | None  # of each process
    fixed: Fixed | None = None
    efficiency: float = 1.0  # the speed over that of as many GPUs, each alone


@dataclass
class Advice:
    gpus: int
    batch_per_gpu: int
    total_batch: int
    largest_batch: int | None  # on one GPU; 0 if none fits
    workers: int | None
    learning_rate: str
    reason: str
    changes: list[str]  # to make to the script
    warnings: list[str]
    command: str
    prediction: Row


@dataclass
class PhasePlan:
    name: str
    kind: Kind
    observed: Observed
    advice: Advice
    rows: list[Row]  # with the script's loader as it is
    batches: list[Row]  # on one GPU, as written
    notes: list[str]


@dataclass
class Plan:
    link: Link
    network: Link | None  # if any row has several machines
    memory_bytes: int | None  # of a card
    cores: float  # of a machine
    phases: list[PhasePlan]  # the main one first
    notes: list[str] = field(default_factory=list)
