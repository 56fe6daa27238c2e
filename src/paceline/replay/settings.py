"""What the user asked of replay."""

import math
from dataclasses import dataclass

MODES = ("auto", "always", "off")
MOST_REPLICAS = 64
TUNE_SECONDS = 75.0  # recording a very long step takes as long again, and three minutes cover both


@dataclass(frozen=True)
class Settings:
    """`always` skips the is-it-faster check. `skip` holds class and function names.

    `replicas` is how many every DataParallel gets, whatever its script asks for. `tune` is the
    seconds that may go on trying other kernels, or None to keep plain Python's.
    """

    mode: str = "auto"
    skip: frozenset[str] = frozenset()
    replicas: int | None = None
    tune: float | None = None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"replay must be one of {', '.join(MODES)}, not {self.mode!r}")
        count = self.replicas
        if count is not None and (type(count) is not int or not 1 <= count <= MOST_REPLICAS):
            raise ValueError(f"replicas must be a number from 1 to {MOST_REPLICAS}, not {count!r}")
        budget = self.tune
        if budget is not None and not (type(budget) in (int, float) and 0 <= budget < math.inf):
            raise ValueError(
                f"the tuning budget must be finite, and zero or more seconds, not {budget!r}"
            )
        if budget is not None and self.mode == "off":
            raise ValueError("tuning needs replay, which is off")


def tuning_budget(tune: bool, seconds: float | None) -> float | None:
    """`Settings.tune`, from the two options."""
    if type(tune) is not bool:
        raise TypeError(f"tune must be True or False, not {tune!r}")
    if seconds is not None and not tune:
        raise ValueError("a tuning budget was given, but tuning is not on")
    return TUNE_SECONDS if tune and seconds is None else seconds


active = Settings()  # those that were last installed
