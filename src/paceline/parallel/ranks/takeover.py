"""Decide which backward passes are reduced in bulk, in place of PyTorch's reducer.

Only a replayed model of many small tensors gains from it. PyTorch's reducer keeps its state, and
gets the work back whenever the script asks DDP for anything but a mean.
"""

import weakref
from typing import Any

from paceline.parallel.ranks.buckets import Bulk
from paceline.replay import compat
from paceline.replay.backends import copies

FEWEST_TENSORS = 128
_MOST_BYTES = 256 << 20  # of gradients, since these buckets come on top of PyTorch's

# By PyTorch's reducer. A bucket holds each gradient in the layout that its parameter had when the
# buckets were sorted, so that moment must have been seen.
_unsorted: weakref.WeakSet[Any] = weakref.WeakSet()
_strides: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_bulks: weakref.WeakKeyDictionary[Any, Bulk] = weakref.WeakKeyDictionary()
_barred: weakref.WeakSet[Any] = weakref.WeakSet()


def offer(ddp: Any, was_replayed: bool) -> None:
    """After a forward pass: say whether its backward pass could be reduced in bulk."""
    if (reducer := getattr(ddp, "reducer", None)) is None or reducer in _barred:
        return
    if not compat.has_rebuilt_buckets(ddp):
        _unsorted.add(reducer)
    elif reducer in _unsorted:
        _unsorted.remove(reducer)
        _strides[reducer] = _strides_of(ddp)
    strides = _strides.pop(reducer, None) if was_replayed else None
    if strides is not None and strides == _strides_of(ddp) and _suits(ddp):
        _bulks[reducer] = Bulk(ddp)
    if (bulk := _bulks.get(reducer)) is not None:
        bulk.is_offered = was_replayed


def prepare(original: Any, reducer: Any, outputs: Any) -> None:
    """Stands in for `Reducer.prepare_for_backward`, which tells it to reduce the next pass."""
    if (bulk := _bulks.get(reducer)) is None or not bulk.take(original):
        original(reducer, outputs)


def check(original: Any, reducer: Any) -> Any:
    """Stands in for the methods that find an unfinished reduction."""
    if (bulk := _bulks.get(reducer)) is not None:
        bulk.require_finished()
    return original(reducer)


def step_aside(original: Any, reducer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for all else that can be done to a reducer."""
    _barred.add(reducer)
    if (bulk := _bulks.pop(reducer, None)) is not None:
        bulk.close()
    return original(reducer, *args, **kwargs)


def forget() -> None:
    _unsorted.clear()
    _strides.clear()
    while _bulks:
        _bulks.popitem()[1].close()


def _strides_of(ddp: Any) -> list[Any]:
    return [p.stride() if compat.is_ordinary(p) else None for p in compat.ddp_parameters(ddp)]


def _suits(ddp: Any) -> bool:
    parameters = [p for p in compat.ddp_parameters(ddp) if p.requires_grad]
    return (
        len(parameters) >= FEWEST_TENSORS
        and sum(p.nbytes for p in parameters) <= _MOST_BYTES
        and all(p.is_floating_point() and compat.is_ordinary(p) for p in parameters)
        and all(map(copies.is_dense, parameters))
        and len({p.device for p in parameters}) == 1
        and not any(getattr(module, "sparse", None) is True for module in ddp.module.modules())
        and compat.only_averages(ddp)
        and all(p.requires_grad for held, _ in compat.ddp_buckets(ddp) for p in held)
    )
