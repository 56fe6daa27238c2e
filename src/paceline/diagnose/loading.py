"""Causes in the input pipeline."""

import math

from paceline.diagnose.lines import is_stopping_workers
from paceline.diagnose.verdict import Finding
from paceline.diagnose.views import Group, Spend, View, costliest, ms, spell, total
from paceline.observe.record import Loader

HANDOVER_MS = 1.5  # to take a ready batch from a worker; measured 1.3 to 2.1 for two tensors
_SLOWEST_HANDOVER_MS = 8  # the same on an overloaded host, where it was measured at up to 6.2
_MOST_HANDOVER_SHARE = 1 / 3  # of the step; above it, even an ordinary handover is worth avoiding
_SHORT_EPOCH_MS = 5000  # in which starting workers again would undo their gain
_LEAST_BUSY = 0.5  # of a fetch's time, on a core or queued for one


def input_bound(view: View) -> Finding | None:
    spends, loader, saved = _waiting(view)
    if loader is not None and _is_handover(view, spends[0]):
        return _costly_handover(loader, spends, saved)
    if not spends or _waits_for_storage(loader):
        return None
    evidence = f"The loop waits {ms(total(spends))} a step for batches"
    if loader is None or not loader.batches:
        evidence += f" from `{spends[0].detail}`." if spends[0].detail else "."
        remedy = "Make batches in a DataLoader with workers, or prepare them beforehand."
        if loader is not None and loader.by_keras:
            remedy = "Give it more `workers` and `use_multiprocessing=True`, or cheaper samples."
    else:
        evidence += f"; making one takes {ms(_batch_ms(loader))} of CPU work{_reader(loader)}."
        needed, cores = _workers_needed(view, loader, spends), view.rank.cores
        local = sum(rank.host == view.rank.host for rank in view.run.ranks)
        room = max(1, int(cores.allowed / local) - 1) if cores else needed
        remedy = f"Set {_workers(view, loader, needed)}."
        accumulates = sum(spend.calls for spend in view.of("input")) > 2
        if _epoch_steps(view, loader) <= 2 and not accumulates:
            remedy = (
                "An epoch is too short for workers to get ahead. Make its batches once and keep "
                "them, or slice whole batches from tensors."
            )
        elif loader.dataset == "TensorDataset" and loader.collates_at is None:
            remedy = (
                "The loader copies samples one by one. Index the tensors with a whole batch at "
                "once, from `torch.randperm(len(dataset)).split(batch_size)`."
            )
        elif needed > room:
            remedy = (
                f"It would take {needed} workers, and there are cores for {room}: make samples "
                "cheaper, by preprocessing once or augmenting whole batches on the GPU."
            )
            if loader.workers < room:
                remedy += f" Meanwhile set {_workers(view, loader, room)}."
    title = "waiting for batches to be made"
    return Finding("input-bound", title, saved, evidence, remedy).at(costliest(spends))


def slow_storage(view: View) -> Finding | None:
    spends, loader, saved = _waiting(view)
    if loader is None or not _waits_for_storage(loader) or _is_handover(view, spends[0]):
        return None
    return Finding(
        "slow-storage",
        "waiting for data to be read",
        saved,
        f"The loop waits {ms(total(spends))} a step; making a batch takes {ms(_batch_ms(loader))}"
        f"{_reader(loader)}, and only {loader.fetch_cpu_ms / loader.fetch_ms:.0%} of that is CPU "
        "work.",
        "Copy the data to a local SSD, pack it into large shards or cache it in memory; "
        f"{_workers(view, loader, _workers_needed(view, loader, spends))} may hide it too. "
        "`paceline hardware --data FOLDER` measures the disk.",
    ).at(costliest(spends))


def worker_restart(view: View) -> Finding | None:
    spends = [spend for spend in view.of("restart") if _restarts(loader_of(view, spend))]
    if not spends or (loader := loader_of(view, spends[0])) is None:
        return None
    starts = _starts_a_step(view, spends)
    spends += filter(is_stopping_workers, view.of("script"))
    when, remedy = (
        "an epoch",
        (
            f"Set {_settings(loader, 'persistent_workers=True')}, and make that loader only once. "
            "Its workers will then miss later changes to the dataset object."
        ),
    )
    if starts * (view.phase.steps_per_epoch or 0) > 2:
        when = f"each time, and {starts:.0%} of steps begin a new pass over the loader"
        remedy = "Call `iter` on the loader once, and again only when that iterator runs out."
    return Finding(
        "worker-restart",
        "loader workers start again and again",
        max(0.0, view.saving(spends) * (1 - _first_batch_ms(loader) * starts / total(spends))),
        f"Starting and stopping {loader.workers} worker{'s' * (loader.workers > 1)} and waiting "
        f"for the first batch takes {ms(total(spends) / starts)} {when}.",
        remedy,
    ).at(costliest(spends))


