"""Which process of a distributed job speaks for it."""

import os
import sys

# A rank counts only beside its job's size: RANK alone may be the script's own setting.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def is_first_rank() -> bool:
    """True for rank 0, and for a process that has no rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    for rank, size in _RANK_AND_SIZE:
        if os.environ.get(rank, "").isdecimal() and size in os.environ:
            return int(os.environ[rank]) == 0
    return True
