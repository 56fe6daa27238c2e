"""Ask every cause about every phase, and charge each millisecond to one of them."""

import dataclasses
from collections.abc import Callable

from paceline.diagnose import (
    device,
    exchange,
    host,
    lines,
    loading,
    machine,
    memory,
    notes,
    summary,
)
from paceline.diagnose.verdict import NEED_KERNELS, Finding, Verdict
from paceline.diagnose.views import Group, View, groups
from paceline.observe.record import Run

LEAST_SHARE = 0.05  # of its phase's step, and of all phases' time
_LEAST_MENTIONED = 0.005

_OF_A_RANK: tuple[Callable[[View], Finding | None], ...] = (
    device.launch_bound,
    device.dataparallel_overhead,
    device.small_batch,
    device.host_sync,
    lines.host_work,
    lines.parameter_loop,
    host.checkpoint_io,
    host.forced_cleanup,
    host.gc_pause,
    host.debug_mode,
    host.warm_up,
    host.retuning,
    loading.input_bound,
    loading.slow_storage,
    loading.worker_restart,
    device.host_to_device,
    host.cpu_oversubscription,
    loading.missing_set_epoch,
    device.sync_batchnorm,
)
# On one rank alone these keep their name. The others' excess makes that rank a straggler.
_NAMED_ON_ANY_RANK = frozenset(
    "checkpoint-io forced-cleanup gc-pause debug-mode retuning cpu-oversubscription".split()
)
# These lengthen forward and backward, which would otherwise look like the cost of launching.
_INSIDE_CALLS = ("retuning", "cpu-oversubscription")
_LAUNCHING = ("launch-bound", "small-batch", "dataparallel-overhead")


def diagnose(run: Run) -> Verdict:
    phases = groups(run)
    seconds = sum(group.seconds for group in phases)
    standing: dict[str, Finding] = {}
    lesser: dict[str, Finding] = {}
    unprofiled: list[str] = []
    for group in phases:
        weight = group.seconds / seconds if group is not phases[0] else 1.0
        if group.lacks_kernels and weight >= LEAST_SHARE:
            unprofiled.append(group.name)
        for finding in _of_phase(run, group):
            finding.phase, finding.share = group.name, finding.ms_per_step / group.step_ms
            stands = not finding.only_time or finding.share * weight >= LEAST_SHARE
            kept = standing if stands else lesser
            if finding.id not in kept and (stands or finding.share * weight >= _LEAST_MENTIONED):
                kept[finding.id] = finding
    for rank in reversed(run.ranks):
        if kept_graphs := memory.retained_graph(rank):
            standing[kept_graphs.id] = kept_graphs
    findings = sorted(standing.values(), key=lambda each: (-each.ms_per_step, each.id == "warm-up"))
    unsettled = {*standing, *(NEED_KERNELS if unprofiled else ())}
    ruled_out = [each for name, each in lesser.items() if name not in unsettled]
    return Verdict(
        [summary.of_phase(group) for group in phases],
        findings,
        sorted(ruled_out, key=lambda each: -each.ms_per_step),
        [summary.wall(rank, phases) for rank in run.ranks],
        notes.about(run, phases, unprofiled),
        unprofiled,
    )


def _of_phase(run: Run, group: Group) -> list[Finding]:
    waits = exchange.waiting(group)
    findings, explained_ms = _across_ranks(group, waits)
    exchange_ms = waits.exchange_ms + waits.beside_ms
    if repeated := exchange.missing_no_sync(group, exchange_ms):
        exchange_ms -= repeated.ms_per_step
    load = machine.Load(
        group.step_ms,
        exchange_ms,
        max(map(_upload_ms, group.views)),
        {view.rank.rank: view.gpu_ms for view in group.views if view.gpu_ms is not None},
        waits.late_ms,
    )
    for cause in machine.CAUSES:
        if (finding := cause(run, load)) is None:
            continue
        findings.append(finding)
        if finding.id in ("mixed-gpus", "throttled"):
            explained_ms += finding.ms_per_step
        elif exchanging := cause(run, dataclasses.replace(load, upload_ms=0.0)):
            exchange_ms = max(0.0, exchange_ms - exchanging.ms_per_step)
            _take_from(findings, "host-to-device", finding.ms_per_step - exchanging.ms_per_step)
        else:
            _take_from(findings, "host-to-device", finding.ms_per_step)
    between_ranks = (
        repeated,
        exchange.communication_bound(group, exchange_ms),
        exchange.straggler(group, waits, explained_ms),
        loading.duplicate_data(group),
    )
    return findings + [finding for finding in between_ranks if finding is not None]


def _take_from(findings: list[Finding], name: str, ms: float) -> None:
    for finding in findings:
        if finding.id == name:
            finding.ms_per_step = max(0.0, finding.ms_per_step - ms)


def _across_ranks(group: Group, waits: exchange.Waiting) -> tuple[list[Finding], float]:
    """A step is as long as its slowest rank's. Also returns how much lateness has a name."""
    by_id: dict[str, list[Finding]] = {}
    for view in group.views:
        for finding in _of_rank(view):
            by_id.setdefault(finding.id, []).append(finding)
    findings, late_ms, explained_ms = [], sum(waits.late_ms.values()), 0.0
    for name, found in by_id.items():
        costs = [each.ms_per_step for each in found]
        worst = found[costs.index(max(costs))]
        common = min(costs) if len(found) == len(group.views) else 0.0
        if name in _NAMED_ON_ANY_RANK:
            # Collections come at different steps on each rank, and all wait for every one.
            most = min(sum(costs), common + late_ms) if name == "gc-pause" else 0.0
            worst.ms_per_step = max(most, worst.ms_per_step)
            explained_ms += worst.ms_per_step - (0.0 if name == "cpu-oversubscription" else common)
        elif waits.late_ms:
            worst.ms_per_step = common
        findings.append(worst)
    return findings, explained_ms


def _of_rank(view: View) -> list[Finding]:
    findings = [finding for cause in _OF_A_RANK if (finding := cause(view)) is not None]
    idle_ms = view.step_ms - (view.gpu_ms or 0.0)
    for finding in findings:
        finding.rank = view.rank.rank
    for finding in findings:
        if finding.id in _LAUNCHING:  # it gets what the others leave of the GPU's idle time
            inside = sum(each.ms_per_step for each in findings if each.id in _INSIDE_CALLS)
            others = sum(each.ms_per_step for each in findings if each is not finding)
            finding.ms_per_step = max(0.0, min(finding.ms_per_step - inside, idle_ms - others))
    return findings


def _upload_ms(view: View) -> float:
    window = view.phase.window
    return sum(each.upload_ms for each in window.stretches) / window.steps if window else 0.0
