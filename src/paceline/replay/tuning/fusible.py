"""What the compiler is trusted with. A check on one batch may pass where a later one would not."""

import collections

import torch

from paceline.replay import compat
from paceline.replay.tape import Op, Tape

NORMS = frozenset(
    f"{kind}_norm{end}"
    for kind in ("cudnn_batch", "native_batch", "native_layer", "native_group")
    for end in ("", "_backward")
)
# A test holds each of these to its kernel's accuracy, over the whole range of float32. Others, such
# as `expm1` and `remainder`, are compiled to formulas that fail for very small or large numbers.
ELEMENTWISE = frozenset(
    """abs neg sgn reciprocal sqrt rsqrt pow exp log log1p sin cos tanh sigmoid floor ceil
    add sub rsub mul div lerp addcmul addcdiv minimum maximum clamp clamp_min clamp_max where
    masked_fill eq ne lt le gt ge isnan logical_not logical_and logical_or bitwise_not bitwise_and
    bitwise_or relu leaky_relu hardtanh gelu silu tanh_backward sigmoid_backward threshold_backward
    leaky_relu_backward hardtanh_backward gelu_backward silu_backward""".split()
)
# None of them draws random numbers, indexes by data or needs atomic additions.
_OTHERS = frozenset(
    """clone _to_copy copy cat sum mean amax var linalg_vector_norm constant_pad_nd zeros_like
    ones_like fill zero slice_backward select_backward _softmax _softmax_backward_data _log_softmax
    _log_softmax_backward_data avg_pool2d avg_pool2d_backward upsample_nearest2d""".split()
)
_FUSIBLE = NORMS | ELEMENTWISE | _OTHERS


def is_fusible(tape: Tape, op: Op) -> bool:
    if not isinstance(op.func, compat.OpOverload) or op.name.rstrip("_") not in _FUSIBLE:
        return False
    if op.kwargs.get("rounding_mode") or not tape.reshaped.isdisjoint(op.reads):
        return False
    values = [tape.values[slot] for slot in (*op.reads, *op.outs) if slot is not None]
    device = tape.gpu or torch.device("cpu")
    return (
        all(v and v.device == device and not v.dtype.is_complex for v in values)
        and not any(isinstance(item, torch.Tensor) for item in op.arguments())
        and not _has_wide_scalar(tape, op)
    )


def _has_wide_scalar(tape: Tape, op: Op) -> bool:
    """Beside half precision. A kernel may take it as it is, where a compiler rounds it first."""
    values = [v for slot in op.reads if (v := tape.values[slot]) and v.dtype.is_floating_point]
    has_half = any(value.dtype.itemsize < 4 for value in values)
    return has_half and any(not value.shape and value.dtype.itemsize >= 4 for value in values)


def moves_what_it_overwrites(piece: Tape) -> bool:
    """Whether a written input's contents reach another one, or itself through a view.

    Inductor drops the copy in `old = a.clone(); a.copy_(new); b.copy_(old)`, and `b` gets `new`.
    """
    written = piece.storages(piece.inputs[position] for position in piece.written)
    # By storage: those that flow into it, each with whether its elements may have moved.
    sources: dict[int, set[tuple[int, bool]]] = collections.defaultdict(set)
    sources.update({storage: {(storage, False)} for storage in written})
    for op in piece.ops:
        flowing = {source for storage in piece.storages(op.reads) for source in sources[storage]}
        if op.is_view:
            flowing = {(storage, True) for storage, _ in flowing}
        for storage in piece.storages(s for s in (*op.outs, *op.writes) if s is not None):
            if storage not in written:
                sources[storage] |= flowing
            elif op.name not in NORMS and not flowing <= {(storage, False)}:
                return True
    return False