def missing_set_epoch(view: View) -> Finding | None:
    loader = next((each for each in view.rank.loaders if each.repeated_epochs), None)
    if loader is None or view.phase.kind != "training":
        return None
    return Finding(
        "missing-set-epoch",
        "every epoch has the same order",
        0.0,
        f"The DistributedSampler's epoch did not change, and {loader.repeated_epochs} of "
        f"{loader.epochs} epochs repeated the order before. That may cost accuracy, but no time.",
        "Call `sampler.set_epoch(epoch)` before this loop.",
        only_time=False,
    ).at(loader.site)


def duplicate_data(group: Group) -> Finding | None:
    if len(group.views) < 2 or group.views[0].phase.kind != "training":
        return None
    first, second = group.views[:2]
    if not first.phase.waits:  # ranks that exchange nothing are not sharing one job's data
        return None
    for loader in first.rank.loaders:
        twin = next((x for x in second.rank.loaders if x.site == loader.site), None)
        if not loader.trains or twin is None:
            continue
        world = first.rank.world
        if first.rank.facts.ddp_at and _draw_one_share(loader, twin, world):
            return Finding(
                "duplicate-data",
                "ranks train on the same share of the data",
                0.0,
                f"Two ranks began with the same indices and samples, and each draws only "
                f"{loader.drawn:,} of {loader.size:,}. One of them adds nothing.",
                f"Give the sampler of the loader{_maker(loader)} this process's own rank.",
                rank=second.rank.rank,
                only_time=False,
            ).at(loader.site)
        if not (proof := _proof_of_copies(loader, twin)):
            continue
        remedy = (
            f"Give the loader{_maker(loader)} `sampler=DistributedSampler(dataset)` in place of "
            "`shuffle`, and call its `set_epoch` before each epoch."
            if loader.size is not None
            else f"Make `{loader.dataset}` yield only this rank's and this worker's share."
        )
        return Finding(
            "duplicate-data",
            "every rank trains on all the data",
            group.step_ms * (1 - 1 / world),
            f"{proof} An epoch has {world} times the steps that it needs; the saving is an "
            "epoch's, spread over them.",
            remedy,
            rank=first.rank.rank,
        ).at(loader.site)
    return None


def _draw_one_share(one: Loader, other: Loader, world: int) -> bool:
    """Ranks that split a model share their data by design, but draw a larger part of it."""
    is_share = one.size and one.drawn and 0.75 < one.drawn * world / one.size < 1.25
    are_alike = one.order == other.order and one.prints == other.prints
    return bool(is_share and are_alike and one.order is not None and len(set(one.prints)) > 1)


def _proof_of_copies(one: Loader, other: Loader) -> str | None:
    """No DistributedSampler is no proof: each rank may have a dataset of its own."""
    if one.size != other.size or (one.size and one.drawn and one.drawn < 0.75 * one.size):
        return None
    ours, theirs = set(one.prints), set(other.prints)
    common = len(ours & theirs)
    # Samples that repeat within a rank, such as blank ones, would match by chance.
    if len(ours) >= max(8, 0.95 * len(one.prints)):
        expected = len(ours) * min(1.0, len(theirs) / (one.size or len(theirs) or 1))
        if common >= max(4, 0.5 * expected):
            return f"{common:,} of a rank's first {len(ours):,} samples also came to another."
    if one.identity is not None and one.identity == other.identity and one.drawn:
        return f"The ranks hold the same {one.size:,} samples, and each draws them all."
    return None


def _waiting(view: View) -> tuple[list[Spend], Loader | None, float]:
    """The waits, the loader of the longest, and what their end would save."""
    spends = [spend for spend in view.of("input") if not _is_ordinary_handover(view, spend)]
    handovers = HANDOVER_MS * sum(spend.calls for spend in spends)
    for spend in view.of("restart"):  # without workers to start, it is the sampler's time
        loader = loader_of(view, spend)
        if loader is not None and not loader.workers:
            spends.append(spend)
    if not spends:
        return [], None, 0.0
    spends.sort(key=lambda spend: -spend.ms)
    saved = min(view.saving(spends), max(0.0, total(spends) - handovers))
    return spends, loader_of(view, spends[0]), saved


