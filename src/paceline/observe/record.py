"""What was seen of a run. Diagnosis and reports read only this, and all of it is measured.

Every list has a bound that does not depend on the run's length. Times are milliseconds.
"""

from dataclasses import dataclass, field
from typing import Literal

from paceline.hardware.record import Machine
from paceline.observe.sizing.record import Sizing, Weights

Activity = Literal[
    "input",  # waiting for a batch in mid-epoch
    "restart",  # starting a loader's epoch, its first batch, and its end
    "forward",
    "backward",
    "optimizer",
    "step",  # a function under `paceline.replay`, which may hold all three
    "replicate",  # DataParallel copying the model
    "communication",  # collectives, and waiting for DDP's after backward has computed
    "syncbn",
    "checkpoint",
    "gc",  # collections that Python started
    "cleanup",  # those that the script asked for, and emptying the CUDA cache
    "anomaly",  # anomaly mode saving stacks
    "gpu",  # waiting for it on the script's lines, or leaving it work; only diagnosis names this
    "script",  # everything between those, placed on a line by stack samples
    "unplaced",  # the same, where no sample fell
]
COMPUTE: tuple[Activity, ...] = ("forward", "backward", "optimizer", "step")
Kind = Literal["training", "inference"]
Track = Literal["steps", "host", "gpu"]
# A rank that was killed outright never got to change "running".
Ending = Literal["running", "finished", "stopped", "interrupted", "terminated", "failed"]


@dataclass(frozen=True)
class Site:
    """A line of the user's own code."""

    file: str
    line: int


@dataclass
class Cost:
    """One activity at one line, summed over a phase's steady steps. Costs never overlap."""

    activity: Activity
    site: Site | None
    detail: str = ""  # the class or function called, or a loader's dataset
    calls: int = 0
    steps: int = 0  # in which it occurred
    ms: float = 0.0
    worst_ms: float = 0.0  # in one step
    second_ms: float = 0.0  # in the next worst


def once_ms(worst_ms: float, second_ms: float) -> float:
    """How much of the worst of some times was a pause that came only once."""
    return worst_ms - second_ms if worst_ms > 3 * second_ms else 0.0


@dataclass
class Stretch:
    """What the profiler saw of one activity at one line, in one of the window's steps."""

    activity: Activity
    site: Site | None
    host_ms: float = 0.0  # without waits for the GPU; the profiler lengthens it
    op_ms: float = 0.0  # the part of that inside torch's operations
    bulk_ms: float = 0.0  # the part of that beyond what calling them costs
    ops: int = 0  # outermost ones
    runs: int = 0  # of the line
    differentiable: bool = False
    nan_check_ms: float = 0.0  # the part of `op_ms` that anomaly mode added
    bucket_ms: float = 0.0  # and that DDP did, in copying gradients to its buckets
    norm_ms: float = 0.0  # and that is SyncBatchNorm's backward
    search_ms: float = 0.0  # the part of `host_ms` in cuDNN's trials, whose kernels count nowhere
    gpu_ms: float = 0.0  # kernels and copies, on the busiest device; no collectives
    kernels: int = 0
    syncs: int = 0  # waits for all earlier work, other than by a copy to the GPU
    upload_ms: float = 0.0  # the part of `gpu_ms` in copies to the GPU that no kernel hides
    upload_bytes: int = 0
    pageable_bytes: int = 0
    upload_syncs: int = 0
    allocation_ms: float = 0.0  # the part of `host_ms` in cudaMalloc and cudaFree
    # The shares of `host_ms` and `gpu_ms` that have gone by at its first wait; without one, at the
    # launch for which an empty queue has waited longest.
    host_lead: float = 0.0
    gpu_lead: float = 0.0

    @property
    def waits(self) -> int:
        return self.syncs + self.upload_syncs

    def add(self, other: "Stretch") -> None:
        """`other` follows this one."""
        host, gpu = self.host_lead * self.host_ms, self.gpu_lead * self.gpu_ms
        later_host = self.host_ms + other.host_lead * other.host_ms
        later_gpu = self.gpu_ms + other.gpu_lead * other.gpu_ms
        waits_longer = other.kernels and later_host - later_gpu > host - gpu
        if not self.waits and (other.waits or waits_longer):
            host, gpu = later_host, later_gpu
        for name, value in vars(other).items():
            if isinstance(value, bool):
                setattr(self, name, getattr(self, name) or value)
            elif value and isinstance(value, int | float):
                setattr(self, name, getattr(self, name) + value)
        self.lead_at(host, gpu)

    def lead_at(self, host_ms: float, gpu_ms: float) -> None:
        self.host_lead = min(1.0, host_ms / self.host_ms) if self.host_ms else 0.0
        self.gpu_lead = min(1.0, gpu_ms / self.gpu_ms) if self.gpu_ms else 0.0


