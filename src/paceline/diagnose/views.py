"""One rank's phase, in the terms that causes reason in: milliseconds a step."""

import dataclasses
import functools
import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from paceline.diagnose import pace
from paceline.diagnose.pace import Pace
from paceline.observe.record import Activity, Cost, Phase, Rank, Run, Site, Stretch, once_ms

# The host's alone, so the probes' figures for them hold no wait for the GPU.
_HOST_ONLY: tuple[Activity, ...] = (
    "input",
    "restart",
    "checkpoint",
    "gc",
    "cleanup",
    "anomaly",
    "script",
)
_REGULAR = 0.5  # of steps
_CLOCKS_AGREE = 0.03  # of the step


@dataclass(frozen=True)
class Spend:
    activity: Activity
    site: Site | None
    detail: str
    ms: float  # a step, on average
    frequency: float  # the share of steps that have it
    calls: float  # a step


def recurring_ms(cost: Cost) -> float:
    """Without a pause that came only once, such as a last checkpoint. An epoch always recurs."""
    if cost.activity == "restart":
        return cost.ms
    return max(0.0, cost.ms - once_ms(cost.worst_ms, cost.second_ms))


def total(spends: Iterable[Spend]) -> float:
    return sum(spend.ms for spend in spends)


def costliest(spends: Sequence[Spend]) -> Site | None:
    by_site: dict[Site, float] = {}
    for spend in spends:
        if spend.site is not None:
            by_site[spend.site] = by_site.get(spend.site, 0.0) + spend.ms
    return max(by_site, key=by_site.__getitem__, default=None)


def spell(site: Site | None) -> str:
    return "an unknown line" if site is None else f"{os.path.basename(site.file)}:{site.line}"


