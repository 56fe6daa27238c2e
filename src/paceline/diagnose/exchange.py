"""Causes between ranks. In each step the last rank to arrive waits only for the exchange itself."""

import statistics
from dataclasses import dataclass

from paceline.diagnose.verdict import Finding
from paceline.diagnose.views import Group, Spend, View, costliest, ms, spell, total
from paceline.observe.record import COMPUTE, Activity, Site, once_ms

_ALWAYS = 0.7  # of all lateness, for one rank to be the straggler
# Ranks on a shared machine drift apart by themselves, so smaller gaps prove nothing.
_NOISE_IN_COMPUTE, _NOISE_IN_TURNS = 0.1, 0.15
_NOISE_IN_EQUAL_WORK = 0.45  # on a CPU, one process's allocator can make it twice as slow
_DOING: dict[Activity, str] = {
    "input": "waits for batches (input-bound or slow-storage)",
    "restart": "restarts its loader (worker-restart)",
    "script": "runs Python that the others do not (host-work)",
}


@dataclass(frozen=True)
class Waiting:
    """A step's, in milliseconds."""

    exchange_ms: float
    late_ms: dict[int, float]  # how long the others wait for each rank
    uneven_ms: float  # what equal work on every rank would save
    beside_ms: float = 0.0  # what exchanging takes from computing, where both use the CPU


def waiting(group: Group) -> Waiting:
    views = group.views
    steps = sorted(set.intersection(*(set(view.phase.waits) for view in views)))
    if not steps:
        return Waiting(0.0, {}, 0.0)
    rows = [[view.phase.waits[step] for view in views] for step in steps]
    late: dict[int, list[float]] = {view.rank.rank: [0.0, 0.0] for view in views}
    for row in rows if len(views) > 1 else ():
        least, *others = sorted(row)
        late[views[row.index(least)].rank.rank].append(statistics.median(others) - least)
    # Steps without a collective have no entry.
    share = min(1.0, *(_share_with_waits(view) for view in views)) / len(rows)
    return Waiting(
        share * _recurring([min(row) for row in rows]),
        {rank: share * _recurring(each) for rank, each in late.items()},
        share * _recurring([statistics.mean(row) - min(row) for row in rows]),
        statistics.mean(map(_taken_from_backward, views)),
    )


def _taken_from_backward(view: View) -> float:
    """DDP's copies to its buckets, and the cores that Gloo's threads take meanwhile."""
    cores, window = view.rank.cores, view.phase.window
    if view.on_gpu or not view.phase.synced_passes:
        return 0.0
    taken = sum(each.bucket_ms for each in window.stretches) / window.steps if window else 0.0
    local = sum(rank.host == view.rank.host for rank in view.run.ranks)
    if cores and cores.ms and local * cores.threads <= cores.allowed:  # or it is oversubscribed
        taken += view.step_ms * min(cores.main_queued_ms, cores.gloo_running_ms) / cores.ms
    return min(taken, total(view.of("backward")))


def communication_bound(group: Group, exchange_ms: float) -> Finding | None:
    view = group.views[0]
    if not exchange_ms:
        return None
    facts, world = view.rank.facts, view.rank.world
    spends = view.of("communication")
    own = total(spend for spend in spends if not spend.detail.startswith("DDP"))
    if own > total(spends) / 2:
        calls = sum(spend.calls for spend in spends if not spend.detail.startswith("DDP"))
        what = f"the script makes {calls:.0f} collective calls a step, mostly `{spends[0].detail}`"
        remedy = "Join these into one call on a flat tensor, or make them less often."
    else:
        sent = 2 * (world - 1) / world * facts.gradient_bytes / 1e6
        size = f"{sent:,.1f} MB" if sent >= 1 else f"{1000 * sent:.3g} kB"
        what = f"each rank sends {size} of gradients a pass over {facts.backend or 'DDP'}"
        # Below a megabyte the time is latency.
        halving = "`default_hooks.bf16_compress_hook` halves the bytes. " * (sent >= 1)
        remedy = (
            "Do more work for each exchange: a larger batch, or accumulation under `no_sync()`. "
            f"{halving}Or use fewer ranks."
        )
    return Finding(
        "communication-bound",
        "exchanging between ranks",
        exchange_ms,
        f"Exchanging costs even the last rank to arrive {ms(exchange_ms)} a step; {what}.",
        remedy,
        rank=view.rank.rank,
    ).at(costliest(spends) or facts.ddp_at)


