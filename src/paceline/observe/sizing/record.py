"""What a phase needs and exchanges. A *scale* is a batch size over the observed one."""

from dataclasses import dataclass, field


@dataclass
class Weights:
    """Of one model."""

    bytes: int = 0  # buffers too
    tensors: int = 0
    trained_bytes: int = 0
    trained_tensors: int = 0
    sync_norms: int = 0  # SyncBatchNorm layers in training mode


@dataclass
class Calls:
    """A step's like calls of one outermost model."""

    name: str
    count: float
    weights: Weights
    batch: int = 0  # in each; 0 if unknown


@dataclass
class Bucket:
    """Gradients that DDP would send together."""

    bytes: int
    ready: float  # the share of the backward pass that had gone by


@dataclass
class Gradients:
    """Those of a backward pass that an update followed."""

    tensors: int
    share: float  # of a step's time in backward passes
    buckets: list[Bucket]


@dataclass(frozen=True)
class Footprint:
    """The bytes in use at one moment, by how they grow with the batch."""

    fixed: int
    linear: int
    quadratic: int = 0  # as in a loss over all pairs of samples

    def at(self, scale: float) -> float:
        return self.fixed + scale * self.linear + scale**2 * self.quadratic


@dataclass
class Trial:
    """The step's model calls and their backward passes alone, at another batch size."""

    scale: float
    ms: float | None  # in kernels, or in all on a CPU; None if memory ran out


@dataclass
class Sizing:
    calls: list[Calls] = field(default_factory=list)
    gradients: list[Gradients] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)  # each is the peak at some scale
    largest: Footprint = Footprint(0, 0)  # one tensor of each kind that grows
    made: Footprint = Footprint(0, 0)  # all tensors of the weighed steps, as a measure of work
    trials: list[Trial] = field(default_factory=list)
    trying: float | None = None  # the scale of a trial that had begun, and never ended
    gaps: list[str] = field(default_factory=list)  # what could not be measured, and why

    def peak_bytes(self, scale: float) -> float:
        return max((each.at(scale) for each in self.footprints), default=0.0)
