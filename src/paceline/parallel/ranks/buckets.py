"""Fill and empty DDP's buckets in bulk.

DDP copies each gradient into its bucket and back, and those launches can take longer than the whole
replay. Here the same buckets get the same numbers and leave at the same moments, so another rank
may go on using PyTorch's reducer.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.autograd import graph
from paceline.replay.autograd.schedule import has_hooks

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


class Bulk:
    """Like PyTorch's reducer, it has a hook after each parameter's gradient has accumulated.

    It keeps neither that reducer nor its DDP alive, and ends with the reducer.
    """

    def __init__(self, ddp: Any) -> None:
        self.is_offered = False
        self._ddp, self._reducer = weakref.ref(ddp), weakref.ref(ddp.reducer)
        self._group = weakref.ref(ddp.process_group)
        with torch.inference_mode(False):
            self._buckets = [_Bucket(*parts) for parts in compat.ddp_buckets(ddp)]
            self._owners = [bucket for bucket in self._buckets for _ in bucket.parameters]
            self._parameters = [p for bucket in self._buckets for p in bucket.parameters]
            handles = [
                graph.edge(parameter)[0].register_hook(functools.partial(self._arrive, index))
                for index, parameter in enumerate(self._parameters)
            ]
        self._unhook = weakref.finalize(ddp.reducer, _remove, handles)
        held = set(self._parameters)
        in_order = [parameter for parameter in compat.ddp_parameters(ddp) if parameter in held]
        self._positions = {parameter: position for position, parameter in enumerate(in_order)}
        self._are_unchanged = compat.metadata_check(self._parameters)
        self._is_pytorchs = True  # its reducer may be waiting for a pass, and cannot be called off
        self._prepare: Callable[..., None] | None = None  # PyTorch's, while this waits for a pass
        self._arrived: set[int] = set()
        self._sent = 0

    def require_finished(self) -> None:
        if self._arrived:
            absent = [index for index in range(len(self._owners)) if index not in self._arrived]
            raise RuntimeError(_UNFINISHED.format(len(absent), self._name(min(absent, default=0))))

    def take(self, prepare: Callable[..., None]) -> bool:
        """Whether to wait for the next pass here. `prepare` can still give it to PyTorch."""
        is_taken = self.is_offered and not self._is_pytorchs
        is_taken = is_taken and self._are_unchanged(*self._parameters)
        self.is_offered, self._is_pytorchs = False, not is_taken
        self._prepare = prepare if is_taken else None
        return is_taken

    def close(self) -> None:
        self._unhook()
        if not self._arrived:
            self._hand_back()

    def _hand_back(self) -> Any:
        prepare, self._prepare, reducer = self._prepare, None, self._reducer()
        if prepare is not None and reducer is not None:
            prepare(reducer, [])
        return reducer

    def _arrive(self, index: int, *grads: Any) -> None:
        if self._prepare is None:
            self._is_pytorchs = False
        elif not self._arrived and not self._is_plain_mean():
            if (reducer := self._hand_back()) is not None:  # its own hook has just gone by
                compat.mark_ready(reducer, self._positions[self._parameters[index]])
        elif index in self._arrived:
            raise RuntimeError(_TWICE.format(self._name(index)))
        else:
            self._arrived.add(index)
            bucket = self._owners[index]
            bucket.missing -= 1
            if not bucket.missing:
                self._send_ready()

    def _is_plain_mean(self) -> bool:
        """Asked as the pass begins, since the script may change anything until then."""
        ddp = self._ddp()
        return (
            ddp is not None
            and not torch.is_grad_enabled()  # or the copies would become part of the graph
            and ddp.process_group is self._group()
            and compat.only_averages(ddp)
            # A hook could edit a gradient between its arrival and the filling of its bucket.
            and not has_hooks(self._parameters)
        )

    @torch.no_grad()
    def _send_ready(self) -> None:
        while self._sent < len(self._buckets) and not self._buckets[self._sent].missing:
            self._buckets[self._sent].send(self._group())
            self._sent += 1
        if self._sent == len(self._buckets):
            compat.after_backward_pass(self._finish)

    @torch.no_grad()
    def _finish(self) -> None:
        self._prepare, self._sent = None, 0
        self._arrived.clear()
        for bucket in self._buckets:
            bucket.missing = len(bucket.parameters)
        for bucket in self._buckets:
            bucket.receive()

    def _name(self, index: int) -> str:
        ddp = self._ddp()
        named = ddp.module.named_parameters() if ddp is not None else ()
        return next((name for name, p in named if p is self._parameters[index]), "a parameter")


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
