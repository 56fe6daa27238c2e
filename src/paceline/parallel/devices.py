"""Where replicas run. A device's id is its CUDA index, or `CPU`, as in `Tensor.get_device`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

CPU = -1
replicas: int | None = None  # what `--replicas` asked for


def is_cpu(given: Any) -> bool:
    if isinstance(given, str | torch.device):
        return torch.device(given).type == "cpu"
    return bool(given == CPU)


def id_of(given: Any) -> int:
    """Under `--replicas`, a GPU that this machine lacks stands for a device that it has."""
    if is_cpu(given) or not torch.cuda.is_available():
        return CPU
    index = torch.device(given).index if isinstance(given, str | torch.device) else given
    if index is None:
        return torch.cuda.current_device()
    return int(index % torch.cuda.device_count() if replicas else index)


def ids_of(given: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(id_of, given))


def device(identity: int) -> torch.device:
    return torch.device("cpu") if identity == CPU else torch.device("cuda", identity)


def place(wanted: Sequence[int]) -> tuple[int, ...]:
    """The device of each replica: those wanted, or under `--replicas` those and then the rest."""
    if replicas is None:
        return tuple(wanted)
    gpus = torch.cuda.device_count()
    named = (each % gpus if gpus and each != CPU else CPU for each in wanted)
    there = list(dict.fromkeys([*named, *range(gpus)])) or [CPU]
    return tuple(itertools.islice(itertools.cycle(there), replicas))


def are_separate_gpus(ids: Sequence[int]) -> bool:
    return CPU not in ids and len(set(ids)) == len(ids)


def are_known(ids: Sequence[int] = ()) -> bool:
    """Not so if ids may mean another kind of accelerator. This starts CUDA's driver."""
    return replicas is not None or CPU in ids or torch.cuda.is_available()
