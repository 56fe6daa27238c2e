"""What can be told of a dataset without reading from it, and of a batch without changing it."""

import functools
import hashlib
import inspect
import itertools
import os
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from paceline.observe import sites
from paceline.observe.record import Site

_VALUES = 256  # looked at, of each array or list


def name(dataset: Any) -> str:
    return type(_inner(dataset)).__name__


def is_from_keras(dataset: Any) -> bool:
    return type(dataset).__module__.startswith("keras.")


def is_made_elsewhere(dataset: Any) -> bool:
    """By a PyDataset's own workers, so that fetching a batch is only waiting for it."""
    return getattr(_keras_adapter(dataset), "enqueuer", None) is not None


def length(sized: Any) -> int | None:
    """`len` of a loader over a stream makes it warn later if the stream is longer."""
    dataset = getattr(sized, "dataset", None)
    if isinstance(dataset, torch.utils.data.IterableDataset):
        count, size = length(_inner(dataset)), getattr(sized, "batch_size", None)
        return -(-count // size) if count and size else count
    try:
        return len(sized)
    except Exception:
        return None


def reader(dataset: Any) -> Site | None:
    for method in ("__getitem__", "__iter__"):
        if site := definition(getattr(type(_inner(dataset)), method, None)):
            return site
    return None


def collator(loader: Any) -> Site | None:
    """The Transformers Trainer wraps the script's."""
    wrapped = getattr(loader.collate_fn, "__dict__", {}).get("data_collator")
    return definition(loader.collate_fn) or definition(wrapped)


def definition(function: Any) -> Site | None:
    """Of a function, a partial one or a callable object, if it is the script's own."""
    if isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function) and callable(function):
        function = type(function).__call__
    code = getattr(function, "__code__", None)
    if code is not None and sites.standing(code.co_filename) == sites.USERS:
        return Site(code.co_filename, code.co_firstlineno)
    return None


def identity(dataset: Any) -> str | None:
    """Equal for datasets that hold the same samples. None if it seems to hold none itself."""
    parts: list[bytes] = []
    has_samples = _gather(dataset, parts, depth=4)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16] if has_samples else None


def prints(tensors: list[Any], samples: int) -> list[int]:
    """A checksum for each sample of a batch, from what is on the CPU."""
    rows = [each for each in tensors if len(each) == samples and _is_readable(each)]
    count = min(samples, 256) if rows else 0
    return [zlib.crc32(b"".join(_bytes(each[at]) for each in rows)) for at in range(count)]


def _inner(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return getattr(_keras_adapter(dataset), "py_dataset", dataset)


def _keras_adapter(dataset: Any) -> Any:
    """Keras feeds a PyDataset to a DataLoader of its own, through a generator."""
    if not is_from_keras(dataset):
        return None
    frame = getattr(getattr(dataset, "iterable", None), "gi_frame", None)
    return None if frame is None else frame.f_locals.get("self")


def _is_readable(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return not array.dtype.hasobject
    return bool(type(array) is torch.Tensor and array.is_cpu and array.layout == torch.strided)


def _bytes(array: Any) -> bytes:
    """Of evenly spaced values."""
    if isinstance(array, torch.Tensor):
        if array.dtype == torch.bfloat16:
            array = array.view(torch.int16)
        try:
            array = array.detach().numpy()
        except (TypeError, RuntimeError):  # a type that NumPy lacks
            return b""
    array = np.asarray(array)
    return bytes(array.flat[:: max(1, array.size // _VALUES) | 1].tobytes())


def _gather(value: Any, parts: list[bytes], depth: int) -> bool:
    """Returns whether it met a collection that is long enough to be the samples, or their names."""
    if isinstance(value, str | int | float | os.PathLike | range):
        parts.append(repr(value).encode(errors="replace"))
        return False
    if isinstance(value, torch.Tensor | np.ndarray):
        if not _is_readable(value):
            parts.append(os.urandom(8))  # unknown, so like no other
            return False
        content = _bytes(value)
        parts += [repr(tuple(value.shape)).encode(), content]
        return bool(value.ndim and len(value) >= 32 and any(content))
    if isinstance(value, list | tuple):
        items: Any = value[:: max(1, len(value) // 32)]
        parts.append(str(len(value)).encode())
    elif isinstance(value, dict):
        items = itertools.islice(value.values(), 32)
    elif isinstance(value, Dataset):
        items = getattr(value, "__dict__", {}).values()
    else:
        return False
    found = [_gather(item, parts, depth - 1) for item in (items if depth else ())]
    return any(found) or (isinstance(value, list | tuple) and len(value) >= 32 and depth > 0)
