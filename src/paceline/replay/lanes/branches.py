"""Part an operation that makes two independent results, so that each can have a lane."""

from dataclasses import replace

import torch

from paceline.replay.tape import Op, Tape

_CONVOLUTION_BACKWARD = torch.ops.aten.convolution_backward.default


def parted(tape: Tape) -> Tape:
    return replace(tape, ops=tuple(part for op in tape.ops for part in _parts(op)))


def _parts(op: Op) -> list[Op]:
    """The input's gradient and the weight's have kernels of their own, whichever are asked for."""
    if op.func is not _CONVOLUTION_BACKWARD or not all(op.args[-1][:2]):
        return [op]
    *operands, (_, _, has_bias) = op.args
    return [
        replace(op, args=(*operands, [True, False, False]), outs=(op.outs[0], None, None)),
        replace(op, args=(*operands, [False, True, has_bias]), outs=(None, *op.outs[1:])),
    ]
