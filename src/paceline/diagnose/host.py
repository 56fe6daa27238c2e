"""Causes that stop the host, or slow all that it does."""

import dataclasses
import math

from paceline.diagnose.lines import is_saving
from paceline.diagnose.verdict import Finding
from paceline.diagnose.views import View, costliest, ms, spell, total
from paceline.observe.record import COMPUTE, Stretch

# Below these a first step is ordinary: CUDA and cuDNN alone take seconds to start.
_LEAST_WARM_UP_MS = {False: 500, True: 10_000}
_LEAST_WARM_UP_SHARE = 0.2
_LEAST_PAUSE_MS = 10  # a shorter collection has not visited even torch's own objects


def checkpoint_io(view: View) -> Finding | None:
    spends = [spend for spend in view.of("checkpoint", "script") if is_saving(spend)]
    if not spends:
        return None
    worst, excess = spends[0], total(spends) / (0.01 * view.step_ms)
    # A sampled line has the frequency of the gap that it lies in, which may be every step.
    timed = next((spend for spend in spends if spend.activity == "checkpoint"), None)
    if timed is None and worst.frequency > 0.7:
        takes, less = f"{ms(worst.ms)} a step on average", f"{math.ceil(excess)} times less often"
    else:
        frequency = (timed or worst).frequency
        often = "every step" if frequency > 0.7 else f"about every {1 / frequency:.0f} steps"
        takes = f"{ms(worst.ms / frequency)}, {often}"
        less = f"every {max(1, round(excess / frequency)):,} steps or less often"
    return Finding(
        "checkpoint-io",
        "saving checkpoints",
        view.saving(spends),
        f"`{worst.detail}` takes {takes}.",
        f"Save {less}, which would cost 1%; or save to a local disk, "
        "or with `torch.distributed.checkpoint.async_save`.",
    ).at(costliest(spends))


def forced_cleanup(view: View) -> Finding | None:
    spends = view.of("cleanup")
    if not spends:
        return None
    saved, names = view.saving(spends), list(dict.fromkeys(spend.detail for spend in spends))
    emptying = {s.site for s in spends if s.detail == "empty_cache" and s.frequency > 0.5}
    if emptying and view.pace is not None:

        def cached(stretch: Stretch) -> Stretch:
            """Freeing waits for the GPU, and what was freed has to be allocated again."""
            if stretch.activity == "cleanup":
                return dataclasses.replace(stretch, host_ms=0.0, syncs=0)
            return dataclasses.replace(stretch, host_ms=stretch.host_ms - stretch.allocation_ms)

        saved = view.pace.saving(cached)
    calls = " and ".join(f"`{name}()`" for name in names)
    memory = " Reserved memory will rise, which is harmless." if "empty_cache" in names else ""
    return Finding(
        "forced-cleanup",
        "forced clean-up",
        saved,
        f"The script calls {calls} in {spends[0].frequency:.0%} of steps, for {ms(total(spends))} "
        "a step.",
        f"Remove the call, or make it once an epoch.{memory}",
    ).at(costliest(spends))


def gc_pause(view: View) -> Finding | None:
    """Only full collections: the others visit no old object, so freezing does nothing for them."""
    spends = [spend for spend in view.of("gc") if spend.detail.endswith("2")]
    if not spends or total(spends) < _LEAST_PAUSE_MS * sum(spend.calls for spend in spends):
        return None
    longest = max(cost.worst_ms for cost in view.phase.costs if cost.activity == "gc")
    return Finding(
        "gc-pause",
        "pauses for garbage collection",
        view.saving(spends),
        f"Python's full collections take {ms(total(spends))} a step and up to {ms(longest)} at "
        "once; allocations at this line set them off.",
        "Call `gc.freeze()` after set-up, so that collections skip long-lived objects, and make "
        "fewer containers a step. Disabling the collector can exhaust memory.",
    ).at(costliest(spends) or costliest(view.of("forward")))


def debug_mode(view: View) -> Finding | None:
    facts, stacks, window = view.rank.facts, view.of("anomaly"), view.phase.window
    if stacks:
        saved = total(stacks)
        if view.pace is not None:

            def unchecked(stretch: Stretch) -> Stretch:
                if stretch.activity == "backward":
                    share = stretch.nan_check_ms / max(stretch.op_ms, 1e-9)
                    host_ms = stretch.host_ms * max(0.2, 1 - share)
                    return dataclasses.replace(stretch, host_ms=host_ms, syncs=0)
                return Stretch("anomaly", None) if stretch.activity == "anomaly" else stretch

            saved = view.pace.saving(unchecked)
        elif window is not None:
            passes = [each for each in window.stretches if each.activity == "backward"]
            checks, whole = sum(p.nan_check_ms for p in passes), sum(p.host_ms for p in passes)
            saved += total(view.of("backward")) * min(1.0, checks / max(whole, 1e-9))
        return Finding(
            "debug-mode",
            "anomaly detection is on",
            saved,
            f"Autograd saves a Python stack for each of {sum(s.calls for s in stacks):,.0f} nodes "
            f"a step, in {ms(total(stacks))}, and checks every gradient for NaN.",
            "Turn it off until you are hunting a NaN.",
        ).at(facts.anomaly_at or costliest(view.of("backward")))
    if view.pace is None or not view.pace.blocking:
        return None
    queued = dataclasses.replace(view.pace, blocking=False)
    return Finding(
        "debug-mode",
        "CUDA_LAUNCH_BLOCKING is set",
        max(0.0, view.pace.step_ms() - queued.step_ms()),
        "With CUDA_LAUNCH_BLOCKING=1 the host waits for every kernel.",
        "Unset it until you are hunting a CUDA error.",
    ).at(costliest(view.of(*COMPUTE)))


