"""Fill and empty DDP's buckets in bulk, for a replayed model of many small tensors.

DDP copies each gradient into its bucket and back, and those launches can take longer than the whole
replay. Here the same buckets get the same numbers and leave at the same moments, so another rank
may go on using PyTorch's reducer. So does this one, whenever DDP is asked for anything but a mean.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.autograd import graph
from paceline.replay.backends import copies

FEWEST_TENSORS = 128
_MOST_BYTES = 256 << 20  # of gradients, since the buckets here come on top of PyTorch's

# PyTorch's own words begin these, since scripts and people search for them.
_UNFINISHED = (
    "Expected to have finished reduction in the prior iteration before starting a new one. "
    "{} of DDP's parameters got no gradient in it, such as {}. If that is meant, pass "
    "find_unused_parameters=True to DistributedDataParallel."
)
_TWICE = (
    "Expected to mark a variable ready only once. {} got a gradient in two backward passes after "
    "one forward pass through DistributedDataParallel."
)

# By PyTorch's reducer. A bucket holds each gradient in the layout that its parameter had when the
# buckets were sorted, so that moment must have been seen.
_unsorted: weakref.WeakSet[Any] = weakref.WeakSet()
_strides: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_reducers: weakref.WeakKeyDictionary[Any, "_Bulk"] = weakref.WeakKeyDictionary()


def offer(ddp: Any, was_replayed: bool) -> None:
    """After a forward pass: say whether its backward pass could be reduced in bulk."""
    if (reducer := getattr(ddp, "reducer", None)) is None:
        return
    if not compat.has_rebuilt_buckets(ddp):
        _drop(reducer)
        _unsorted.add(reducer)
    elif reducer in _unsorted:
        _unsorted.remove(reducer)
        _strides[reducer] = _strides_of(ddp)
    strides = _strides.pop(reducer, None) if was_replayed else None
    if strides is not None and strides == _strides_of(ddp) and _suits(ddp):
        _reducers[reducer] = _Bulk(ddp)
    if (bulk := _reducers.get(reducer)) is not None:
        bulk.is_offered = was_replayed and bulk.holds_for(ddp)


def prepare(original: Any, reducer: Any, outputs: Any) -> None:
    """Stands in for `Reducer.prepare_for_backward`, which tells it to reduce the next pass."""
    bulk = _reducers.get(reducer)
    if bulk is None or not bulk.take(lambda: original(reducer, outputs)):
        original(reducer, outputs)


def sort(original: Any, reducer: Any) -> Any:
    """Stands in for the call before each forward pass that finds an unfinished reduction."""
    if (bulk := _reducers.get(reducer)) is not None:
        bulk.require_finished()
    return original(reducer)


def forget() -> None:
    _unsorted.clear()
    _strides.clear()
    for reducer in list(_reducers):
        _drop(reducer)


def _drop(reducer: Any) -> None:
    _strides.pop(reducer, None)
    if (bulk := _reducers.pop(reducer, None)) is not None:
        bulk.close()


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


class _Bucket:
    def __init__(self, parameters: list[Tensor], flat: Tensor) -> None:
        self.parameters, self._flat = parameters, flat
        self.missing = len(parameters)
        self._work: Any = None
        self._views: list[Tensor] = []
        offset = 0
        for parameter in parameters:
            self._views.append(flat.as_strided(parameter.shape, parameter.stride(), offset))
            offset += parameter.numel()

    def send(self, group: Any) -> None:
        compat.foreach_copy(self._views, self._gradients())
        self._work = group.allreduce([self._flat.mul_(1 / group.size())])

    def receive(self) -> None:
        work, self._work = self._work, None
        work.wait()
        compat.foreach_copy(self._gradients(), self._views)

    def _gradients(self) -> list[Any]:
        found = [parameter.grad for parameter in self.parameters]
        for index in [index for index, grad in enumerate(found) if grad is None]:
            found[index] = self.parameters[index].grad = torch.zeros_like(self.parameters[index])
        return found


class _Bulk:
    """Like PyTorch's reducer, it has a hook after each parameter's gradient has accumulated."""

    def __init__(self, ddp: Any) -> None:
        self.is_offered = False
        self._ddp, self._group = weakref.ref(ddp), weakref.ref(ddp.process_group)
        with torch.inference_mode(False):
            self._buckets = [_Bucket(*parts) for parts in compat.ddp_buckets(ddp)]
            self._owners = [bucket for bucket in self._buckets for _ in bucket.parameters]
            self._parameters = [p for bucket in self._buckets for p in bucket.parameters]
            self._handles = [
                graph.edge(parameter)[0].register_hook(functools.partial(self._arrive, index))
                for index, parameter in enumerate(self._parameters)
            ]
        self._are_unchanged = compat.metadata_check(self._parameters)
        self._is_pytorchs = True  # its reducer may be waiting for a pass, and cannot be called off
        self._hand_back: Callable[[], None] | None = None  # set while this one waits for a pass
        self._arrived: set[int] = set()
        self._sent = 0

    def holds_for(self, ddp: Any) -> bool:
        # Such a hook could edit a gradient between its arrival and the filling of its bucket.
        hooks = (compat.TENSOR_HOOKS, compat.ACCUMULATION_HOOKS)
        return (
            ddp.process_group is self._group()
            and compat.only_averages(ddp)
            and not any(getattr(p, name) for name in hooks for p in self._parameters)
            and self._are_unchanged(*self._parameters)
        )

    def require_finished(self) -> None:
        if self._arrived:
            absent = [index for index in range(len(self._owners)) if index not in self._arrived]
            raise RuntimeError(_UNFINISHED.format(len(absent), self._name(min(absent, default=0))))

    def take(self, hand_back: Callable[[], None]) -> bool:
        """Whether the next pass is reduced here. `hand_back` gives it to PyTorch after all."""
        is_taken = self.is_offered and not self._is_pytorchs
        self.is_offered, self._is_pytorchs = False, not is_taken
        self._hand_back = hand_back if is_taken else None
        return is_taken

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._hand_back is not None and not self._arrived:
            self._hand_back()

    def _arrive(self, index: int, *grads: Any) -> None:
        if self._hand_back is None:
            self._is_pytorchs = False
            return
        if not self._arrived and torch.is_grad_enabled():  # the copies become part of the graph
            return self._give_up(index)
        if index in self._arrived:
            raise RuntimeError(_TWICE.format(self._name(index)))
        self._arrived.add(index)
        bucket = self._owners[index]
        bucket.missing -= 1
        if not bucket.missing:
            self._send_ready()
        return None

    def _give_up(self, index: int) -> None:
        hand_back, self._hand_back, ddp = self._hand_back, None, self._ddp()
        if hand_back is not None and ddp is not None:
            hand_back()
            held = set(self._parameters)
            in_order = [id(p) for p in compat.ddp_parameters(ddp) if p in held]
            compat.mark_ready(ddp.reducer, in_order.index(id(self._parameters[index])))

    @torch.no_grad()
    def _send_ready(self) -> None:
        while self._sent < len(self._buckets) and not self._buckets[self._sent].missing:
            self._buckets[self._sent].send(self._group())
            self._sent += 1
        if self._sent == len(self._buckets):
            compat.after_backward_pass(self._finish)

    @torch.no_grad()
    def _finish(self) -> None:
        self._hand_back, self._sent = None, 0
        self._arrived.clear()
        for bucket in self._buckets:
            bucket.missing = len(bucket.parameters)
        for bucket in self._buckets:
            bucket.receive()

    def _name(self, index: int) -> str:
        ddp = self._ddp()
        named = ddp.module.named_parameters() if ddp is not None else ()
        return next((name for name, p in named if p is self._parameters[index]), "a parameter")