def missing_no_sync(group: Group, exchange_ms: float) -> Finding | None:
    view = group.views[0]
    phase = view.phase
    if not phase.extra_passes:
        return None
    spends = view.of("communication")
    by_ddp = (
        1.0 if view.on_gpu else total(s for s in spends if s.detail == "DDP") / (total(spends) or 1)
    )
    return Finding(
        "missing-no-sync",
        "gradients are exchanged for every micro-batch",
        exchange_ms * by_ddp * phase.extra_passes / max(phase.synced_passes, phase.extra_passes),
        f"{phase.synced_passes / phase.steady_steps:.0f} backward passes a step exchange "
        f"gradients, and {phase.extra_passes / phase.steady_steps:.0f} of them need not.",
        "Put both forward and backward inside `model.no_sync()` for all but the last micro-batch.",
        rank=view.rank.rank,
    ).at(phase.extra_site)


def straggler(group: Group, waits: Waiting, explained_ms: float) -> Finding | None:
    """`explained_ms` of the lateness is charged to other causes."""
    whole = sum(waits.late_ms.values())
    if not whole:
        return None
    view = max(group.views, key=lambda each: waits.late_ms[each.rank.rank])
    number, late = view.rank.rank, waits.late_ms[view.rank.rank]
    activity, site, extra = _own_cause(view, group)
    if late < _ALWAYS * whole:
        saved, noise = waits.uneven_ms - explained_ms, _NOISE_IN_TURNS
        evidence = f"Ranks take turns to be late, and the others wait {ms(whole)} a step."
        remedy = "Give every rank the same work in a step: batch samples by length, or by tokens."
        site = _most_uneven(view) or site
    else:
        saved = late - (whole - late) / (len(group.views) - 1) - explained_ms
        noise = _NOISE_IN_COMPUTE if activity in COMPUTE else 0.0
        doing = _DOING.get(activity, f"spends longer in {activity}")
        evidence = (
            f"The others wait {ms(late)} a step for rank {number}, which {doing}: "
            f"{ms(extra)} more at {spell(site)}."
        )
        remedy = (
            f"Even out the samples or the hardware of rank {number}."
            if activity in COMPUTE
            else f"Drop that work on rank {number}, spread it over all ranks, or do it less often."
        )
    if _only_luck_differs(group, whole):
        noise = _NOISE_IN_EQUAL_WORK
    if saved < noise * group.step_ms:
        return None
    return Finding(
        "straggler", "ranks wait for a late one", saved, evidence, remedy, rank=number
    ).at(site)


def _only_luck_differs(group: Group, late_ms: float) -> bool:
    """The ranks run the same operations on the same shapes, and do nothing else that differs."""
    if len({len(view.rank.phases) for view in group.views}) > 1:
        return False
    works, pythons, others = set(), [], []
    for view in group.views:
        phase, window = view.phase, view.phase.window
        if view.on_gpu or window is None or not phase.shape:
            return False
        forward = [each for each in window.stretches if each.activity == "forward"]
        works.add((tuple(phase.shape), phase.batch, sum(each.ops for each in forward)))
        pythons.append(sum(each.host_ms - each.op_ms for each in forward) / window.steps)
        others.append(view.step_ms - total(view.of(*COMPUTE, "communication")))
    spreads = (max(times) - min(times) for times in (pythons, others))
    return len(works) == 1 and max(spreads) < late_ms / 3


def _own_cause(late: View, group: Group) -> tuple[Activity, Site | None, float]:
    """Where the late rank spends most beyond the others."""
    others = [view for view in group.views if view is not late]

    def excess(spend: Spend) -> float:
        def alike(view: View) -> float:
            return total(s for s in view.of(spend.activity) if s.site == spend.site)

        return alike(late) - statistics.median(map(alike, others))

    spends = [spend for spend in late.spends[:32] if spend.activity != "communication"]
    worst = max(spends, key=excess, default=None)
    found = ("forward", None, 0.0) if worst is None else (worst.activity, worst.site, excess(worst))
    kinds = {phase.kind for view in others for phase in view.rank.phases}
    for phase in late.rank.phases:  # such as validation on rank 0 alone
        each = phase.steady_ms / late.phase.steps
        if phase.kind not in kinds and phase.costs and each > found[2]:
            return "script", phase.costs[0].site, each
    return found  # type: ignore[return-value]


def _most_uneven(view: View) -> Site | None:
    """The line whose bad steps stand furthest above its usual one."""
    costs = [c for c in view.phase.costs if c.activity not in ("communication", "unplaced")]
    steps = view.phase.steady_steps
    worst = max(costs, key=lambda cost: cost.second_ms - cost.ms / steps, default=None)
    return None if worst is None else worst.site


def _share_with_waits(view: View) -> float:
    return max((spend.frequency for spend in view.of("communication")), default=1.0)


def _recurring(values: list[float]) -> float:
    """Their sum, without a pause that came only once."""
    *rest, worst = sorted(values)
    return sum(values) - (once_ms(worst, rest[-1]) if rest else 0.0)