def warm_up(view: View) -> Finding | None:
    """It takes nothing off a steady step, but makes a short run look slow."""
    phase = view.phase
    usual: dict[object, float] = {}
    for spend in view.spends:
        usual[spend.activity, spend.site] = usual.get((spend.activity, spend.site), 0) + spend.ms
    costs = [cost for cost in phase.warm_costs if cost.activity in (*COMPUTE, "script")]
    extra = [c.ms - phase.warm_steps * usual.get((c.activity, c.site), 0.0) for c in costs]
    excess = min(
        sum(max(0.0, each) for each in extra), phase.warm_ms - phase.warm_steps * view.step_ms
    )
    stepping = sum(each.warm_ms + each.steady_ms for each in view.rank.phases)
    is_ordinary = excess < max(_LEAST_WARM_UP_MS[view.on_gpu], _LEAST_WARM_UP_SHARE * stepping)
    if is_ordinary or view.rank.facts.replaying:
        return None
    first = "The first step" if phase.warm_steps == 1 else f"The first {phase.warm_steps} steps"
    return Finding(
        "warm-up",
        "slow first steps",
        0.0,
        f"{first} took {excess / 1000:.1f} s longer than steady ones, {excess / stepping:.0%} of "
        "all the steps' time.",
        "None needed: it comes once, and the figures here leave it out. Time longer runs.",
        only_time=False,
    ).at(costs[extra.index(max(extra))].site)


def retuning(view: View) -> Finding | None:
    phase, facts = view.phase, view.rank.facts
    tunes = facts.cudnn_benchmark and view.on_gpu
    if not (tunes or facts.compiled) or phase.fresh_steps < 3 or phase.known_steps < 3:
        return None
    fresh, known = phase.fresh_ms / phase.fresh_steps, phase.known_ms / phase.known_steps
    if fresh < 1.5 * known:  # new shapes may simply be larger
        return None
    remedy = (
        "Set `torch.backends.cudnn.benchmark = False`"
        if tunes
        else "Pass `dynamic=True` to `torch.compile`"
    )
    return Finding(
        "retuning",
        "tuning again for each new shape",
        (fresh - known) * phase.fresh_steps / phase.steady_steps,
        f"{phase.fresh_steps} of {phase.steady_steps} steps had new shapes and computed for "
        f"{ms(fresh)}; repeated shapes take {ms(known)}.",
        f"{remedy}, or round shapes up to a few sizes. Padding all to the largest can cost more.",
    ).at(costliest(view.of("forward")))


def cpu_oversubscription(view: View) -> Finding | None:
    """Only the job's own threads count: other tenants of the machine are not its fault."""
    own = view.rank.cores
    if own is None or not own.ms:
        return None
    neighbours = [
        rank
        for rank in view.run.ranks
        if rank.host == view.rank.host and rank.cores and rank.cores.ms
        if not own.cpus or not set(own.cpus).isdisjoint(rank.cores.cpus)
    ]
    readings = [rank.cores for rank in neighbours if rank.cores]
    threads = sum(cores.threads for cores in readings)
    loaders = [
        max(rank.loaders, key=lambda each: each.workers) for rank in neighbours if rank.loaders
    ]
    workers = sum(loader.workers for loader in loaders)
    wanted = sum((cores.running_ms + cores.queued_ms) / cores.ms for cores in readings)
    for rank in neighbours:
        stepping = max(1e-9, rank.wall_ms - rank.before_ms - rank.after_ms)
        wanted += (
            sum(x.fetch_cpu_ms + x.fetch_queued_ms for x in rank.loaders if x.workers) / stepping
        )
    each = max(1, int(own.allowed // len(neighbours)))
    can_shrink = own.threads > each or workers > own.allowed
    if threads + workers <= own.allowed or wanted < 1.25 * own.allowed or not can_shrink:
        return None
    starved = own.main_queued_ms / own.ms
    if own.threads > each:  # it also waits for its other threads, which wait for cores
        waiting = own.queued_ms / max(own.running_ms + own.queued_ms, 1e-9)
        starved = max(starved, min(waiting, 1 - own.main_running_ms / own.ms))
    set_at = f" (at {spell(own.threads_set_at)})" if own.threads_set_at else ""
    spare = max(1, each - 1)
    remedies = [f"`torch.set_num_threads({each})`{set_at}"] * (own.threads > each)
    remedies += [f"at most {spare} loader worker{'s' * (spare > 1)} a rank"] * (
        workers > own.allowed
    )
    return Finding(
        "cpu-oversubscription",
        "more busy threads than cores",
        view.saving(view.of(*COMPUTE, "script")) * starved,
        f"{threads} torch threads and {workers} loader workers want {wanted:.1f} cores and may use "
        f"{own.allowed:g}; threads wait for a core {starved:.0%} of the time.",
        f"Use {' and '.join(remedies)}.",
    ).at(own.threads_set_at or costliest(view.of(*COMPUTE)))
