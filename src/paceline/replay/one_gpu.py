"""`nn.DataParallel` on one GPU, around a model that is being replayed.

The wrapper then only walks the model to check devices, which guards do too, and cuts each tensor
into one piece. Both can take as long as the replay.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel

from paceline.replay import kinds
from paceline.replay.engine import ENGINE

_SCATTER = DataParallel.scatter


def is_replayed(wrapper: Any) -> bool:
    if len(wrapper.device_ids) != 1 or not ENGINE.has_just_replayed(wrapper.module):
        return False
    first = next(wrapper.module.parameters(), None)
    return first is not None and first.device == wrapper.src_device_obj


def scatter(
    wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that the wrapper would hand its module."""
    is_own = getattr(wrapper.scatter, "__func__", None) is _SCATTER
    if not is_own or not all(_is_in_place(item, wrapper) for item in (*args, *kwargs.values())):
        (args,), (kwargs,) = wrapper.scatter(args, kwargs, wrapper.device_ids)
        return args, kwargs

    def piece(item: Any) -> Any:
        return torch.chunk(item, 1, wrapper.dim)[0] if type(item) is Tensor else item

    return tuple(map(piece, args)), {name: piece(item) for name, item in kwargs.items()}


def _is_in_place(item: Any, wrapper: Any) -> bool:
    if type(item) is not Tensor:
        return type(item) in kinds.ATOMS and not isinstance(item, tuple)
    return bool(
        item.device == wrapper.src_device_obj
        and item.layout is torch.strided
        and 0 <= wrapper.dim < item.dim()
        and item.numel()
        and not (item.is_complex() or item.is_nested)
    )