def ms(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 10 else f"{value:.2g} ms"


@dataclass
class View:
    run: Run
    rank: Rank
    phase: Phase  # with steady steps

    @functools.cached_property
    def spends(self) -> list[Spend]:
        """Costliest first."""
        steps = self.phase.steady_steps
        spends = [
            Spend(
                c.activity,
                c.site,
                c.detail,
                recurring_ms(c) / steps,
                c.steps / steps,
                c.calls / steps,
            )
            for c in self.phase.costs
        ]
        if (clock := self.phase.gpu_clock) is not None:
            # Its clock also runs through pauses that the host's costs leave out. So time is added
            # only as far as the GPU fell behind, or has work to show for it.
            unexplained_ms = max(clock.behind_ms, self._window_gpu_ms - total(spends))
            left_ms = min(clock.step_ms - total(spends), unexplained_ms)
            if left_ms > _CLOCKS_AGREE * clock.step_ms:
                spends.append(Spend("gpu", None, "", left_ms, 1.0, 0.0))
        return sorted((each for each in spends if each.ms > 0), key=lambda each: -each.ms)

    @functools.cached_property
    def step_ms(self) -> float:
        return total(self.spends) or self.phase.steady_ms / self.phase.steady_steps

    @property
    def on_gpu(self) -> bool:
        return self.rank.on_gpu

    def of(self, *activities: Activity) -> list[Spend]:
        return [spend for spend in self.spends if spend.activity in activities]

    def source(self, site: Site | None, above: int = 0) -> str:
        if site is None:
            return ""
        lines = self.run.sources.get(site.file, {})
        return "\n".join(lines.get(at, "") for at in range(site.line - above, site.line + 1))

    @functools.cached_property
    def lines(self) -> dict[Site | None, Stretch]:
        """What the window saw of each line between spans, summed over its steps."""
        lines: dict[Site | None, Stretch] = {}
        for stretch in self.phase.window.stretches if self.phase.window else ():
            if stretch.activity == "script":
                lines.setdefault(stretch.site, Stretch("script", stretch.site)).add(stretch)
        return lines

    def saving(self, spends: Sequence[Spend]) -> float:
        """What the step would lose without these, which are the host's own."""
        if self.pace is None:
            return total(spends)
        regular = {(each.activity, each.site) for each in spends if each.frequency >= _REGULAR}

        def without(stretch: Stretch) -> Stretch:
            gone = (stretch.activity, stretch.site) in regular
            return dataclasses.replace(stretch, host_ms=0.0) if gone else stretch

        queued = self.pace.queued_ms()
        rare = [each for each in spends if each.frequency < _REGULAR]
        exposed = sum(max(0.0, each.ms - each.frequency * queued) for each in rare)
        return min(total(spends), self.pace.saving(without) + exposed)

    @functools.cached_property
    def pace(self) -> Pace | None:
        window = self.phase.window
        if window is None or not any(stretch.kernels for stretch in window.stretches):
            return None
        waiting = {(s.activity, s.site) for s in window.stretches if s.waits}
        own = [s for s in self.of(*_HOST_ONLY) if (s.activity, s.site) not in waiting]
        rare = [spend for spend in own if spend.frequency < _REGULAR]
        measured: dict[tuple[Activity, Site | None], float] = {}
        for spend in own:
            key = (spend.activity, spend.site)
            is_regular = spend.frequency >= _REGULAR
            measured[key] = measured.get(key, 0.0) + spend.ms * window.steps * is_regular
        stretches = _with_measured(window.stretches, measured)
        # The GPU waits for other ranks at the end of backward.
        if waits := list(self.phase.waits.values()):
            wait_ms = sum(waits) / len(waits) * window.steps
            passes = [each for each in stretches if each.activity == "backward"] or stretches[-1:]
            stretches = _with_exchanges(stretches, passes, wait_ms / len(passes))
        blocking = self.rank.facts.environment.get("CUDA_LAUNCH_BLOCKING") == "1"
        profiled = Pace(stretches, window.steps, blocking)
        step_ms = self.step_ms - total(rare)

        def fit(kept: Container[tuple[Activity, Site | None]]) -> Pace:
            return pace.fitted(profiled, step_ms, lambda each: (each.activity, each.site) in kept)

        as_work = fit(measured)
        missed = {key for key in measured if key[0] == "script" and key[1] not in self.lines}
        if not missed or as_work.step_ms() <= (1 + _CLOCKS_AGREE) * step_ms:
            return as_work
        # The step has no room for them as work, so lines that the window missed wait for the GPU.
        return fit(measured.keys() - missed)

    @property
    def script_waits_ms(self) -> float:
        """The part of the script's own lines in which they only wait for the GPU."""
        if self.pace is None:
            return 0.0
        left = {site: 0.0 for site, line in self.lines.items() if line.waits}
        for spend in self.of("script"):
            if spend.site in left:
                left[spend.site] += spend.ms
        for stretch in self.pace.stretches:
            if stretch.activity == "script" and stretch.site in left:
                left[stretch.site] -= stretch.host_ms / self.pace.steps
        return sum(max(0.0, each) for each in left.values())

    @property
    def gpu_ms(self) -> float | None:
        return None if self.pace is None else self._window_gpu_ms

    @property
    def _window_gpu_ms(self) -> float:
        window = self.phase.window
        return sum(each.gpu_ms for each in window.stretches) / window.steps if window else 0.0


def _with_measured(
    stretches: Sequence[Stretch], measured: dict[tuple[Activity, Site | None], float]
) -> list[Stretch]:
    """The probes timed these over many steps, and without the profiler."""
    profiled = dict.fromkeys(measured, 0.0)
    for stretch in stretches:
        if (key := (stretch.activity, stretch.site)) in profiled:
            profiled[key] += stretch.host_ms
    result = []
    for stretch in stretches:
        key = (stretch.activity, stretch.site)
        factor = measured[key] / profiled[key] if profiled.get(key) else 1.0
        result.append(dataclasses.replace(stretch, host_ms=stretch.host_ms * factor))
    return result + [Stretch(*key, measured[key]) for key, seen in profiled.items() if not seen]


def _with_exchanges(
    stretches: list[Stretch], passes: list[Stretch], each_ms: float
) -> list[Stretch]:
    after, result = set(map(id, passes)), []
    for stretch in stretches:
        result.append(stretch)
        if id(stretch) in after:
            result.append(Stretch("communication", stretch.site, gpu_ms=each_ms))
    return result


@dataclass
class Group:
    """The same phase on every rank that has it."""

    name: str
    views: list[View]

    @property
    def step_ms(self) -> float:
        return sum(view.step_ms for view in self.views) / len(self.views)

    @property
    def seconds(self) -> float:
        return max(view.step_ms * view.phase.steps for view in self.views) / 1000

    @property
    def lacks_kernels(self) -> bool:
        return all(view.on_gpu and view.pace is None for view in self.views)


def groups(run: Run) -> list[Group]:
    """The main phase first: the training phase that took longest, if there is any."""
    found: dict[tuple[str, int], Group] = {}
    for rank in run.ranks:
        counts = {"training": 0, "inference": 0}
        for phase, name in zip(rank.phases, phase_names(rank), strict=True):
            counts[phase.kind] += 1
            if phase.steady_steps and phase.steady_ms > 0:
                group = found.setdefault((phase.kind, counts[phase.kind]), Group(name, []))
                group.views.append(View(run, rank, phase))
    return sorted(found.values(), key=lambda g: (g.views[0].phase.kind != "training", -g.seconds))


def phase_names(rank: Rank) -> list[str]:
    """Each says no more than it takes to tell it from the others."""
    names = []
    for at, phase in enumerate(rank.phases):
        others = [each for each in rank.phases if each.kind == phase.kind and each is not phase]
        name: str = phase.kind
        if others and phase.shape and any(each.shape != phase.shape for each in others):
            name += f" at {'x'.join(map(str, phase.shape))}"
        if any(each.shape == phase.shape and each.batch != phase.batch for each in others):
            name += f", batch {phase.batch}"
        names.append(f"{name} ({at + 1})" if name in names else name)
    return names
