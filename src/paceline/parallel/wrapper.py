"""`paceline.DataParallel`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from paceline import tracebacks
from paceline.parallel import devices, forward, patch
from paceline.replay import compat

Model = TypeVar("Model", bound=nn.Module)


class DataParallel(nn.DataParallel[Model]):
    """`nn.DataParallel` on resident, replayed replicas. A device id may also be "cpu"."""

    def __init__(
        self,
        module: Model,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
    ) -> None:
        if isinstance(device_ids, int | str | torch.device):
            raise TypeError(f"device_ids must be a list of devices, such as [{device_ids!r}]")
        if device_ids is None or not any(map(devices.is_cpu, device_ids)):
            super().__init__(module, device_ids, output_device, dim)  # type: ignore[arg-type]
            return
        gpus = [given for given in device_ids if not devices.is_cpu(given)]
        if gpus and not (torch.cuda.is_available() or devices.replicas):
            raise ValueError(f"device_ids names {gpus[0]!r} beside the CPU, but there is no GPU")
        nn.Module.__init__(self)
        self.module, self.dim = module, dim
        self.device_ids = list(devices.ids_of(device_ids))
        first = self.device_ids[0]
        self.output_device = first if output_device is None else devices.id_of(output_device)
        self.src_device_obj = devices.device(first)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if compat.is_compiling():
            return super().forward(*inputs, **kwargs)
        patch.install_for(self)
        try:
            return forward.of_wrapper(self, inputs, kwargs, super().forward)
        except BaseException as error:
            tracebacks.strip(error)
            raise

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> list[Any]:
        return forward.apply_for_wrapper(self, replicas, inputs, kwargs)


DataParallel.__module__ = "paceline"  # the name that pickles hold
