"""Find where one step ends and the next begins, from the calls that the script makes.

With a DataLoader, a step ends at the first batch after an update, so it holds every optimizer of a
GAN and every micro-batch of an accumulation. Without one, it ends when a model call comes round
again after an update. A loop that never calls backward takes a step for each batch or call.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from paceline.observe.record import Activity, Kind
from paceline.observe.sites import Where

Key = tuple[Activity, Where | None, str]  # with a detail, as in `Cost`

# Past these, what was taken for part of a step is a step.
_MOST_PASSES = 512  # without an update
_MOST_BATCHES = 64  # without a backward pass
_MOST_UPDATES = 32  # on one batch
_SHAPES = 4


@dataclass(slots=True)
class Wait:
    """A step's wait for other ranks. A GPU reports its part some steps later."""

    ms: float = 0.0
    outstanding: int = 0


@dataclass(slots=True)
class Lap:
    """From one step's end to the next, by both clocks. The GPU's reading comes some steps later."""

    host_ms: float
    gpu_ms: float | None = None


@dataclass(slots=True)
class Step:
    spent: dict[Key, float] = field(default_factory=dict)  # seconds
    calls: dict[Key, int] = field(default_factory=dict)
    pauses: list[tuple[Key, Key, float]] = field(
        default_factory=list
    )  # in what, for what, how long
    glimpses: list[tuple[Key, Key]] = field(default_factory=list)  # a gap, and the line seen in it
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of the first model calls
    wait: Wait | None = None
    lap: Lap | None = None
    samples: int = 0
    batches: int = 0
    forwards: int = 0
    passes: int = 0
    updates: int = 0
    synced_passes: int = 0
    extra_passes: int = 0
    extra_site: Where | None = None
    epoch_batches: int | None = None
    expects_backward: bool = False
    fresh: bool = False  # no earlier step had these shapes
    profiled: bool = False
    # What the finder knows of it.
    loader: Hashable = None
    follows_loader: bool = False
    exhausted: bool = False
    prepaid: bool = False  # its batch was fetched, and counted, a step early
    in_closure: bool = False
    first_call: Hashable = None
    seen: dict[Hashable, tuple[int, int]] = field(default_factory=dict)  # passes, updates by then

    @property
    def kind(self) -> Kind:
        return "training" if self.passes or self.updates else "inference"

    @property
    def has_work(self) -> bool:
        return bool(self.forwards or self.passes or self.updates)

    def take(self, key: Key, seconds: float) -> float:
        """Remove up to that much of what was charged to `key`, and return it."""
        left = self.spent.pop(key, 0.0)
        if left > seconds + 1e-9:
            self.spent[key] = left - seconds
        return min(left, seconds)

    def move(self, source: Key, target: Key, seconds: float) -> None:
        """Part of a span turns out to have been something else."""
        taken = self.take(source, seconds)
        self.spent[target] = self.spent.get(target, 0.0) + taken
        self.calls[target] = self.calls.get(target, 0) + 1


class Finder:
    """Each `ends_at_...` says whether that call belongs to the next step."""

    def __init__(self) -> None:
        self.has_optimizer = False  # or else a backward pass is the update
        self._openers: dict[Hashable, int] = {}  # steps begun, by loader
        self._training_calls: set[Hashable] = set()
        self._inference_calls: set[Hashable] = set()

    def ends_at_batch(self, step: Step, loader: Hashable) -> bool:
        if self._is_updated(step):
            return True
        if step.has_work and loader != step.loader and (step.exhausted or step.loader is None):
            return True
        if step.passes:
            return step.passes >= _MOST_PASSES
        waiting = step.expects_backward and self.has_optimizer and step.batches < _MOST_BATCHES
        return step.forwards > 0 and not waiting

    def note_batch(self, step: Step, loader: Hashable, samples: int, in_for_loop: bool) -> None:
        if step.loader is None or (step.exhausted and not step.has_work):
            if len(self._openers) > 256:
                self._openers.clear()
            opened = self._openers[loader] = self._openers.get(loader, 0) + 1
            step.loader, step.exhausted, step.samples = loader, False, 0
            # A lone `next(iter(loader))` may feed a whole run.
            step.follows_loader = in_for_loop or opened > 1
        if loader == step.loader:  # a second loader beside it brings labels or held-out data
            step.batches += 1
            step.samples += samples

    def ends_at_call(self, step: Step, call: Hashable, trains: bool) -> bool:
        if self.is_led(step):
            return False
        before = step.seen.get(call)
        if step.in_closure and not step.updates:  # LBFGS calls it many times for one update
            return False
        if before is None and trains and self._is_validating(step, call):
            return True
        if before is None:
            # A call in evaluation mode that no training step has made begins validation.
            is_known = trains or not self._training_calls or call in self._training_calls
            return not is_known and self._is_updated(step)
        passes, updates = before
        if step.updates > updates or (step.passes > passes and not self.has_optimizer):
            return True
        if step.passes > passes:
            return step.passes >= _MOST_PASSES
        # A recurrent cell is called many times before one backward pass.
        awaited = step.expects_backward and (self.has_optimizer or bool(self._training_calls))
        return not awaited and not step.passes

    def note_call(
        self, step: Step, call: Hashable, trains: bool, shape: tuple[int, ...] | None
    ) -> None:
        step.forwards += 1
        step.expects_backward |= trains
        before = step.seen.get(call)
        if shape:
            if before is None and len(step.shapes) < _SHAPES:
                step.shapes.append(shape)
            if step.first_call is None:
                step.first_call = call
            is_micro_batch = before is None or step.passes > before[0]
            if call == step.first_call and is_micro_batch and not (step.batches or step.prepaid):
                step.samples += shape[0]
        if before is not None or len(step.seen) < 1024:
            step.seen[call] = (step.passes, step.updates if before is None else before[1])

    def ends_at_backward(self, step: Step, call: Hashable) -> bool:
        """Only for a model that is no module."""
        before = None if step.forwards or self.is_led(step) else step.seen.get(call)
        if before is None:
            return False
        return step.updates > before[1] or not self.has_optimizer or step.passes >= _MOST_PASSES

    def note_backward(self, step: Step, call: Hashable) -> None:
        step.seen.setdefault(call, (step.passes, step.updates))
        step.passes += 1

    def note_update(self, step: Step) -> None:
        self.has_optimizer = True
        step.updates += 1

    def note_end(self, step: Step) -> None:
        calls = self._training_calls if step.kind == "training" else self._inference_calls
        if len(calls) < 4096:
            calls.update(step.seen)
        step.seen = {}

    def is_led(self, step: Step) -> bool:
        """Whether the next batch, and nothing else, will end this step."""
        return step.follows_loader and not step.exhausted and step.updates < _MOST_UPDATES

    def _is_validating(self, step: Step, call: Hashable) -> bool:
        """Rather than preparing for this training call, as a teacher or a frozen encoder does."""
        if not step.seen or step.expects_backward or step.kind == "training":
            return False
        first = next(iter(step.seen))
        is_apart = call in self._training_calls or first in self._inference_calls
        return is_apart and first not in self._training_calls

    def _is_updated(self, step: Step) -> bool:
        return bool(step.updates or (step.passes and not self.has_optimizer))
