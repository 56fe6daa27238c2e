"""What the user asked of replay."""

from dataclasses import dataclass

MODES = ("auto", "always", "off")


@dataclass(frozen=True)
class Settings:
    """`always` skips the is-it-faster check. `skip` holds class and function names."""

    mode: str = "auto"
    skip: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"replay must be one of {', '.join(MODES)}, not {self.mode!r}")
