"""Causes that leave a GPU idle. All need a window, and their savings come from `pace`."""

import dataclasses

from paceline.diagnose.lines import loop_lines
from paceline.diagnose.verdict import Finding
from paceline.diagnose.views import View, costliest, ms, spell, total
from paceline.hardware.record import Link
from paceline.observe.record import COMPUTE, Site, Stretch

_HOST_LEFT_BY_GRAPHS = 0.1  # assumed: guards, copies and the launch itself
_HOST_LEFT_BY_PLAIN_NORM = 0.1  # assumed: one operation for some thirty
_READ_MS = 0.01  # that `.item()` takes the host besides its wait
_USUAL_LINK = Link(16, 3)  # assumed where the card's is unknown
_SMALL_BATCH, _SMALL_SHARE_OF_A_BATCH = 8, 32  # a GPU's samples, alone and as one of several


def launch_bound(view: View) -> Finding | None:
    if view.pace is None or view.rank.facts.replicas > 1 or _cure_by_batch(view):
        return None
    return Finding(
        "launch-bound",
        "the GPU waits for Python to launch kernels",
        view.pace.saving(graphed),
        _launch_evidence(view),
        _replay_remedy(view, "replays these calls as CUDA graphs"),
    ).at(costliest(view.of("forward", "step")))


def small_batch(view: View) -> Finding | None:
    if view.pace is None or view.rank.facts.replicas > 1 or not (factor := _cure_by_batch(view)):
        return None

    def larger(stretch: Stretch) -> Stretch:  # for the same samples
        shared = stretch.activity in COMPUTE or stretch.differentiable
        return dataclasses.replace(stretch, host_ms=stretch.host_ms / factor) if shared else stretch

    batch = view.phase.batch
    return Finding(
        "small-batch",
        "too few samples to fill the GPU",
        view.pace.saving(larger),
        f"Each GPU gets {batch} samples, and {_memory_share(view):.0%} of its memory is used. "
        + _launch_evidence(view),
        f"Use {batch * factor} samples a GPU and retune the learning rate, or use fewer GPUs. "
        "To keep the batch, use `paceline run`.",
    ).at(costliest(view.of("forward", "step")))


def dataparallel_overhead(view: View) -> Finding | None:
    facts = view.rank.facts
    if facts.replicas < 2:
        return None
    copying = total(view.of("replicate"))
    saved = copying if view.pace is None else view.pace.saving(graphed)
    copies = f"It copies the model for {ms(copying)} a step, and its" if copying else "Its"
    busy = "" if view.gpu_ms is None else f"; the busiest GPU works for {ms(view.gpu_ms)}"
    tuning = " Its threads are new at each call, so `cudnn.benchmark` tunes any convolution anew."
    tuning *= facts.cudnn_benchmark and not facts.replaying
    return Finding(
        "dataparallel-overhead",
        f"DataParallel drives {facts.replicas} replicas from one Python",
        saved,
        f"{copies} replicas share the GIL: forward and backward take the host "
        f"{ms(total(view.of('forward', 'backward')))}{busy}.{tuning}",
        _replay_remedy(view, "keeps replicas resident and replays them")
        + " Otherwise use one GPU, or DDP with a process for each.",
    ).at(costliest(view.of("replicate")) or facts.replicated_at)


def host_sync(view: View) -> Finding | None:
    if view.pace is None or view.pace.blocking:
        return None
    loops, checks_nan = loop_lines(view), bool(view.of("anomaly"))

    def is_read(stretch: Stretch) -> bool:
        if stretch.activity == "script":
            return stretch.syncs > 0 and stretch.site not in loops
        is_anothers = stretch.activity == "backward" and checks_nan
        return stretch.syncs > 0 and stretch.activity in COMPUTE and not is_anothers

    counts: dict[Site | None, int] = {}
    for stretch in filter(is_read, view.pace.stretches):
        counts[stretch.site] = counts.get(stretch.site, 0) + stretch.syncs
    if not counts:
        return None
    pace = view.pace

    def unread(stretch: Stretch) -> Stretch:
        if not is_read(stretch):
            return stretch
        host_ms = max(0.0, stretch.host_ms - _READ_MS * stretch.syncs)
        return dataclasses.replace(stretch, host_ms=host_ms, syncs=0)

    def cost_of(site: Site | None) -> tuple[float, int]:
        """If it were the only one."""
        alone = pace.changed(lambda each: each if each.site == site else _unblocked(unread(each)))
        return round(alone.step_ms(), 2), counts[site]

    # A blocking copy waits as a read does, so neither goes unless both do.
    both = pace.saving(lambda stretch: _unblocked(unread(stretch)))
    alone = pace.saving(unread)
    saved = max(alone, both - pace.saving(_unblocked))
    site = max(sorted(counts, key=counts.__getitem__)[-8:][::-1], key=cost_of)
    others = ", ".join(spell(each) for each in counts if each != site)[:120]
    return Finding(
        "host-sync",
        "the host reads a value from the GPU",
        saved,
        f"The host waits for the GPU {sum(counts.values()) / pace.steps:.0f} times a step"
        f"{f' (also at {others})' if others else ''}, and the GPU then idles until it catches up.",
        "Keep such values on the GPU, detached, and read them every so many steps."
        + " Copy batches with `non_blocking=True` too, since those copies wait as well."
        * (saved > 1.25 * alone),
    ).at(site)


