"""DataLoaders, seen from the loop that waits for them."""

import dis
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from paceline.observe import datasets, fetching, sites
from paceline.observe.observer import Observer
from paceline.observe.probes.base import RAISED, End, Probes
from paceline.observe.probes.models import tensors_in
from paceline.observe.record import Loader
from paceline.observe.sites import Where
from paceline.observe.steps import Key
from paceline.replay import compat
from paceline.replay.patches import Patches

_IN_GAP = ("script",)
_MOST_LOADERS, _MOST_PRINTS = 16, 2048
_PRINTED_BATCHES = 8  # which fall in warm-up and the window, mostly
_FOR_ITER = dis.opmap["FOR_ITER"]


@dataclass
class _Known:
    """Of one DataLoader."""

    made_at: Where | None = None
    by_trainer: bool = False
    order: Hashable = None  # how its last epoch began, if a DistributedSampler shuffled it
    trained: bool = False  # in that epoch


@dataclass
class _Epoch:
    loader: Loader
    known: _Known = field(default_factory=_Known)
    batch_size: int | None = None
    length: int | None = None
    seed: Hashable = None
    starting: dict[Key, float] = field(default_factory=dict)  # what `iter` took
    indices: deque[Any] = field(default_factory=lambda: deque(maxlen=4096))  # of batches to come
    batches: int = 0


