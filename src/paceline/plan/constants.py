"""The scaling model's fitted constants. `benchmarks/scaling.py` fits them; see docs/scaling.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    # DDP
    hook_ms: float = 0.0233  # for each gradient tensor
    bucket_gb_s: float = 112.0  # copying gradients to the buckets and back
    straggling: float = 0.0105  # of the step, for each doubling of the ranks
    overlap: float = 0.605  # of what could hide behind backward, where that was not timed
    # nn.DataParallel
    replicate_ms: float = 0.0534  # for each weight tensor and replica
    launch_ms: float = 0.05  # of the host in forward for each weight tensor, where not measured
    contention: float = 1.5  # by which threads that share the GIL slow each other
    # Links without peer access, for which no all-reduce has been published
    pcie4_host_gb_s: float = 4.25
    board_share: float = 0.374  # of PCIe's speed, since a board's GPUs share their way to the host
    # The range
    doubt: float = 2.1  # the factor by which DDP's own costs may be off
    step_doubt: float = 0.00662  # of the step


FITTED = Constants()
