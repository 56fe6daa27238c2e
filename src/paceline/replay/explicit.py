"""`paceline.replay` and `paceline.skip`."""

import weakref
from typing import Any, TypeVar, cast

import torch

from paceline.replay import patch, skipping
from paceline.replay.engine import ENGINE
from paceline.replay.settings import Settings

T = TypeVar("T")
_REGIONS = (torch.nn.Module, torch.optim.Optimizer)


def _is_object(target: Any) -> bool:
    return isinstance(target, _REGIONS) or (
        isinstance(target, type) and issubclass(target, _REGIONS)
    )


def _check(target: Any, verb: str) -> None:
    if not _is_object(target) and (isinstance(target, type) or not callable(target)):
        found = target.__name__ if isinstance(target, type) else type(target).__name__
        raise TypeError(f"paceline.{verb} takes a module, an optimizer or a function, not {found}")


def replay(target: T) -> T:
    """A module, optimizer or class of them is marked and returned; a function is wrapped."""
    _check(target, "replay")
    if not patch.is_installed():
        patch.install(Settings(), takes_all=False)
    patch.install_keras()
    if _is_object(target):
        ENGINE.marked[id(target)] = target
        return target
    wrapper = patch.routed("function", cast(Any, target))
    # Guards keep the function itself alive, so its region ends with the wrapper.
    weakref.finalize(wrapper, ENGINE.close, id(target)).atexit = False
    return cast(T, wrapper)


def skip(target: T) -> T:
    _check(target, "skip")
    skipping.add(target)
    ENGINE.forget()  # a tape may hold its work
    return target