class Loaders(Probes):
    def __init__(self, observer: Observer, patches: Patches) -> None:
        super().__init__(observer, patches)
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        self._drawn: list[Any] = []
        self._fetches = fetching.Fetches(observer.folder)

    def install(self) -> None:
        self.attach(DataLoader, "__init__", self._new)
        self.attach(DataLoader, "__iter__", self._iter)
        self.attach(compat.LoaderIterator, "__next__", self._next)
        self.attach(compat.LoaderIterator, compat.NEXT_INDEX, self._draw)
        for fetcher in compat.FETCHERS:
            self.attach(fetcher, "fetch", self._fetch)

    def _new(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(args[0], Hashable):
            self._known[args[0]] = _Known(sites.here(), sites.is_within("transformers.trainer"))

    def _draw(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        return self._drawn.append if self.may_enter(("input", "restart")) else None

    def _fetch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        dataset = args[0].dataset
        if not self._fetches.is_due() or datasets.is_made_elsewhere(dataset):
            return None
        return self._fetches.begin(datasets.name(dataset))

    def _iter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if not self.may_enter(_IN_GAP):
            return None
        observer, loader, where = self.observer, args[0], sites.here()
        observer.note_work()
        epoch = self._begin_epoch(loader, where)
        key: Key = ("restart", where, epoch.loader.dataset)
        self._drawn.clear()
        observer.timeline.enter(key)

        def end(iterator: Any) -> None:
            seconds = observer.timeline.leave()
            if isinstance(iterator, compat.LoaderIterator):
                epoch.starting = {key: seconds}
                epoch.indices.extend(self._drawn)
                self._epochs[iterator] = epoch

        return end

    def _begin_epoch(self, loader: DataLoader[Any], where: Where | None) -> _Epoch:
        known = _Known()
        if isinstance(loader, Hashable):
            known = self._known.setdefault(loader, known)
        dataset, name = loader.dataset, datasets.name(loader.dataset)
        record = self.observer.loaders.get((name, where))
        if record is None:
            record = Loader(name, sites.site(where), reads_at=datasets.reader(dataset))
            if len(self.observer.loaders) < _MOST_LOADERS:
                self.observer.loaders[name, where] = record
                if self.observer.setup.world() > 1:
                    record.identity = datasets.identity(dataset)
        record.made_at = sites.site(known.made_at)
        record.by_trainer = known.by_trainer
        record.collates_at = datasets.collator(loader)
        record.workers, record.pinned = loader.num_workers, bool(loader.pin_memory)
        record.persistent = bool(loader.persistent_workers)
        record.by_keras = datasets.is_from_keras(dataset)
        record.epochs += 1
        self.observer.setup.prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        epoch = _Epoch(record, known, size, datasets.length(loader))
        if not isinstance(dataset, IterableDataset):
            record.size = datasets.length(dataset)
            record.drawn = epoch.length * size if epoch.length and size else None
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if isinstance(sampler, DistributedSampler) and sampler.shuffle:
                epoch.seed = (sampler.seed, sampler.epoch)
        return epoch

    def _next(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if not self.may_enter(_IN_GAP):
            return None
        observer, timeline = self.observer, self.observer.timeline
        observer.note_work()
        frame = sites.users_frame(sys._getframe())
        where, in_for_loop = sites.of(frame), _is_at_for(frame)
        epoch = self._epochs.get(args[0])
        if epoch is None:  # it began before observation did
            epoch = self._epochs[args[0]] = _Epoch(Loader("", sites.site(where)), batches=1)
        starts_workers = epoch.loader.workers and not epoch.batches
        key: Key = ("restart" if starts_workers else "input", where, epoch.loader.dataset)
        self._drawn.clear()
        timeline.enter(key)

        def end(batch: Any) -> None:
            seconds = timeline.leave()
            identity = (where, id(epoch.known))
            if batch is RAISED:
                timeline.step.move(key, ("restart", where, key[2]), seconds)
                timeline.step.calls[key] -= 1
                timeline.step.exhausted |= timeline.step.loader == identity
                return
            epoch.indices.extend(self._drawn)
            if epoch.batches and timeline.step.kind == "training":
                epoch.known.trained = epoch.loader.trains = True
            if observer.finder.ends_at_batch(timeline.step, identity):
                carried = {**epoch.starting, key: epoch.starting.get(key, 0.0) + seconds}
                observer.end_step(carried, seconds)
            step, samples = timeline.step, self._count(epoch, batch)
            observer.finder.note_batch(step, identity, samples, in_for_loop)
            if step.loader == identity and epoch.length:
                step.epoch_batches = epoch.length
            self._fetches.credit(epoch.loader)

        return end

    def _count(self, epoch: _Epoch, batch: Any) -> int:
        indices = epoch.indices.popleft() if epoch.indices else None
        if not epoch.batches and epoch.seed is not None and isinstance(indices, list):
            known, order = epoch.known, (epoch.seed, tuple(indices))
            epoch.loader.repeated_epochs += known.trained and known.order == order
            known.order, known.trained = order, False
        epoch.batches, epoch.starting = epoch.batches + 1, {}
        samples = _samples(indices, batch, epoch.batch_size)
        prints = epoch.loader.prints
        is_early = epoch.loader.epochs == 1 and epoch.batches <= _PRINTED_BATCHES
        if is_early and len(prints) < _MOST_PRINTS and self.observer.setup.world() > 1:
            prints += datasets.prints(tensors_in(batch, most=3), samples)
            if epoch.batches == 1 and isinstance(indices, list):
                epoch.loader.order = zlib.crc32(repr(indices).encode(errors="replace"))
        return samples


def _samples(indices: Any, batch: Any, batch_size: int | None) -> int:
    """The sampler knows best: a batch may be a graph, or have its sequence first."""
    drawn = len(indices) if isinstance(indices, list) else 0
    if drawn > 1 and indices[0] is not None:
        return drawn
    shapes = [tensor.shape for tensor in tensors_in(batch)]
    if not shapes:
        return drawn
    if drawn:  # a stream's last batch may be short
        return drawn if drawn in shapes[0][:2] else min(drawn, shapes[0][0])
    return batch_size if batch_size and batch_size in shapes[0][:2] else int(shapes[0][0])


def _is_at_for(frame: FrameType | None) -> bool:
    if frame is None or frame.f_code.co_name.startswith(("<list", "<gen")):
        return False
    return frame.f_code.co_code[frame.f_lasti] == _FOR_ITER