def _is_handover(view: View, spend: Spend) -> bool:
    """Whether all the time that workers spent making batches is too little to explain this wait.

    A mean would not do: loaders over one class of dataset share their workers' figures.
    """
    loader = loader_of(view, spend)
    if loader is None or not loader.workers or not loader.batches:
        return False
    return loader.fetch_ms < 0.5 * spend.ms * view.phase.steady_steps


def _is_ordinary_handover(view: View, spend: Spend) -> bool:
    most_ms = min(_SLOWEST_HANDOVER_MS * spend.calls, _MOST_HANDOVER_SHARE * view.step_ms)
    return spend.ms < most_ms and _is_handover(view, spend)


def _costly_handover(loader: Loader, spends: list[Spend], saved: float) -> Finding:
    return Finding(
        "input-bound",
        "waiting for batches to be handed over",
        saved,
        f"The loop waits {ms(total(spends))} a step for batches, but making one takes only "
        f"{ms(_batch_ms(loader))}{_reader(loader)}. That leaves the sampler, and passing the batch "
        "between processes.",
        f"Try {_settings(loader, 'num_workers=0')}. If the wait stays, make the sampler cheaper. "
        "To keep the workers, collate each batch into a few large tensors.",
    ).at(costliest(spends))


def loader_of(view: View, spend: Spend) -> Loader | None:
    loaders = [each for each in view.rank.loaders if each.dataset == spend.detail]
    trains = view.phase.kind == "training"
    return max(loaders, key=lambda x: (x.site == spend.site, x.trains == trains), default=None)


def _restarts(loader: Loader | None) -> bool:
    return loader is not None and loader.workers > 0 and not loader.persistent


def _starts_a_step(view: View, spends: list[Spend]) -> float:
    """An epoch's end and the next one's start may fall in two steps."""
    seen, length = max(spend.frequency for spend in spends), view.phase.steps_per_epoch
    return 1 / length if length and seen * length <= 3 else seen


def _epoch_steps(view: View, loader: Loader) -> float:
    if loader.drawn and view.phase.batch:
        return loader.drawn / view.phase.batch
    return view.phase.steps_per_epoch or math.inf


def _first_batch_ms(loader: Loader) -> float:
    """Workers that stay must still make it."""
    return _batch_ms(loader) if loader.batches else 0.0


def _waits_for_storage(loader: Loader | None) -> bool:
    if loader is None or not loader.batches:
        return False
    return loader.fetch_cpu_ms + loader.fetch_queued_ms < _LEAST_BUSY * loader.fetch_ms


def _batch_ms(loader: Loader) -> float:
    return max(0.0, loader.fetch_ms - loader.fetch_queued_ms) / loader.batches


def _workers_needed(view: View, loader: Loader, spends: list[Spend]) -> int:
    batches = max(1.0, sum(spend.calls for spend in spends))
    rest_ms = max(view.step_ms - total(spends), view.gpu_ms or 0.0, HANDOVER_MS)
    return min(64, max(loader.workers + 1, math.ceil(_batch_ms(loader) * batches / rest_ms)))


def _workers(view: View, loader: Loader, count: int) -> str:
    if loader.by_keras:  # with one worker, a PyDataset runs in the training thread
        return f"`workers={max(2, count)}, use_multiprocessing=True` in a `keras.utils.PyDataset`"
    is_short = view.step_ms * _epoch_steps(view, loader) < _SHORT_EPOCH_MS
    stays = is_short and loader.epochs > 1 and not loader.persistent
    settings = [f"num_workers={count}", *["persistent_workers=True"] * stays]
    return f"{_settings(loader, *settings)} (it is {loader.workers} now)"


def _settings(loader: Loader, *settings: str) -> str:
    """As the script would write them, and where."""
    if loader.by_trainer:
        return f"`{', '.join(f'dataloader_{each}' for each in settings)}` in `TrainingArguments`"
    return f"`{', '.join(settings)}`{_maker(loader)}"


def _reader(loader: Loader) -> str:
    reads = f" ({spell(loader.reads_at)})" if loader.reads_at else ""
    collates = f" and `collate_fn` ({spell(loader.collates_at)})" if loader.collates_at else ""
    return f" in `{loader.dataset}`{reads}{collates}"


def _maker(loader: Loader) -> str:
    return f" at {spell(loader.made_at)}" if loader.made_at else ""
