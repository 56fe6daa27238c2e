"""Which process of a distributed job speaks for it."""

from __future__ import annotations

import os
import sys

# A rank counts only beside its job's size: RANK alone may be the script's own setting.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)

joined: int | None = None  # this process's rank in its last process group


def is_first_rank() -> bool:
    """True for rank 0, and for a process that has no rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return (from_environment()[0] if joined is None else joined) == 0


def from_environment() -> tuple[int, int]:
    """The rank that a launcher gave this process, and the size of its job."""
    for rank_name, size_name in _RANK_AND_SIZE:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name)
        if rank.isdecimal() and size is not None:
            return int(rank), max(int(size) if size.isdecimal() else 0, int(rank) + 1)
    return 0, 1
