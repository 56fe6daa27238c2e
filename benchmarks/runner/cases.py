"""What is measured: each case's script, length and target."""

from dataclasses import dataclass, field

# Paceline times a few calls, records, captures and times again before it settles.
WARMUP = 20
NO_SLOWER = 0.97  # the speed-up that passes for none, given the noise


@dataclass(frozen=True)
class Case:
    name: str
    workload: str
    target: float  # the least speed-up over plain Python
    steps: int
    arguments: tuple[str, ...] = ()
    after: int = 6
    plain_warmup: int = WARMUP  # fewer where a step is slow, and every step does the same work
    first_steady_step: int = 1  # step 0 also makes the optimizers' state
    tuned_target: float = 1.2  # the least speed-up with --tune
    control: bool = False  # left out of the geometric means
    not_applicable: dict[str, str] = field(default_factory=dict)  # by peer or "floor", the reason
    # With four replicas on one card: over nn.DataParallel, and over plain Python with no replicas.
    replica_target: float = 1.5
    single_target: float | None = None

    def ordinary_steps(self, count, size):
        """Arguments for `count` steps like the window's: no short batch, validation or pruning."""
        lengths = ("--warmup", 0, "--steps", count, "--after", 1, "--epoch-steps", count + 2)
        return [*self.arguments, "--size", size, "--workers", 0, *lengths]


_PRUNING = {"graphs": "forward branches on 42 host reads, so a graph would never prune"}
_DEEP = {"replica_target": 10.0, "single_target": 2.0}
_CONTROL = {"control": True, "tuned_target": NO_SLOWER}

CASES = {
    case.name: case
    for case in (
        Case(
            "resnet1001",
            "resnet1001",
            2.5,
            steps=15,
            after=4,
            plain_warmup=3,
            tuned_target=4.5,
            **_DEEP,
        ),
        Case(
            "condensenet-val",
            "condensenet",
            2.5,
            steps=100,
            arguments=("--timed", "validation"),
            not_applicable=_PRUNING,
        ),
        Case("darts", "darts", 5.0, steps=5, after=3, plain_warmup=3, **_DEEP),
        Case(
            "contragan",
            "contragan",
            1.8,
            steps=12,
            plain_warmup=6,  # by then the loss scale has stopped falling, and no update is skipped
            first_steady_step=6,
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
        Case("faceswap", "faceswap", 1.1, steps=100, tuned_target=1.5),
        Case(
            "condensenet-train",
            "condensenet",
            2.0,
            steps=50,
            not_applicable=_PRUNING,
            **_CONTROL,
        ),
        Case("resnet50", "resnet50", NO_SLOWER, steps=15, after=2, plain_warmup=3, **_CONTROL),
        Case(
            "transformer",
            "transformer",
            NO_SLOWER,
            steps=100,
            not_applicable={
                "graphs": "a graph has one shape, and most steps bring a new one",
                "floor": "the work changes with the length, so no one step stands for the rest",
            },
            **_CONTROL,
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
