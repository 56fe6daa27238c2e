"""What the script has set up: its models, devices, ranks and switches."""

import hashlib
import os
import sys
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from paceline.launch import ranks
from paceline.observe import sites
from paceline.observe.record import Device, Facts, Rank
from paceline.observe.sites import Where
from paceline.observe.sizing.record import Weights
from paceline.replay import compat

# The only variables that a saved run holds.
ENVIRONMENT = tuple(
    """CUDA_LAUNCH_BLOCKING CUDA_VISIBLE_DEVICES OMP_NUM_THREADS MKL_NUM_THREADS NCCL_P2P_DISABLE
    NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_IB_DISABLE NCCL_SOCKET_IFNAME NCCL_NET
    PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF""".split()
)
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_FRAMEWORKS = {"keras": "keras", "lightning": "lightning", "pytorch_lightning": "lightning"}


@dataclass
class Setup:
    """The probes write here."""

    parameters: int = 0
    gradient_bytes: int = 0
    tensor_counts: set[int] = field(default_factory=set)
    models: dict[str, Weights] = field(default_factory=dict)
    optimizers: dict[str, float | None] = field(default_factory=dict)
    gpus: set[int] = field(default_factory=set)  # that compute
    replicas: int = 1
    replicated_at: Where | None = None
    backend: str | None = None
    ddp_at: Where | None = None
    finds_unused: bool = False
    anomaly_at: Where | None = None
    threads_set_at: Where | None = None
    is_compiled: bool = False
    prefetched: int = 0  # batches that the latest loader's workers keep ready
    gaps: list[str] = field(default_factory=list)
    _group: tuple[int, int] | None = None

    def world(self) -> int:
        return self._place()[1]

    def is_replaying(self) -> bool:
        engine = getattr(sys.modules.get("paceline.replay.engine"), "ENGINE", None)
        return engine is not None and engine.mode != "off"

    def describe(self, rank: Rank) -> None:
        rank.rank, rank.world = self._place()
        if any(name in os.environ for name in _JOB):
            words = repr([os.environ.get(name) for name in _JOB])
            rank.job = hashlib.sha256(words.encode()).hexdigest()[:16]
        meters = getattr(sys.modules.get("paceline.parallel.figures"), "meters", {})
        rank.devices = _devices(self.gpus, rank.devices, all_compute=bool(meters))
        rank.facts = Facts(
            torch_version=str(torch.__version__),
            framework=next((name for key, name in _FRAMEWORKS.items() if key in sys.modules), None),
            environment={name: os.environ[name] for name in ENVIRONMENT if name in os.environ},
            parameters=self.parameters,
            gradient_bytes=self.gradient_bytes,
            tensor_counts=sorted(self.tensor_counts),
            models=dict(self.models),
            optimizers=dict(self.optimizers),
            replicas=self.replicas,
            replicated_at=sites.site(self.replicated_at),
            backend=self.backend,
            ddp_at=sites.site(self.ddp_at),
            finds_unused=self.finds_unused,
            anomaly_at=sites.site(self.anomaly_at),
            cudnn_benchmark=bool(torch.backends.cudnn.benchmark),
            compiled=self.is_compiled,
            replaying=self.is_replaying(),
            refusals=_refusals(),
        )

    def _place(self) -> tuple[int, int]:
        """The group may be gone by the last snapshot."""
        if dist.is_available() and dist.is_initialized():
            self._group = dist.get_rank(), dist.get_world_size()
        elif self._group is None:
            self._group = ranks.from_environment()
        return self._group


def _devices(computing: set[int], known: list[Device], all_compute: bool) -> list[Device]:
    if not torch.cuda.is_initialized():
        return []
    devices = {device.index: device for device in known}
    for index in range(torch.cuda.device_count()):
        if index not in devices and compat.has_context(index):
            card = torch.cuda.get_device_properties(index)
            uuid, units = f"GPU-{card.uuid}", card.multi_processor_count
            devices[index] = Device(index, card.name, uuid, units, card.total_memory, 0, False)
    for index, device in devices.items():
        device.peak_bytes = max(device.peak_bytes, torch.cuda.max_memory_allocated(index))
        device.computes = index in computing or (all_compute and device.peak_bytes > 0)
    return [devices[index] for index in sorted(devices)]


def _refusals() -> list[str]:
    ledger = sys.modules.get("paceline.replay.ledger")
    entries = ledger.entries() if ledger else []
    refused = [each for each in entries if each.reason and 2 * each.replayed < each.calls]
    refused.sort(key=lambda each: (each.nested, each.kind == "optimizer"))
    return [f"{each.name} {each.reason}" for each in refused[:4]]
