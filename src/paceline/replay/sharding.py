"""Notice a model that is spread over ranks. Its weights come and go, or its layers communicate."""

from typing import Any

import torch

from paceline.replay import compat, kinds
from paceline.replay.refusal import Refusal

_PACKAGES = {
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed._composable.fsdp": "FSDP",
    "fairscale.nn.data_parallel.fully_sharded_data_parallel": "FSDP",
    "torch.distributed.tensor": "tensor parallelism",
    "megatron.core.tensor_parallel": "tensor parallelism",
    "deepspeed.runtime": "DeepSpeed",
}

found: Refusal | None = None  # it holds for the whole process: any part may be called by itself


def reset() -> None:
    global found
    found = None


def note(name: str | None) -> None:
    global found
    if name is not None and found is None:
        found = Refusal(f"is in a job that uses {name}, which Paceline leaves alone")


def look_at(root: Any) -> None:
    note(_technique(type(root)))


def look_through(root: Any) -> None:
    if not compat.is_distributed() or not isinstance(root, torch.nn.Module):
        return
    for module in torch.nn.Module.modules(root):
        look_at(module)
    for parameter in torch.nn.Module.parameters(root):
        look_at(parameter)
        note("DeepSpeed" if "ds_id" in vars(parameter) else None)


@kinds.by_class
def _technique(cls: type) -> str | None:
    homes = [f"{parent.__module__}." for parent in cls.__mro__]
    named = (n for package, n in _PACKAGES.items() for h in homes if h.startswith(f"{package}."))
    return next(named, None)
