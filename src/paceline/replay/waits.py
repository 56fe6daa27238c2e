"""Hold back a thread's wait for a whole GPU while another captures on it.

CUDA would raise an error in that thread, and break the capture.
"""

import functools
from collections.abc import Callable

import torch

from paceline.replay import compat, recording
from paceline.replay.backends import pools
from paceline.replay.patches import Patches
from paceline.replay.refusal import Refusal


def install(patches: Patches) -> None:
    if torch.backends.cuda.is_built():
        for owner, name in compat.DEVICE_WAITS:
            patches.replace(owner, name, _between_captures(getattr(owner, name)))


def _between_captures(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def wait(*device: int) -> None:
        recording.interrupt(lambda: Refusal("waits for the GPU; move synchronize() outside"))
        if not torch.cuda.is_initialized():
            return original(*device)
        with pools.capture_lock(device[0] if device else torch.cuda.current_device()):
            return original(*device)

    compat.hide_from_compiler(wait, callees=True)
    return wait
