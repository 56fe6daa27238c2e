"""One GPU's step at any batch size, as written or replayed, without its waits for batches."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.diagnose.device import graphed
from paceline.diagnose.lines import loop_lines
from paceline.diagnose.views import View, total
from paceline.observe.record import Activity, Site, Stretch
from paceline.observe.sizing.record import Sizing
from paceline.plan.curve import Curve
from paceline.plan.model import BACKWARD, FORWARD, Bottleneck

_MODEL: tuple[Activity, ...] = ("forward", "backward", "step", "syncbn")
_NOT_ALONE: tuple[Activity, ...] = ("communication", "replicate")
_LEAST_KERNEL_MS = 0.003  # assumed: what a kernel takes however little it has to do
_LEAST_BULK = 0.1  # of the time of even the smallest kernels
_QUEUE = 1024  # launches that CUDA holds; on an H200 the host got about 1,000 kernels ahead
_MOST_RUNS = 4  # of a line in one gap, if it is not in a loop over weights
_BUSY = 0.7  # of the step, above which the GPU is what limits it


@dataclass(frozen=True)
class Times:
    step_ms: float
    forward_ms: float
    launching_ms: float  # the host's part of `forward_ms`
    backward_ms: float
    gpu_ms: float | None
    limit: Bottleneck


class Timing:
    def __init__(self, view: View, waiting_ms: float) -> None:
        """`waiting_ms` is the part of the observed waits for batches that a loader could spare."""
        self._view, self._waiting_ms, self._loops = view, waiting_ms, loop_lines(view)
        self._replicas = max(1, view.rank.facts.replicas)
        self.curve = Curve(view.phase.sizing or Sizing(), _bulk_share(view), view.gpu_ms)

    @property
    def can_replay(self) -> bool:
        facts = self._view.rank.facts
        return self._view.pace is not None and not (facts.compiled or facts.replaying)

    def at(self, scale: float, replayed: bool = False) -> Times:
        view = self._view
        if view.pace is None:
            return self._from_spans(scale)
        inputs = sum(each.host_ms for each in view.pace.stretches if each.activity == "input")
        kept = max(0.0, 1 - self._waiting_ms * view.pace.steps / inputs) if inputs else 0.0
        seen = dataclasses.replace(view.pace, depth=_QUEUE)
        pace = seen.changed(lambda each: self._alone(each, kept))
        in_model = self._growth(pace.stretches, scale)
        pace = pace.changed(lambda each: self._scaled(each, scale, in_model))
        pace = pace.changed(graphed) if replayed and self.can_replay else pace
        # What the window missed comes on top. If its kernels were slow, so are these.
        seen_ms = seen.step_ms()
        step_ms = pace.step_ms() * min(1.0, view.step_ms / seen_ms)
        step_ms += max(0.0, view.step_ms - seen_ms)

        def spent(activity: Activity) -> tuple[float, float]:
            own = [each for each in pace.stretches if each.activity == activity]
            host, gpu = sum(each.host_ms for each in own), sum(each.gpu_ms for each in own)
            return max(host, gpu) / pace.steps, host / pace.steps

        (forward_ms, launching_ms), whole_ms = spent("forward"), spent("step")[0]
        forward_ms += FORWARD * whole_ms
        backward_ms = spent("backward")[0] + BACKWARD * whole_ms
        limit: Bottleneck = "gpu" if pace.gpu_ms > _BUSY * step_ms else "host"
        return Times(step_ms, forward_ms, launching_ms, backward_ms, pace.gpu_ms, limit)

    def _from_spans(self, scale: float) -> Times:
        """On a CPU, or on a GPU whose kernels were not profiled."""
        view = self._view
        factor = self.curve.factor(scale) / self._replicas
        lines = [each for each in view.of("script") if self._follows_batch(each.site)]
        step_ms = view.step_ms - self._waiting_ms - total(view.of(*_NOT_ALONE))
        step_ms += (factor - 1) * total([*view.of(*_MODEL), *lines, *view.of("gpu")])
        whole_ms = total(view.of("step"))
        forward_ms = factor * (total(view.of("forward")) + FORWARD * whole_ms)
        backward_ms = factor * (total(view.of("backward")) + BACKWARD * whole_ms)
        step_ms = max(step_ms, 1e-3 * view.step_ms)
        return Times(step_ms, forward_ms, 0.0, backward_ms, None, "gpu" if view.on_gpu else "cpu")

    def _alone(self, stretch: Stretch, input_kept: float) -> Stretch:
        if stretch.activity in _NOT_ALONE:
            return Stretch(stretch.activity, stretch.site)
        if stretch.activity == "input":
            return dataclasses.replace(stretch, host_ms=input_kept * stretch.host_ms)
        if self._replicas == 1 or stretch.activity not in _MODEL:
            return stretch
        cards = max(1, sum(device.computes for device in self._view.rank.devices))
        share = min(1.0, cards / self._replicas)  # replicas may have shared a card
        return dataclasses.replace(
            stretch,
            host_ms=max(0.0, stretch.host_ms - stretch.search_ms) / self._replicas,
            search_ms=0.0,
            gpu_ms=share * stretch.gpu_ms,
            kernels=round(share * stretch.kernels),
        )

    def _growth(self, stretches: Sequence[Stretch], scale: float) -> float:
        """Of the bulk of the model's kernels, for their sum to grow as it did in the trials."""
        own = [each for each in stretches if each.activity in _MODEL]
        bulk_ms = sum(map(_bulk_ms, own))
        if not (self.curve.has_trials and bulk_ms):
            return self.curve.factor(scale)
        whole_ms = sum(each.gpu_ms - each.upload_ms for each in own)
        return max(0.0, 1 + (self.curve.factor(scale) - 1) * whole_ms / bulk_ms)

    def _scaled(self, stretch: Stretch, scale: float, in_model: float) -> Stretch:
        """The host launches the same kernels at any batch size, and those take longer."""
        host_ms, gpu_ms = stretch.host_ms, stretch.gpu_ms + (scale - 1) * stretch.upload_ms
        if stretch.activity in _MODEL:
            gpu_ms += (in_model - 1) * _bulk_ms(stretch)
        elif self._is_on_batch(stretch):
            growth = self.curve.with_pairs(scale, scale) if stretch.differentiable else scale
            gpu_ms += (growth - 1) * _bulk_ms(stretch)
            if not (stretch.kernels or stretch.waits):  # its tensors are on the CPU
                host_ms += (scale - 1) * min(host_ms, stretch.bulk_ms)
        return dataclasses.replace(stretch, host_ms=host_ms, gpu_ms=gpu_ms)

    def _is_on_batch(self, stretch: Stretch) -> bool:
        is_loop = stretch.site in self._loops or stretch.runs > _MOST_RUNS
        return stretch.activity == "script" and (stretch.differentiable or not is_loop)

    def _follows_batch(self, site: Site | None) -> bool:
        line = self._view.lines.get(site)
        if line is None or site in self._loops:
            return False
        return line.differentiable or line.bulk_ms > line.host_ms / 2


def _bulk_ms(stretch: Stretch) -> float:
    """The part of its kernels' time that depends on their data."""
    kernels_ms = stretch.gpu_ms - stretch.upload_ms
    return max(_LEAST_BULK * kernels_ms, kernels_ms - _LEAST_KERNEL_MS * stretch.kernels)


def _bulk_share(view: View) -> float:
    """On a CPU, how much of the model's time is in computing and not in calling."""
    window = None if view.on_gpu else view.phase.window
    own = [each for each in window.stretches if each.activity in _MODEL] if window else []
    host_ms = sum(each.host_ms for each in own)
    return min(1.0, sum(each.bulk_ms for each in own) / host_ms) if host_ms else 1.0