def host_to_device(view: View) -> Finding | None:
    if view.pace is None:
        return None
    uploads = [each for each in view.pace.stretches if each.upload_bytes]
    if not uploads:
        return None
    steps, whole = view.pace.steps, Stretch("script", None)
    for stretch in uploads:
        whole.add(stretch)
    is_pinned = not whole.pageable_bytes

    def fixed(stretch: Stretch) -> Stretch:
        """Pinned and not blocking; or, if it is that already, beside the kernels."""
        left = min(stretch.upload_ms, stretch.upload_bytes / _pinned_gb_s(view) / 1e6)
        if stretch.pageable_bytes:  # staging at least doubles a copy's time
            left = min(left, stretch.upload_ms / 2)
        elif is_pinned and not whole.upload_syncs:
            left = 0.0
        gpu_ms = stretch.gpu_ms - stretch.upload_ms + left
        return dataclasses.replace(_unblocked(stretch), gpu_ms=gpu_ms)

    remedies = ["give the loader `pin_memory=True`"] * (not is_pinned)
    remedies += ["copy with `non_blocking=True`"] * bool(whole.upload_syncs)
    remedy = " and ".join(remedies) or "copy the next batch on a second stream"
    return Finding(
        "host-to-device",
        "copying batches to the GPU",
        view.pace.saving(fixed),
        f"{whole.upload_bytes / steps / 1e6:,.1f} MB a step take {ms(whole.upload_ms / steps)}; "
        f"{whole.pageable_bytes / whole.upload_bytes:.0%} comes from pageable memory, and "
        f"the host waits for {whole.upload_syncs / steps:.0f} of a step's copies.",
        f"{remedy[0].upper()}{remedy[1:]}. Sending uint8 and converting on the GPU helps too.",
    ).at(max(uploads, key=lambda each: each.upload_ms).site)


def sync_batchnorm(view: View) -> Finding | None:
    spends = view.of("syncbn")
    if not spends:
        return None
    saved = total(spends)
    if view.pace is not None:

        def local(stretch: Stretch) -> Stretch:
            own_ms = stretch.host_ms if stretch.activity == "syncbn" else stretch.norm_ms
            if not own_ms:
                return stretch
            host_ms = max(0.0, stretch.host_ms - (1 - _HOST_LEFT_BY_PLAIN_NORM) * own_ms)
            return dataclasses.replace(stretch, host_ms=host_ms, syncs=0, upload_syncs=0)

        saved = view.pace.saving(local)
    return Finding(
        "sync-batchnorm",
        "SyncBatchNorm",
        saved,
        f"{sum(spend.calls for spend in spends):.0f} calls a step each gather statistics from "
        f"every rank and wait for the GPU, in {ms(total(spends))}; backward reduces once more.",
        f"With {view.phase.batch} samples a GPU, try plain or frozen batch norm, GroupNorm, or "
        "smaller process groups. Results may change.",
    ).at(costliest(spends))


def _pinned_gb_s(view: View) -> float:
    used = {device.uuid for device in view.rank.devices if device.computes}
    cards = [card for machine in view.run.machines for card in machine.cards if card.uuid in used]
    links = [link for card in cards if (link := card.loaded or card.slot) and link.width]
    return 0.8 * min((link.gb_s for link in links), default=_USUAL_LINK.gb_s)


def _unblocked(stretch: Stretch) -> Stretch:
    return dataclasses.replace(stretch, upload_syncs=0) if stretch.upload_syncs else stretch


def graphed(stretch: Stretch) -> Stretch:
    if stretch.activity == "replicate":
        return Stretch("replicate", stretch.site)
    if stretch.activity in COMPUTE or stretch.differentiable:
        launching_ms = max(0.0, stretch.host_ms - stretch.search_ms)
        return dataclasses.replace(stretch, host_ms=_HOST_LEFT_BY_GRAPHS * launching_ms)
    return stretch


def _memory_share(view: View) -> float:
    shares = [each.peak_bytes / each.total_bytes for each in view.rank.devices if each.total_bytes]
    return max(shares, default=1.0)


def _cure_by_batch(view: View) -> int:
    """By how much to multiply a small batch to fill the GPU; 0 if it is not small or cannot be."""
    most = _SMALL_SHARE_OF_A_BATCH if view.rank.world > 1 else _SMALL_BATCH
    if not 0 < view.phase.batch <= most or not view.gpu_ms:
        return 0
    factor = 2
    while factor * view.gpu_ms < view.step_ms and factor < 32:
        factor *= 2
    return factor if factor * _memory_share(view) < 0.8 else 0


def _launch_evidence(view: View) -> str:
    assert view.pace is not None and view.gpu_ms is not None
    kernels = sum(each.kernels for each in view.pace.stretches) / view.pace.steps
    return (
        f"The GPU works for {ms(view.gpu_ms)} of the {ms(view.step_ms)} step, in {kernels:,.0f} "
        f"kernels of {1000 * view.gpu_ms / kernels:,.0f} us on average."
    )


def _replay_remedy(view: View, what: str) -> str:
    facts = view.rank.facts
    if not facts.replaying:
        if facts.compiled:
            return 'Pass `mode="reduce-overhead"` to `torch.compile`, or use a larger batch.'
        return f"Start the script with `paceline run`, which {what}, with the same results."
    if facts.refusals:
        return f"`paceline run` could not replay everything: {facts.refusals[0]}."
    return "The model is replayed already; put the whole step under `@paceline.replay`."
