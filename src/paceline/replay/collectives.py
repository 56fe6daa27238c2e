"""Collectives as operations on a tape.

Another rank may be running the same call as written, so a replay has to make each of them exactly
once, in plain Python's order. For the same reason they stay outside CUDA graphs: NCCL wants a
collective captured on all ranks or on none. That also leaves them under its watchdog.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.replay import compat

LIBRARY = torch.library.Library("paceline", "DEF")

_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_local = threading.local()


class Exchange(torch.autograd.Function):
    """Its backward pass makes a collective. Unlike the script's functions, it reads no state."""


def is_exchange(node: compat.Node) -> bool:
    return isinstance(node, compat.PythonNode) and issubclass(compat.function_of(node), Exchange)


def is_foreign(node: compat.Node) -> bool:
    """Whether its backward pass is Python that no template can stand for."""
    return isinstance(node, compat.PythonNode) and not is_exchange(node)


def number_of(group: Any) -> int:
    """What stands for a process group among an operation's arguments."""
    number = next((number for number, known in _groups.items() if known is group), None)
    if number is None:
        number = next(_numbers)
        _groups[number] = group
    return number


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """The other ranks see nothing of the collectives inside, whose results mean nothing."""
    _local.rehearses = True
    try:
        yield
    finally:
        _local.rehearses = False


def is_rehearsal() -> bool:
    return getattr(_local, "rehearses", False)


def _all_gather(rows: Tensor, row: Tensor, number: int) -> None:
    if is_rehearsal():
        rows.copy_(row)
    else:
        compat.gather_rows(rows, row, _groups[number])


def _all_reduce(tensor: Tensor, number: int) -> None:
    if not is_rehearsal():
        dist.all_reduce(tensor, group=_groups[number])


def define(schema: str, kernel: Any) -> Any:
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.paceline, name).default


all_gather = define("all_gather_(Tensor(a!) rows, Tensor row, int group) -> ()", _all_gather)
all_reduce = define("all_reduce_(Tensor(a!) tensor, int group) -> ()", _all_reduce)
