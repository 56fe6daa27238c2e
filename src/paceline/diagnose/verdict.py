"""What diagnosis concludes, which is all that a report shows besides the record itself."""

from dataclasses import dataclass, field

from paceline.observe.record import Activity, Kind, Site

IDS = tuple(
    """
    launch-bound dataparallel-overhead small-batch host-sync host-work parameter-loop checkpoint-io
    forced-cleanup gc-pause debug-mode warm-up retuning input-bound slow-storage worker-restart
    host-to-device cpu-oversubscription duplicate-data missing-set-epoch communication-bound
    missing-no-sync sync-batchnorm straggler socket-fallback retained-graph memory-imbalance
    stray-context no-peer-access narrow-link throttled mixed-gpus misread-throughput
    """.split()
)
# Without a profile these are missed on a GPU, or only a part of their cost is seen.
NEED_KERNELS = frozenset(
    """
    launch-bound dataparallel-overhead small-batch host-sync host-to-device forced-cleanup
    debug-mode sync-batchnorm
    """.split()
)


@dataclass
class Finding:
    id: str
    title: str  # a few words, such as "waiting for the loader"
    ms_per_step: float  # predicted: what the remedy would take off a step of `phase`
    evidence: str  # measured; one or two sentences
    remedy: str
    file: str | None = None
    line: int | None = None
    rank: int = 0  # the one at fault, or the one that it costs most
    phase: str = ""  # a `PhaseSummary.name`
    share: float = 0.0  # `ms_per_step` over that phase's step
    only_time: bool = True  # if not, it harms results or memory, and stands however cheap it is

    def at(self, site: Site | None) -> "Finding":
        if site is not None:
            self.file, self.line = site.file, site.line
        return self


@dataclass
class RankSummary:
    rank: int
    step_ms: float
    batch: int
    breakdown: dict[Activity, float]  # the host's ms a step, largest first; it sums to `step_ms`
    gpu_ms: float | None  # busy, a step; None without a GPU or a window


@dataclass
class PhaseSummary:
    """Measured over steady steps, leaving out pauses that came only once."""

    name: str  # "training", "inference", or "training at 3x32x32" if there are several
    kind: Kind
    steps: int
    steady_steps: int
    step_ms: float
    batch: int  # over all ranks; 0 if unknown
    samples_per_s: float | None  # over all ranks
    epoch_s: float | None
    warm_steps: int
    warm_s: float
    ranks: list[RankSummary]


@dataclass
class Wall:
    """One rank's whole life."""

    rank: int
    seconds: dict[str, float]  # "start-up", "warm-up", each phase, "profiler", "pauses", "exit"
    attributed: float  # the share that has an activity, a line or one of those other names


@dataclass
class Verdict:
    phases: list[PhaseSummary]  # the main one first; empty if no steady step was seen
    findings: list[Finding]  # costliest first
    ruled_out: list[Finding]  # looked at, and too small to be findings; costliest first
    walls: list[Wall]
    notes: list[str] = field(default_factory=list)  # how the run ended, what was not seen, hints
    unprofiled: list[str] = field(default_factory=list)  # phases whose GPU could hide a finding
