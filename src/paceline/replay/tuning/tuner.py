"""Tune one tape: choose its layout, then fuse its groups. Any doubt leaves it as it was."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from paceline.replay import compat, guesses, settings
from paceline.replay.backends import eviction, pools, trial
from paceline.replay.garbage import no_collection
from paceline.replay.refusal import first_line
from paceline.replay.tape import Tape
from paceline.replay.tuning import accuracy, budget, layouts, pieces, store
from paceline.replay.tuning.fusing import Fusion

CHANNELS_LAST, FUSED = "channels-last", "compiled kernels"
_SAMPLED_KERNELS = 4000  # a longer tape's layout is chosen by its beginning
_MARGIN = 1.1  # checking the new layout is slow, and lanes win back some of the difference
# A tape of this many samples takes much of the budget to check, and its beginning says less of it.
_LONG, _LONG_MARGIN = 4, 1.25
_WORSE = 1.7  # over all kernels of a pass, so that forward and backward together stay within two
# Of the time that is left. A forward pass leaves more, since its backward pass comes next.
_FORWARD_SHARE, _SHARE = 0.4, 0.65
_MOST_UNDONE = 1 << 30


class Tuned(NamedTuple):
    tape: Tape
    changes: tuple[str, ...] = ()


@dataclass
class Choice:
    """What is saved. One that ran out of time stands until there is a larger `budget`."""

    channels_last: bool
    fused: list[str] = field(default_factory=list)
    is_complete: bool = True
    budget: float = 0.0
    failed: list[str] = field(default_factory=list)  # in the compiler; the next start tries again


@no_collection()
def tuned(tape: Tape, results: int, inputs: Sequence[Any], resident: Sequence[bool]) -> Tuned:
    """Nothing is changed by it. Call it below autograd, and `as_recorded`."""
    if guesses.tentative(tape) is not None or tape.written_bytes > _MOST_UNDONE:
        return Tuned(tape)
    # Ranks choose their kernels apart, and nothing would make their weights equal again.
    if compat.is_distributed() and any(_is_weight(inputs[i]) for i in tape.written):
        return Tuned(tape)
    with budget.spending():
        tuner = _Tuner(tape, results, inputs, resident)
        try:
            tuner.run()
        except Exception as error:
            budget.say_once("failure", f"a pass keeps its kernels: {first_line(error)}")
        best = tuner.best
        del tuner
        if tape.gpu is not None:
            pools.empty_cache()
        return best


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


class _Tuner:
    def __init__(
        self, tape: Tape, results: int, inputs: Sequence[Any], resident: Sequence[bool]
    ) -> None:
        self._tape, self._results = tape, results
        self._inputs, self._resident = list(inputs), resident
        self._is_timed = settings.active.mode == "auto"
        self._expected: list[Any] = []
        self.best = Tuned(tape)

    def run(self) -> None:
        tape, misfits = self._tape, layouts.misfits(self._tape, self._inputs)
        strides = [self._inputs[position].stride() for position in misfits]
        name = store.digest((pieces.name_of(tape), self._results, list(misfits), strides))
        key = store.key(name, tape.gpu or torch.device("cpu"))
        saved = store.load(key, Choice)
        if saved is not None and not saved.is_complete and saved.budget < budget.total():
            saved = None
        if not misfits and budget.left() <= 0:
            if saved is None:  # or the next start would spend a whole budget on the rest
                self._save(key, Choice(False, is_complete=False, budget=budget.total()))
            return budget.say_once("spent", "the time is up, so later passes keep their kernels")
        if saved is not None and not saved.is_complete:
            budget.say_once("cut", "an earlier start ran out of time; a larger budget tunes more")
        if saved is not None and not (
            misfits or saved.channels_last or saved.fused or saved.failed
        ):
            return None
        if tape.gpu is not None:
            eviction.make_way_for_tuning(tape.peak_bytes(), tape.gpu.index)
        with trial.undone(tape, self._inputs):
            plain = layouts.as_recorded(tape, self._results, self._inputs)
        self.best, self._expected = Tuned(plain.tape), plain.results
        may_move = layouts.is_worth_trying(tape)
        choice = saved or Choice(may_move and self._prefers_channels_last(), budget=budget.total())
        if may_move and choice.channels_last:
            choice.channels_last = self._relay()  # or each start would check it in vain
        fusion = Fusion(self.best.tape)
        if saved is None or saved.failed:
            share = _FORWARD_SHARE if len(tape.outputs) > self._results else _SHARE
            among = None if saved is None else saved.failed
            found = fusion.search(share * budget.left(), self._is_timed, among)
            choice.fused, choice.failed = choice.fused + found.faster, found.failed
            choice.is_complete &= found.is_complete
            self._save(key, choice)
        if choice.fused:
            fused = fusion.apply(choice.fused, self._results, self._inputs)
            if fused.kernels and accuracy.are_near(self._expected, fused.results):
                self.best = Tuned(fused.tape, (*self.best.changes, FUSED))
        return None

    def _save(self, key: str, choice: Choice) -> None:
        if self._is_timed and (error := store.save(key, choice)) is not None:
            budget.say_once("store", f"choices are not saved: {error}")

    def _prefers_channels_last(self) -> bool:
        if not self._is_timed:
            return True
        budget.progress(f"trying layouts for a pass of {len(self._tape.ops):,} operations")
        sample = self._tape.beginning(_SAMPLED_KERNELS)
        if len(sample.ops) == len(self._tape.ops):
            sample = replace(sample, outputs=self._tape.outputs[: self._results])
        with trial.undone(sample, self._inputs) as undo:
            usual = layouts.as_recorded(sample, len(sample.outputs), self._inputs).tape
            undo.apply()
            moved = layouts.channels_last(sample, len(sample.outputs), self._inputs, False).tape
        before, after = (trial.timed(t, self._inputs, self._resident) for t in (usual, moved))
        is_long = len(self._tape.ops) > _LONG * len(sample.ops)
        return after.seconds * (_LONG_MARGIN if is_long else _MARGIN) < before.seconds

    def _relay(self) -> bool:
        with trial.undone(self._tape, self._inputs):
            moved = layouts.channels_last(self._tape, self._results, self._inputs, True)
        # cuDNN may use TF32 in one layout and not in the other, so it is their sum that counts.
        original, candidate, floor = (
            math.hypot(*part) for part in zip((0, 0, 0), *moved.errors, strict=True)
        )
        is_accurate = accuracy.Error(original, candidate, floor).is_within(_WORSE)
        if is_accurate and accuracy.are_near(self._expected, moved.results):
            self.best = Tuned(moved.tape, (CHANNELS_LAST,))
            return True
        budget.say_once("layout", "a pass keeps its layout, since the other is less accurate")
        return False