@dataclass
class Window:
    """The few steps of a phase that ran under `torch.profiler`."""

    steps: int
    stretches: list[Stretch]  # of all those steps, in order
    python_in_forward: Stretch | None = None  # the costliest line there that hardly calls torch


@dataclass
class GpuClock:
    """A steady step as the GPU saw it, on average."""

    step_ms: float  # without a pause that came only once
    behind_ms: float  # by which it fell further behind the host, counting no catching up


@dataclass
class Phase:
    """Steps of one kind and one input shape, wherever they fall in the run."""

    kind: Kind
    shape: list[int] = field(default_factory=list)  # of one sample; empty if it varies
    batch: int = 0  # samples in a usual step of this rank; 0 if unknown
    steps_per_epoch: int | None = None
    warm_steps: int = 0
    warm_ms: float = 0.0
    warm_costs: list[Cost] = field(default_factory=list)
    profiled_steps: int = 0
    profiled_ms: float = 0.0
    steady_steps: int = 0
    steady_ms: float = 0.0
    steady_samples: int = 0
    costs: list[Cost] = field(default_factory=list)
    # Evenly spaced steady steps, by their number in the phase: the wait for other ranks.
    waits: dict[int, float] = field(default_factory=dict)
    # Steady steps whose shapes were new, and their time in forward and backward; then the others.
    fresh_steps: int = 0
    fresh_ms: float = 0.0
    known_steps: int = 0
    known_ms: float = 0.0
    updates: int = 0  # optimizer steps, in steady steps
    synced_passes: int = 0  # backward passes in which DDP exchanged gradients, in steady steps
    extra_passes: int = 0  # those of them that no optimizer step followed
    extra_site: Site | None = None
    window: Window | None = None
    gpu_clock: GpuClock | None = None
    sizing: Sizing | None = None  # only under `paceline plan`

    @property
    def steps(self) -> int:
        return self.warm_steps + self.profiled_steps + self.steady_steps


@dataclass
class Loader:
    """The DataLoaders over one class of dataset that one line iterates."""

    dataset: str
    site: Site | None
    made_at: Site | None = None
    reads_at: Site | None = None  # the dataset's `__getitem__` or `__iter__`
    collates_at: Site | None = None  # a `collate_fn` of the script's
    workers: int = 0
    persistent: bool = False
    pinned: bool = False
    by_keras: bool = False  # so its settings are not the script's to change
    by_trainer: bool = False  # of Transformers, which takes them under other names
    trains: bool = False
    epochs: int = 0
    size: int | None = None  # samples in the dataset
    drawn: int | None = None  # of those, by this rank in an epoch
    identity: str | None = None  # a digest of what the dataset holds
    prints: list[int] = field(default_factory=list)  # checksums of the first samples drawn
    order: int | None = None  # a checksum of the first batch's indices
    repeated_epochs: int = 0  # in which a shuffling DistributedSampler gave the same order again
    # Making batches, in this process or summed over its workers.
    batches: int = 0
    fetch_ms: float = 0.0
    fetch_cpu_ms: float = 0.0
    fetch_queued_ms: float = 0.0  # runnable, but without a core


