"""What is measured: each case's script, length and target."""

from dataclasses import dataclass, field

# Paceline times a few calls, records, captures and times again before it settles.
WARMUP = 20


@dataclass(frozen=True)
class Case:
    name: str
    workload: str
    target: float  # the least speed-up over plain Python
    steps: int
    arguments: tuple[str, ...] = ()
    after: int = 6
    plain_warmup: int = WARMUP  # fewer where a step is slow, and every step does the same work
    control: bool = False  # must not get slower; left out of the geometric mean
    not_applicable: dict[str, str] = field(default_factory=dict)  # by peer, the reason
    # With four replicas on one card: over nn.DataParallel, and over plain Python with no replicas.
    replica_target: float = 1.5
    single_target: float | None = None


_PRUNING = {"graphs": "forward branches on 42 host reads, so a graph would never prune"}
_DEEP = {"replica_target": 10.0, "single_target": 2.0}

CASES = {
    case.name: case
    for case in (
        Case("resnet1001", "resnet1001", 2.5, steps=15, after=4, plain_warmup=3, **_DEEP),
        Case(
            "condensenet-val",
            "condensenet",
            2.5,
            steps=100,
            arguments=("--timed", "validation"),
            not_applicable=_PRUNING,
        ),
        Case("darts", "darts", 2.0, steps=5, after=3, plain_warmup=3, **_DEEP),
        Case(
            "contragan",
            "contragan",
            1.8,
            steps=12,
            plain_warmup=6,  # by then the loss scale has stopped falling, and no update is skipped
            not_applicable={
                "graphs": "D's second call would overwrite what the first saved for backward, "
                "and a graph would freeze requires_grad and track_running_stats"
            },
        ),
        Case(
            "progan",
            "progan",
            1.5,
            steps=20,
            arguments=("--resolution", "8"),
            not_applicable={
                "graphs": "a graph would freeze alpha, and make_graphed_callables has no double "
                "backward for the gradient penalty"
            },
        ),
        Case("faceswap", "faceswap", 1.1, steps=100),
        Case(
            "condensenet-train",
            "condensenet",
            0.97,
            steps=50,
            control=True,
            not_applicable=_PRUNING,
        ),
        Case("resnet50", "resnet50", 0.97, steps=15, after=2, plain_warmup=3, control=True),
        Case(
            "transformer",
            "transformer",
            0.97,
            steps=100,
            control=True,
            not_applicable={"graphs": "a graph has one shape, and most steps bring a new one"},
        ),
    )
}

# The classes that must be replayed for a comparison of results to mean anything.
MAIN_MODELS = {
    "resnet1001": ("PreActResNet",),
    "condensenet": ("CondenseNet",),
    "darts": ("SearchNetwork",),
    "progan": ("Generator", "Discriminator"),
    "contragan": ("Generator", "Discriminator"),
    "faceswap": ("Functional",),
}
WRAPPED_MODELS = {"faceswap": ("ModelWithLoss",)}  # where DataParallel gets another
