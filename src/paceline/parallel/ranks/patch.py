"""What is patched for the sake of ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paceline.parallel.ranks import batch_norm, buffers, ddp, membership, pulse, takeover
from paceline.replay import compat, recording, sharding
from paceline.replay.engine import ENGINE
from paceline.replay.patches import Patches
from paceline.replay.refusal import Refusal
from paceline.replay.trace.natives import COMMUNICATES

StandIn = Callable[..., Any]  # its first argument is the original


def install(wrap: Callable[[Any, str, StandIn], None], undo: Patches) -> None:
    wrap(DistributedDataParallel, compat.DDP_RUN_MODULE, ddp.run_module)
    wrap(DistributedDataParallel, compat.DDP_COLLECT_BUFFERS, buffers.collect)
    wrap(DistributedDataParallel, compat.DDP_BROADCAST, buffers.broadcast)
    wrap(compat.SyncBatchNorm, "apply", batch_norm.apply)
    reducer = compat.reducer_class()
    natives: list[tuple[Any, str, StandIn]] = [
        (reducer, "prepare_for_backward", takeover.prepare),
        *((reducer, name, takeover.check) for name in compat.REDUCER_CHECKS),
        *((*place, takeover.step_aside) for place in compat.reducer_changes()),
        (dist.ProcessGroup, "send", _message),
        (dist.ProcessGroup, "recv", _message),
    ]
    for owner, name, stand_in in natives:
        wrap(owner, name, functools.partial(_never_recorded, stand_in))
    for clear in (buffers.forget, takeover.forget, pulse.stop):
        undo.callback(clear)
    for listener in (_forget_with_group, pulse.follow):
        membership.listen(listener)
        undo.callback(membership.forget, listener)


def _never_recorded(stand_in: StandIn, /, *args: Any, **kwargs: Any) -> Any:
    """The tracer would refuse the native method, but does not see Paceline call it."""
    recording.interrupt(lambda: Refusal(COMMUNICATES))
    return stand_in(*args, **kwargs)


def _message(original: Any, group: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Timing and capture wait for the whole GPU, and so for a message whose peer waits for us."""
    if ENGINE.has_had_calls() and any(tensor.is_cuda for tensor in tensors):
        sharding.note("sends and receives between GPUs")
    return original(group, tensors, *args, **kwargs)


def _forget_with_group(group: Any) -> None:
    if group is None:
        ENGINE.forget()  # guards would keep it alive, with its threads and ports
