"""Choices on disk, one small file for each. Whatever cannot be read is simply measured again.

A file only says what to try. Accuracy is checked at every start, so none can change a result.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch

import paceline
from paceline.replay import compat

T = TypeVar("T")
_SCHEMA = 1
_LARGEST = 1 << 20


def digest(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


def key(work: str, device: torch.device) -> str:
    return digest((work, _platform(device), compat.kernel_settings()))


@functools.cache
def _platform(device: torch.device) -> tuple[Any, ...]:
    versions = [paceline.__version__, torch.__version__]
    if device.type != "cuda":
        return *versions, platform.machine(), torch.backends.cpu.get_cpu_capability()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions.append(importlib.metadata.version("triton"))
    return *versions, torch.backends.cudnn.version(), torch.cuda.get_device_name(device)


def folder() -> Path:
    if chosen := os.environ.get("PACELINE_CACHE"):
        return Path(chosen, "tuning")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline", "tuning")


def load(name: str, form: type[T]) -> T | None:
    try:
        # A pipe in its place must not block the script.
        flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)
        with open(os.open(folder() / f"{name}.json", flags), "rb") as file:
            saved = json.loads(file.read(_LARGEST))
        is_ours = saved["schema"] == _SCHEMA and saved["key"] == name
        return msgspec.convert(saved["choice"], form) if is_ours else None
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, msgspec.MsgspecError):
        return None


def save(name: str, choice: Any) -> str | None:
    """By renaming a complete file, so that a reader never finds half of one. Gives any error."""
    partial = None
    try:
        folder().mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".partial", name, folder())
        with open(handle, "w") as file:
            json.dump({"schema": _SCHEMA, "key": name, "choice": msgspec.to_builtins(choice)}, file)
        os.replace(partial, folder() / f"{name}.json")
    except (OSError, RuntimeError) as error:
        if partial is not None:
            with contextlib.suppress(OSError):
                os.unlink(partial)
        return str(error)
    return None
