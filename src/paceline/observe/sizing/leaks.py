"""Ways for a script to notice trials that no quarantine can close. Each rules them out."""

import gc
import inspect
import io
import os
from types import CodeType

from torch import nn

from paceline.observe import sites
from paceline.replay import mappings


def has_finalizer(module: nn.Module) -> bool:
    """If so, keeping the model would put off what the script expects when it drops it."""
    parts = list(nn.Module.modules(module))
    held = [each for part in parts for each in vars(part).values()]
    hooks = [hook for each in held if isinstance(each, dict) for hook in each.values()]
    cells = [cell for each in hooks if inspect.isfunction(each) for cell in each.__closure__ or ()]
    kinds = set(map(type, (*parts, *held, *gc.get_referents(*cells))))
    return any(map(_finalizer, kinds))


def at_exit() -> str | None:
    objects = gc.get_objects()
    kinds = set(map(type, objects))
    for kind in kinds:
        code = getattr(_finalizer(kind), "__code__", None)
        if isinstance(code, CodeType) and sites.standing(code.co_filename) == sites.USERS:
            return f"{kind.__name__}.__del__ has yet to run, and might see the model change"
    # A compressor keeps what it is given, and writes it when the file is no longer diverted.
    wrappers = {k for k in kinds if io.BufferedIOBase in k.__mro__ and k.__module__ != "_io"}
    for each in objects:
        if type(each) in wrappers and not each.closed and each.writable():
            return f"a {type(each).__name__} is still open for writing"
    return (name := _mapped_file()) and f"{name} is mapped into memory for writing"


def _finalizer(kind: type) -> object:
    return inspect.getattr_static(kind, "__del__", None)


def _mapped_file() -> str | None:
    """Not in /dev, where loaders' workers and the GPU's driver share memory."""
    for each in mappings.of_files():
        is_written = each.is_shared and each.is_writable
        if is_written and os.path.isfile(each.path) and not each.path.startswith("/dev/"):
            return os.path.basename(each.path)
    return None
