"""Where the time went: in a phase's step, and in a rank's whole life."""

from paceline.diagnose.verdict import PhaseSummary, RankSummary, Wall
from paceline.diagnose.views import Group, View, total
from paceline.observe.record import Activity, Rank


def of_phase(group: Group) -> PhaseSummary:
    first = group.views[0].phase
    rates = [
        view.phase.steady_samples / view.phase.steady_steps / view.step_ms for view in group.views
    ]
    return PhaseSummary(
        name=group.name,
        kind=first.kind,
        steps=max(view.phase.steps for view in group.views),
        steady_steps=max(view.phase.steady_steps for view in group.views),
        step_ms=group.step_ms,
        batch=sum(view.phase.batch for view in group.views),
        samples_per_s=1000 * sum(rates) or None,
        epoch_s=first.steps_per_epoch and first.steps_per_epoch * group.step_ms / 1000,
        warm_steps=first.warm_steps,
        warm_s=first.warm_ms / 1000,
        ranks=[_of_rank(view) for view in group.views],
    )


def _of_rank(view: View) -> RankSummary:
    breakdown: dict[Activity, float] = {}
    for spend in view.spends:
        breakdown[spend.activity] = breakdown.get(spend.activity, 0.0) + spend.ms
    if waiting := view.script_waits_ms:
        breakdown["script"] -= waiting
        breakdown["gpu"] = breakdown.get("gpu", 0.0) + waiting
    ordered = dict(sorted(breakdown.items(), key=lambda item: -item[1]))
    return RankSummary(view.rank.rank, view.step_ms, view.phase.batch, ordered, view.gpu_ms)


def wall(rank: Rank, groups: list[Group]) -> Wall:
    parts = {"start-up": rank.before_ms, "warm-up": sum(phase.warm_ms for phase in rank.phases)}
    pauses = unplaced = 0.0
    for group in groups:
        for view in (each for each in group.views if each.rank is rank):
            steps = view.phase.steady_steps
            parts[group.name] = (view.step_ms - total(view.of("gpu"))) * steps  # the host's
            pauses += max(0.0, view.phase.steady_ms - parts[group.name])
            unplaced += total(view.of("unplaced")) * steps
    parts["pauses"] = pauses
    parts["profiler"] = sum(phase.profiled_ms for phase in rank.phases)
    parts["exit"] = rank.after_ms
    attributed = (sum(parts.values()) - unplaced) / rank.wall_ms if rank.wall_ms else 0.0
    seconds = {name: ms / 1000 for name, ms in parts.items() if ms > 0}
    return Wall(rank.rank, seconds, min(1.0, max(0.0, attributed)))