@dataclass
class Cores:
    """How this process's threads fared with the scheduler, over `ms` of steady steps."""

    allowed: float  # by affinity and quota
    threads: int  # torch's
    threads_set_at: Site | None = None
    cpus: list[int] = field(default_factory=list)  # the affinity mask
    ms: float = 0.0
    running_ms: float = 0.0  # summed over threads
    queued_ms: float = 0.0
    main_running_ms: float = 0.0
    main_queued_ms: float = 0.0
    gloo_running_ms: float = 0.0


@dataclass
class Device:
    """A GPU on which the process has a context."""

    index: int
    name: str
    uuid: str  # "GPU-...", as NVML spells it
    multiprocessors: int
    total_bytes: int
    peak_bytes: int  # allocated by torch
    computes: bool  # it holds the model, or a replica


@dataclass
class Retention:
    """Autograd graphs that outlived their steps."""

    steps: int  # the age of the oldest
    made_at: list[Site]  # where the graph was seen, and the callers of that line
    kept_at: Site | None = None  # the statement that seems to keep it


@dataclass
class Facts:
    """What the script had set up."""

    torch_version: str = ""
    framework: str | None = None  # "keras" or "lightning"
    environment: dict[str, str] = field(default_factory=dict)
    parameters: int = 0
    gradient_bytes: int = 0
    tensor_counts: list[int] = field(default_factory=list)  # that a loop over weights would make
    models: dict[str, Weights] = field(default_factory=dict)  # the largest of each class called
    optimizers: dict[str, float | None] = field(default_factory=dict)  # by class: its first rate
    replicas: int = 1  # of a DataParallel
    replicated_at: Site | None = None
    backend: str | None = None  # that carries the gradients: "nccl", "gloo"...
    ddp_at: Site | None = None
    finds_unused: bool = False
    anomaly_at: Site | None = None
    cudnn_benchmark: bool = False
    compiled: bool = False
    replaying: bool = False  # under `paceline run` or `enable()`
    refusals: list[str] = field(default_factory=list)  # why regions were not replayed


@dataclass
class Bin:
    """Consecutive steps. Bins widen as the run goes on."""

    first: int  # counted over all phases, from 0
    steps: int
    ms: float  # in all
    worst_ms: float
    phase: int  # of most of them, as an index into `Rank.phases`
    host_bytes: int = 0  # resident, at the last reading
    gpu_bytes: int = 0  # allocated


@dataclass
class Slice:
    """An interval on a timeline. Those of one track nest or are disjoint."""

    track: Track
    name: str
    start_ms: float  # since `Rank.started`
    ms: float
    site: Site | None = None


@dataclass
class Rank:
    """One process that took steps. Its wall time is `before_ms`, its phases, and `after_ms`."""

    rank: int
    world: int
    host: str
    pid: int
    started: float  # seconds since the epoch
    job: str = ""  # the same for ranks that were launched together
    ending: Ending = "running"
    error: str | None = None  # the class of an uncaught exception
    error_at: Site | None = None
    wall_ms: float = 0.0
    before_ms: float = 0.0  # the first step
    after_ms: float = 0.0  # the last
    phases: list[Phase] = field(default_factory=list)
    bins: list[Bin] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)
    loaders: list[Loader] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    cores: Cores | None = None
    retention: Retention | None = None
    facts: Facts = field(default_factory=Facts)
    gaps: list[str] = field(default_factory=list)  # what could not be observed, and why

    @property
    def on_gpu(self) -> bool:
        return any(device.computes for device in self.devices)


@dataclass
class Run:
    command: list[str]
    status: int | None  # negative for a signal; None under `watch()`
    ranks: list[Rank]  # in order
    machines: list[Machine] = field(default_factory=list)
    sources: dict[str, dict[int, str]] = field(default_factory=dict)  # lines around each site
    problems: list[str] = field(default_factory=list)  # Paceline's own, that cut observation short
