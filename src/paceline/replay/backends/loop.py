"""The CPU backend, and the stand-by on a GPU: run a tape's operations one by one."""

from collections.abc import Sequence
from typing import Any

import torch

from paceline.replay import compat
from paceline.replay.guesses import WrongGuess
from paceline.replay.refusal import Refusal, first_line
from paceline.replay.tape import Tape
from paceline.replay.undo import Undo


class Untouched(Refusal):
    """An operation failed and the tape has left nothing changed, so the call can run as written."""


def run(tape: Tape, inputs: Sequence[Any]) -> list[Any]:
    """The tape's outputs. Call it below autograd, and `as_recorded`."""
    env = tape.environment(inputs)
    risky = tape.risky_part
    undo = Undo(risky, inputs)
    grad = None
    for index, (op, dead) in enumerate(zip(tape.ops, tape.dead_after, strict=True)):
        if op.grad is not grad:
            grad = op.grad
            compat.set_grad_enabled(grad)
        try:
            op.run(env)
        except Exception as error:
            if isinstance(error, WrongGuess):
                raise
            if isinstance(error, torch.OutOfMemoryError):  # which has freed the idle pools
                op.run(env)
            elif any(earlier.is_collective for earlier in tape.ops[: index + 1]):
                raise  # the other ranks would not make it again
            elif index >= len(risky.ops) and _has_effects_up_to(tape, op):
                raise
            else:
                undo.apply()
                raise Untouched(f"had an operation fail ({first_line(error)})") from error
        for slot in dead:
            env[slot] = None
    return [env[slot] for slot in tape.outputs]


def _has_effects_up_to(tape: Tape, last: object) -> bool:
    outside = tape.storages(tape.inputs)
    for op in tape.ops:
        if op.is_random or not outside.isdisjoint(tape.storages(op.writes)):
            return True
        if op is last:
            break
    return False
