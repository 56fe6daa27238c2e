"""What was measured of replicas, for the summary and `--report`. It needs no torch."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Figures:
    """Times and bytes are for one call and its backward pass. All are measured."""

    name: str
    devices: list[str]  # of each replica
    batch: list[int]  # on each, at its largest
    replayed: bool  # whether the figures are of replayed calls
    samples_per_s: float | None = None  # through the wrapper, over its latest calls
    bytes_moved: float = 0.0  # to and from the other replicas
    moving_ms: float | None = None  # that computing had to wait for weights and gradients
    replica_ms: float | None = None  # one replica's forward pass, on its device, if replayed
    trains: bool = False
    host_bound: bool = False  # as written, the GPUs had finished by the time that Python had
    memory: dict[str, int] = field(default_factory=dict)  # peak bytes reserved, by GPU


meters: dict[str, Any] = {}  # by class name


def collect() -> list[Figures]:
    return [figures for meter in meters.values() if (figures := meter.figures()) is not None]
