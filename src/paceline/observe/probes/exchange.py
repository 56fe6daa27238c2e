"""Work between devices and ranks: collectives, DDP, SyncBatchNorm and DataParallel."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.observe import sites, waits
from paceline.observe.observer import is_replay_recording
from paceline.observe.probes.base import RAISED, Begin, End, Probes
from paceline.observe.probes.compute import Compute
from paceline.replay import compat

_COLLECTIVES = """all_reduce all_gather all_gather_into_tensor all_gather_object all_to_all
    all_to_all_single barrier broadcast broadcast_object_list gather gather_object reduce
    reduce_scatter reduce_scatter_tensor scatter""".split()
_INSIDE = ("script", "forward", "optimizer")


class Exchange(Probes):
    def __init__(self, compute: Compute) -> None:
        super().__init__(compute.observer, compute.patches)
        self._compute = compute

    def install(self) -> None:
        self.attach(nn.DataParallel, "__init__", self._new_wrapper)
        self.attach(nn.DataParallel, "replicate", functools.partial(self._replicate, 2))
        functions: dict[str, Begin] = {
            "replicate": functools.partial(self._replicate, 1),
            "parallel_apply": self._apply,
            "data_parallel": self._data_parallel,
        }
        for name, begin in functions.items():
            self.attach(nn.parallel, name, begin, compat.PARALLEL_MODULES[name])
        if not dist.is_available():
            return
        for name in _COLLECTIVES:
            self.attach(
                dist, name, functools.partial(self._collective, name), dist.distributed_c10d
            )
        from torch.distributed.algorithms.join import Joinable

        ddp = DistributedDataParallel
        self.attach(ddp, compat.DDP_BROADCAST, functools.partial(self._collective, "DDP buffers"))
        # Not DDP's own `__init__`, whose warnings would then name a line of ours.
        self.attach(Joinable, "__init__", self._new_ddp)
        self.attach(ddp, "forward", self._ddp_forward)
        self.attach(nn.SyncBatchNorm, "forward", self._sync_norm)

    def _collective(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        observer = self.observer
        if not observer.has_begun or not self.may_enter(_INSIDE):
            return None
        start = waits.gpu_event()
        observer.timeline.enter(("communication", sites.here(), name))

        def end(result: Any) -> None:
            observer.waits.add(observer.timeline.step, observer.timeline.leave(), start)

        return end

    def _new_ddp(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(args[0], DistributedDataParallel):
            self.observer.setup.ddp_at = self.observer.setup.ddp_at or sites.here()

    def _ddp_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """DDP decides here whether the backward pass will exchange, and not in that pass."""
        module, setup = args[0], self.observer.setup
        if not torch.is_grad_enabled() or is_replay_recording():
            return
        if module.require_backward_grad_sync:
            self._compute.exchanging.add(id(module))
        else:
            self._compute.exchanging.discard(id(module))
        setup.finds_unused |= bool(module.find_unused_parameters)
        if setup.backend is None:
            names = str(dist.get_backend_config(module.process_group))  # "cpu:gloo,cuda:nccl"
            by_device = dict(pair.partition(":")[::2] for pair in names.split(","))
            setup.backend = by_device.get(module.device_type, names)

    def _sync_norm(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if not args[0].training or self.observer.setup.world() == 1:
            return None
        return self.span("syncbn", "SyncBatchNorm", _INSIDE)(args, kwargs)

    def _new_wrapper(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
        where = sites.here()

        def end(result: Any) -> None:
            if result is not RAISED:
                self._note_replicas(args[0].device_ids, where)

        return end

    def _replicate(self, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        devices = args[at] if len(args) > at else kwargs.get("devices", kwargs.get("device_ids"))
        self._note_replicas(devices or (), sites.here())
        return self.span("replicate", "", _INSIDE)(args, kwargs)

    def _apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """Several replicas are called on threads of their own, where no probe follows them."""
        if len(args[0] if args else kwargs.get("modules", ())) < 2:
            return None
        return self.span("forward", "parallel_apply", ("script",))(args, kwargs)

    def _data_parallel(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        devices = args[2] if len(args) > 2 else kwargs.get("device_ids")
        devices = range(torch.cuda.device_count()) if devices is None else devices
        if len(devices) < 2:
            return None
        self._note_replicas(devices, sites.here())
        return self.span("forward", "data_parallel", ("script",))(args, kwargs)

    def _note_replicas(self, devices: Any, where: sites.Where | None) -> None:
        setup = self.observer.setup
        if len(devices) > setup.replicas:
            setup.replicas, setup.replicated_at = len(devices), where
        if len(devices) > 1:
            indices = (getattr(device, "index", device) for device in devices)
            setup.gpus |= {index for index in indices if isinstance(index, int) and index >= 0}
