"""Hear of this process joining and leaving its job, whatever name the script calls that by."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from paceline.replay import compat
from paceline.replay.patches import Patches

Listener = Callable[[Any], None]  # it gets the default process group, or None

_listeners: list[Listener] = []
_undo = Patches()


def listen(listener: Listener) -> None:
    if not dist.is_available() or listener in _listeners:
        return
    if not _listeners:
        original = getattr(dist.distributed_c10d, compat.SET_DEFAULT_GROUP)

        def announce(group: Any) -> None:
            original(group)
            for each in _listeners.copy():
                each(group)

        _undo.replace(dist.distributed_c10d, compat.SET_DEFAULT_GROUP, announce)
    _listeners.append(listener)
    if dist.is_initialized():
        listener(dist.group.WORLD)


def forget(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _undo.close()
