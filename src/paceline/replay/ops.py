"""What Paceline knows about each ATen operation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.tape import flatten

READS_VALUE = (
    "reads a tensor's value (.item(), an `if`, or a check in torch) where a replay cannot follow; "
    "move that out of it"
)
_DATA_SHAPED = "makes a tensor whose shape depends on data ({})"
_OTHER_FORMULA = "uses {}, which PyTorch computes by another formula while it is recorded"

# Their shapes depend on data, or they raise on a bad value, with no tag that says so.
_UNTAGGED = {
    "_ctc_loss",
    "_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss",
    "_pack_padded_sequence",
    "_nested_tensor_from_mask_left_aligned",
    "_fused_moving_avg_obs_fq_helper",
    "unique_dim_consecutive",
}
# They raise on the host for a matrix that is singular or not finite, and a GPU survives that.
_SOLVERS = frozenset(
    """_linalg_check_errors linalg_lstsq _linalg_svd linalg_pinv linalg_eig _linalg_eigh
    _linalg_eigvals cholesky cholesky_inverse""".split()
)
_CHANGED_BACKWARD = {"prod", "cumprod", "cumprod_"}
_STORAGE_LEVEL = {"set_", "record_stream", "is_pinned", "is_set_to", "_print", "_cudnn_rnn"}
# Their schemas do not declare that training updates the running statistics.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_STATISTICS = {
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}
# Their schemas declare a write to the gradients, which they make only to unscale them.
_FUSED_UPDATES = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_"}


@dataclass(frozen=True)
class Facts:
    name: str
    refusal: str | None
    written: tuple[tuple[int, str], ...]  # position and name of each argument that it changes
    is_data_shaped: bool
    is_view: bool
    is_random: bool
    is_read: bool  # returns a Python number that depends on a tensor's contents
    reshapes: bool  # changes its first argument's sizes or strides


@functools.cache
def facts(op: Any) -> Facts:
    schema = compat.schema(op)
    name = schema.name.partition("::")[2]
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (name in _BATCH_NORMS | _STATISTICS and argument.name.startswith("running_"))
    )
    return Facts(
        name=name,
        refusal=_refusal(op, name),
        written=written,
        is_data_shaped=torch.Tag.dynamic_output_shape in op.tags,
        is_view=op.is_view or name == "_unsafe_view",
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_read=torch.Tag.data_dependent_output in op.tags,
        reshapes=torch.Tag.inplace_view in op.tags,
    )


def _refusal(op: Any, name: str) -> str | None:
    if op.namespace not in ("aten", "paceline"):
        return f"calls {op.name()}, an operation from outside PyTorch's core"
    if name in _UNTAGGED:
        return f"uses {name.lstrip('_')}, which inspects its data on the host"
    if name in _SOLVERS:
        return "solves or factors a matrix, which PyTorch checks on the host"
    if name in _CHANGED_BACKWARD:
        return _OTHER_FORMULA.format(name)
    if name in _STORAGE_LEVEL:
        return f"uses {name.lstrip('_')}, which works on storage and not on values"
    return None


def other_formula(name: str) -> str:
    return _OTHER_FORMULA.format(name)


def refusal(known: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Why this use of an operation cannot go on a tape, if it cannot."""
    if known.name in _CHANGED_BACKWARD and not args[0].requires_grad:
        return None
    if known.name.startswith("masked_fill") and getattr(args[2], "requires_grad", False):
        return other_formula("masked_fill with a learned value")
    if not known.is_data_shaped:
        return known.refusal
    if known.name == "index":
        masks = (torch.bool, torch.uint8)
        if not any(index is not None and index.dtype in masks for index in args[1]):
            return None
        return _DATA_SHAPED.format("indexing by a mask") + "; use torch.where or masked_fill"
    if known.name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return None
    return _DATA_SHAPED.format(known.name.lstrip("_"))


def argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def written(known: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this use of an operation changes."""
    if not known.written or (known.name in _BATCH_NORMS and not args[5]):
        return []
    named = known.written
    if known.name in _FUSED_UPDATES and kwargs.get("grad_scale") is None:
        named = tuple((i, name) for i, name in named if name != "grads")
    found = (argument(args, kwargs, i, name) for i, name in named)
    return [item for item in flatten(found) if isinstance(item, Tensor)]
