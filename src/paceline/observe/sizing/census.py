"""Spend three steps of each phase on its sizing: one is surveyed, and two are weighed."""

import sys
from collections.abc import Callable

from torch import nn

from paceline.observe.facts import Setup
from paceline.observe.sizing.calls import KeptCall
from paceline.observe.sizing.record import Calls, Sizing
from paceline.observe.sizing.survey import Survey
from paceline.observe.sizing.weighing import Weighing
from paceline.observe.steps import Step
from paceline.observe.tally import Tally
from paceline.replay import compat

# In the first, what the step before left behind is replaced by tensors of known origin.
_WEIGHED_STEPS = 2
_FULL = 0.9  # of the usual batch


class Census:
    def __init__(self, setup: Setup, in_backward: Callable[[], bool]) -> None:
        self.tally: Tally | None = None  # while it is being sized
        self.survey: Survey | None = None
        self.kept: list[tuple[Sizing, list[tuple[KeptCall, Calls]]]] = []  # for trials
        self._setup, self._in_backward = setup, in_backward
        self.weighing: Weighing | None = None
        self._steps_left = 0

    def begin(self, tally: Tally) -> None:
        if obstacle := self._obstacle():
            tally.sizing = Sizing(gaps=[f"memory and other batches were not measured: {obstacle}"])
        else:
            self.tally, self.survey = tally, Survey()

    def after_step(self, step: Step) -> None:
        assert self.tally is not None
        self._steps_left -= 1
        if step.kind != self.tally.kind or step.samples < _FULL * self.tally.phase().batch:
            # An epoch is ending, so the census will begin again.
            self.kept = [each for each in self.kept if each[0] is not self.tally.sizing]
            self.tally.sizing = None
            self.abandon()
        elif self.survey is not None:
            self._weigh(self.tally, self.survey, step)
        elif not self._steps_left:
            self.close()

    def close(self) -> None:
        """What has been seen so far stands."""
        weighing, tally = self.weighing, self.tally
        self.abandon()
        if weighing is None or tally is None or tally.sizing is None:
            return
        if weighing.failure is not None:
            tally.sizing.gaps.append(f"memory could not be measured ({weighing.failure})")
        elif self._steps_left < _WEIGHED_STEPS:
            weighing.describe(tally.sizing)

    def abandon(self) -> None:
        if self.weighing is not None:
            self.weighing.is_on = False
            compat.remove_mode(self.weighing)
        self.tally = self.survey = self.weighing = None

    def _weigh(self, tally: Tally, survey: Survey, step: Step) -> None:
        sizing = tally.sizing = survey.result()
        if survey.kept:
            self.kept.append((sizing, survey.kept))
        models, self.survey = survey.models.values(), None
        weights = [w for m in models for w in (*nn.Module.parameters(m), *nn.Module.buffers(m))]
        batches = {step.samples, *(each.batch for each in sizing.calls)}
        self.weighing = Weighing(weights, batches, self._in_backward)
        self._steps_left = _WEIGHED_STEPS
        compat.push_mode(self.weighing)

    def _obstacle(self) -> str | None:
        if self._setup.world() > 1 or self._setup.replicas > 1:
            return "the job runs on several devices"
        if self._setup.is_compiled or compat.has_compiled():
            return "the script uses torch.compile, which would compile again"
        if "paceline.replay.engine" in sys.modules:
            return "the script is being replayed"
        return (other := compat.interference()) and f"the step runs under {other}"
