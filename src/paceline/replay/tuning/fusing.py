"""Choose the groups of a tape to compile, and keep the kernels that are faster and as accurate."""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from paceline.replay import compat
from paceline.replay.backends import trial
from paceline.replay.lanes import plan
from paceline.replay.refusal import first_line
from paceline.replay.tape import Tape
from paceline.replay.tuning import accuracy, budget, groups
from paceline.replay.tuning.groups import Group
from paceline.replay.tuning.kernels import Kernel, Unfit, sample_inputs
from paceline.replay.tuning.pieces import Piece

_LEAST_SHARE, _LEAST_SECONDS = 0.004, 4e-5  # of a tape's time, for all repeats of a group
_REPEATS = 8  # in one timed graph, since a single group is over within the launch's own time
_MARGIN = 1.1
_WORSE = 4.0  # for one result on one batch; errors of sums vary by chance
_GROSS = 0.01  # an error that is no rounding, even on inputs that suit the operations badly
_MOST_FAILURES = 3  # with no success, after which the compiler is taken to be missing

_kernels: dict[tuple[str, Any], Kernel | None] = {}  # by name and device
_is_faster: dict[tuple[str, Any], bool] = {}
_failed: set[tuple[str, Any]] = set()  # in the compiler, which may work at the next start


class Found(NamedTuple):
    faster: list[str]
    failed: list[str]
    is_complete: bool  # whether there was time to try all


class Fused(NamedTuple):
    tape: Tape
    results: list[Any]  # of the run that checked it
    kernels: int


def reset() -> None:
    _kernels.clear()
    _is_faster.clear()
    _failed.clear()


class Fusion:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._parts = tape, groups.grouped(tape)
        found = [part for part in self._parts if isinstance(part, Group)]
        self._counts = collections.Counter(group.name for group in found)
        self._pieces = {group.name: group.piece.tape for group in found}

    def search(self, seconds: float, is_timed: bool, among: Sequence[str] | None) -> Found:
        deadline, chosen, gpu = budget.spent() + seconds, [], self._tape.gpu
        worthy = [name for name in self._worthy(is_timed) if among is None or name in among]
        for number, name in enumerate(worthy, 1):
            key = name, gpu
            if key not in _is_faster:
                if len(_kernels) >= _MOST_FAILURES and _failed.issuperset(_kernels):
                    _failed.add(key)
                    continue
                if budget.spent() >= deadline:
                    continue
                budget.progress(f"compiling group {number} of {len(worthy)}")
                kernel = self._kernel(name)
                _is_faster[key] = kernel is not None and (not is_timed or self._wins(name, kernel))
            chosen += [name] if _is_faster[key] else []
        failed = [name for name in worthy if (name, gpu) in _failed and name not in chosen]
        is_complete = all((name, gpu) in _is_faster or name in failed for name in worthy)
        return Found(chosen, failed, is_complete)

    def _worthy(self, is_timed: bool) -> list[str]:
        """The costliest first, by a rough estimate."""
        costs = {name: self._counts[name] * _cost(piece) for name, piece in self._pieces.items()}
        least = max(_LEAST_SHARE * _cost(self._tape), _LEAST_SECONDS) if is_timed else 0.0
        return sorted((name for name in costs if costs[name] >= least), key=lambda n: -costs[n])

    def _kernel(self, name: str) -> Kernel | None:
        key = name, self._tape.gpu
        if key in _kernels:
            return _kernels[key]
        _kernels[key] = None
        try:
            _kernels[key] = _compiled(self._pieces[name])
        except Unfit as error:
            budget.say_once("unfit", f"a group keeps its kernels: {error}")
        except Exception as error:
            _failed.add(key)
            remedy = "if that lasts, check that torch.compile works, and delete Inductor's cache"
            budget.say_once("compiler", f"a group keeps its kernels: {first_line(error)}; {remedy}")
        return _kernels[key]

    def _wins(self, name: str, kernel: Kernel) -> bool:
        piece = self._pieces[name]
        whole = Piece(piece, piece.inputs, piece.outputs).as_one(kernel)
        inputs, resident = sample_inputs(piece), [True] * len(piece.inputs)
        original, compiled = (
            trial.timed(replace(piece, ops=ops * _REPEATS, outputs=()), inputs, resident).seconds
            for ops in (piece.ops, (whole,))
        )
        return compiled * _MARGIN < original

    def apply(self, names: Sequence[str], results: int, inputs: Sequence[Any]) -> Fused:
        """Runs the tape, and checks each kernel on the real inputs of its first use."""
        kernels = {}
        for number, name in enumerate(names, 1):
            is_at_hand = (name, self._tape.gpu) in _kernels
            if name in self._pieces and (is_at_hand or budget.left() > 0):
                budget.progress(f"loading kernel {number} of {len(names)}")
                if (kernel := self._kernel(name)) is not None:
                    kernels[name] = kernel
        while True:
            tape = groups.fused(self._tape, self._parts, kernels)
            outputs, failed = self._checked_run(tape, kernels, results, inputs)
            if not failed:
                return Fused(tape, outputs, len(kernels))
            kernels = {name: kernel for name, kernel in kernels.items() if name not in failed}

    def _checked_run(
        self, tape: Tape, kernels: dict[str, Kernel], results: int, inputs: Sequence[Any]
    ) -> tuple[list[Any], set[str]]:
        unchecked: dict[Any, str] = {kernel: name for name, kernel in kernels.items()}
        lean, env, failed = (
            replace(tape, outputs=tape.outputs[:results]),
            tape.environment(inputs),
            set(),
        )
        with trial.undone(tape, inputs):
            for op, dead in zip(lean.ops, lean.dead_after, strict=True):
                if isinstance(op.func, Kernel) and (name := unchecked.pop(op.func, None)):
                    items = [env[slot] for slot in op.reads]
                    found = accuracy.errors(self._pieces[name], items, _on_list(op.func))
                    if not all(error.is_within(_WORSE) for error in found):
                        failed.add(name)
                compat.set_grad_enabled(op.grad)
                op.run(env)
                for slot in dead:
                    env[slot] = None
            outputs = [env[slot] for slot in lean.outputs]
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs], failed


def _compiled(piece: Tape) -> Kernel:
    """A real batch can hide a fault, as zeros do, or state that it happens to leave unchanged."""
    kernel = Kernel(piece)
    found = accuracy.errors(piece, sample_inputs(piece), _on_list(kernel))
    if not all(error._replace(floor=_GROSS).is_within(_WORSE) for error in found):
        raise Unfit("the compiled results differ on random inputs")
    return kernel


def _on_list(kernel: Kernel) -> accuracy.Candidate:
    return lambda items: kernel(*items)


def _cost(tape: Tape) -> float:
    return sum(plan.seconds(tape, op) for op in tape.ops if not op.is_view)
