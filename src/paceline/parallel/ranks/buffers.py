"""DDP's broadcast of a replayed model's buffers, without its work for each module and tensor."""

import operator
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from paceline.parallel.watch import Watch
from paceline.replay import compat
from paceline.replay.engine import ENGINE

_TABLES = operator.attrgetter(*compat.MODULE_TABLES[1:])

_walks: weakref.WeakKeyDictionary[Any, "_Walk"] = weakref.WeakKeyDictionary()


def forget() -> None:
    _walks.clear()


def collect(original: Any, ddp: Any) -> None:
    """DDP walks the whole model before each broadcast, in case a buffer has been replaced."""
    walk = _walks.pop(ddp, None)
    if walk is not None and walk.is_same(ddp):
        _walks[ddp] = walk
        return
    original(ddp)
    if ENGINE.has_just_replayed(ddp.module) and _is_walked_as_usual(ddp.module):
        _walks[ddp] = _Walk(ddp)


def _is_walked_as_usual(root: Any) -> bool:
    walks = [root.named_buffers, *(module.named_modules for module in root.modules())]
    usual = (nn.Module.named_buffers, nn.Module.named_modules)
    return all(getattr(walk, "__func__", None) in usual for walk in walks)


class _Walk:
    def __init__(self, ddp: Any) -> None:
        self._inner = list(ddp.module.modules())[1:]  # the root may refer to its wrapper
        self._tables = self._find_tables(ddp)
        self._watch = Watch(self._tables)
        self._ignored = set(ddp.parameters_to_ignore)

    def _find_tables(self, ddp: Any) -> list[Any]:
        return [table for module in (ddp.module, *self._inner) for table in _TABLES(module)]

    def is_same(self, ddp: Any) -> bool:
        return (
            all(map(operator.is_, self._find_tables(ddp), self._tables))
            and not self._watch.changes()
            and set(ddp.parameters_to_ignore) == self._ignored
        )


def broadcast(
    original: Any, ddp: Any, tensors: list[Tensor], buffer_size: int, authoritative_rank: int = 0
) -> None:
    """The same collectives, without a launch for each tensor to copy it back."""
    is_replayed = ENGINE.has_just_replayed(ddp.module) and not torch.is_grad_enabled()
    if not is_replayed or not all(map(compat.is_ordinary, tensors)):
        return original(ddp, tensors, buffer_size, authoritative_rank)  # type: ignore[no-any-return]
    for indices in compat.buckets_by_size(tensors, buffer_size):
        bucket = [tensors[index] for index in indices]
        flat = compat.flatten(bucket)
        original(ddp, [flat], buffer_size, authoritative_rank)
        if ddp.process_group.rank() != authoritative_rank:
            compat.foreach_copy(bucket, compat.unflatten(flat, bucket))
    return None
