"""The observer and the probes of `paceline plan`: the doctor's, with a census and trials."""

import contextlib
import os
from time import perf_counter
from typing import Any

from paceline.observe.observer import Observer
from paceline.observe.probes.base import End
from paceline.observe.probes.compute import Compute
from paceline.observe.probes.models import tensors_in
from paceline.observe.record import Activity
from paceline.observe.sizing import leaks, trials
from paceline.observe.sizing.census import Census
from paceline.observe.sizing.quarantine import quarantine
from paceline.observe.steps import Step
from paceline.observe.tally import Tally
from paceline.observe.waits import is_capturing

# Without `--steps`, a script is stopped once it has taken steps for this long, and this many.
_ENOUGH_S, _FEWEST_STEPS = 30.0, 8
_STEPS_OF_A_RANK = 50  # ranks must stop together, so not by the clock
_TRIALS_S = 40.0  # after which no further one begins
_MOST_TRIES = 24


class SizingObserver(Observer):
    def restart(self, began: float) -> None:
        if (inherited := getattr(self, "census", None)) is not None:
            inherited.abandon()
        super().restart(began)
        self.census = Census(self.setup, lambda: self.timeline.current[0] == "backward")
        self._tries = 0

    def try_other_batches(self) -> None:
        """Only after the script's last exit handler, so that nothing of its own can see them."""
        self.finish()
        # A model holds its script's globals, whose finalizers and open files wait for this.
        phases, self.census.kept = self.census.kept, []
        has_ended_well = self.rank.ending in ("finished", "stopped")
        if self.rank.pid != os.getpid() or not has_ended_well or not phases:
            return
        if reason := leaks.at_exit():
            for sizing, _ in phases:
                sizing.gaps.append(f"no other batch was tried, since {reason}")
            self._write()
            return
        with contextlib.suppress(KeyboardInterrupt), quarantine(self.folder):
            for sizing, kept in phases:
                for _ in trials.run(sizing, kept, self.rank.on_gpu, _TRIALS_S / len(phases)):
                    self._write()

    def _examine(self, step: Step, tally: Tally | None) -> bool:
        census, sized = self.census, self.census.tally
        disturbs = super()._examine(step, tally if sized is None else None)
        if sized is not None:
            census.after_step(step)
            self.profiling.recover(sized)
        elif tally is not None and self._is_due(tally):
            self._tries += 1
            census.begin(tally)
        return disturbs or sized is not None or census.tally is not None

    def _is_due(self, tally: Tally) -> bool:
        if tally.sizing is not None or self._tries >= _MOST_TRIES or self.profiling.is_open:
            return False
        return self.profiling.is_done_with([tally]) and tally.steps > 3 and not is_capturing()

    def _is_enough(self) -> bool:
        if self.limit is None and self.setup.world() > 1:
            self.limit = _STEPS_OF_A_RANK
        stepping_s = perf_counter() - self.origin - self.rank.before_ms / 1000
        if self.limit is None and stepping_s > _ENOUGH_S:
            self.limit = _FEWEST_STEPS
        return self.census.tally is None and super()._is_enough()

    def _finish(self) -> None:
        self.census.close()
        super()._finish()

    def _switch_off(self) -> None:
        self.census.abandon()
        super()._switch_off()


class SizingCompute(Compute):
    observer: SizingObserver

    def _call(
        self, activity: Activity, name: str, root: int, module: Any, arguments: Any, trains: bool
    ) -> End:
        end = super()._call(activity, name, root, module, arguments, trains)
        census = self.observer.census
        shape = None if census.tally is None else self._layouts.shape_of(root, None, arguments)
        if census.survey is not None and module is not None:
            census.survey.note_call(module, arguments, shape)
        elif census.weighing is not None and shape:
            census.weighing.note_input(tensors_in(arguments)[0])
        return end

    def _backward(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], exchanges: bool = True
    ) -> End | None:
        end, survey = super()._backward(args, kwargs, exchanges), self.observer.census.survey
        if end is None or survey is None:
            return end
        end_pass = survey.begin_pass()

        def end_both(result: Any) -> None:
            end_pass()
            end(result)

        return end_both

    def _update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        end = super()._update(args, kwargs)
        if end is None or (survey := self.observer.census.survey) is None:
            return end

        def end_both(result: Any) -> None:
            end(result)
            survey.note_update()  # only now: Lightning's backward pass is inside the update

        return end_both
