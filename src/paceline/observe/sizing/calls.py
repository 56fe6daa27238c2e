"""Keep a model call, to make it again later with more or fewer samples."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEEPEST = 6


@dataclasses.dataclass(frozen=True)
class _Kept:
    """A copy on the host, so that it takes none of the script's GPU memory."""

    values: Tensor
    device: torch.device
    requires_grad: bool


class KeptCall:
    def __init__(self, module: nn.Module, arguments: Any, batch: int, axis: int) -> None:
        """`axis` is where the first tensor among `arguments` has the `batch`."""
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        self.module: Any = module.module if is_ddp else module  # its group will be gone
        self.batch, self._axis = batch, axis
        self._arguments = _mapped(arguments, _keep)
        self._device = next((each.device for each in nn.Module.parameters(module)), None)
        self._modes = [(each, each.training) for each in nn.Module.modules(module)]
        self._trained = [(each, each.requires_grad) for each in nn.Module.parameters(module)]
        self._has_grad = torch.is_grad_enabled()
        kinds = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
        self._casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}

    def prepare(self, batch: int) -> Callable[[], Any]:
        """Put the model back as it was, and return the call with `batch` samples."""
        if self._trained and self._trained[0][0].device != self._device:
            self.module.to(self._device)
        for part, trains in self._modes:
            part.training = trains
        for weight, is_trained in self._trained:
            weight.requires_grad_(is_trained)
        args, kwargs = _mapped(self._arguments, lambda value: self._resized(value, batch))

        def call() -> Any:
            run = self.module
            for kind, dtype in self._casts.items():
                run = torch.autocast(kind, dtype)(run)
            with torch.set_grad_enabled(self._has_grad):
                return run(*args, **kwargs)

        return call

    def _resized(self, value: Any, batch: int) -> Any:
        if isinstance(value, np.ndarray) and value.shape[:1] == (self.batch,):
            return value[np.arange(batch) % self.batch]
        if not isinstance(value, _Kept):
            return value
        tensor = value.values
        # Labels have the batch first when a sequence has not, and a recurrent state has it second.
        for axis in (1, 0) if self._axis else (0, 1) if tensor.dim() > 2 else (0,):
            if tensor.dim() > axis and tensor.shape[axis] == self.batch:
                copies = [tensor] * -(-batch // self.batch)
                tensor = torch.cat(copies, axis).narrow(axis, 0, batch)
                break
        return tensor.to(value.device, copy=True).requires_grad_(value.requires_grad)


def results_in(value: Any) -> list[Tensor]:
    """The tensors from which a backward pass could start."""
    found: list[Any] = []

    def note(each: Any) -> Any:
        found.append(each)
        return each

    _mapped(value, note)
    return [each for each in found if isinstance(each, Tensor) and each.grad_fn is not None]


def _keep(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Kept(value.detach().to("cpu", copy=True), value.device, value.requires_grad)
    return value.copy() if isinstance(value, np.ndarray) else value


def _mapped(value: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """New containers, with `change` applied to what they hold."""
    if not depth or isinstance(value, _Kept | type):
        return change(value)
    if isinstance(value, tuple | list):
        items = [_mapped(each, change, depth - 1) for each in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, each in value.items():
            mapping[key] = _mapped(each, change, depth - 1)
        return mapping
    if dataclasses.is_dataclass(value):
        record = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(record, name, _mapped(getattr(value, name), change, depth - 1))
        return record
    return change(value)
