"""What the user asked of replay."""

from dataclasses import dataclass

MODES = ("auto", "always", "off")
MOST_REPLICAS = 64


@dataclass(frozen=True)
class Settings:
    """`always` skips the is-it-faster check. `skip` holds class and function names.

    `replicas` is how many every DataParallel gets, whatever its script asks for.
    """

    mode: str = "auto"
    skip: frozenset[str] = frozenset()
    replicas: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"replay must be one of {', '.join(MODES)}, not {self.mode!r}")
        count = self.replicas
        if count is not None and (type(count) is not int or not 1 <= count <= MOST_REPLICAS):
            raise ValueError(f"replicas must be a number from 1 to {MOST_REPLICAS}, not {count!r}")
