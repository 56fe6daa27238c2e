"""An observed phase, reduced to what one GPU of any cluster would have to do."""

import functools
import math

from paceline.diagnose.loading import loader_of
from paceline.diagnose.views import Group
from paceline.observe.sizing.record import Calls, Weights
from paceline.plan import memory, supply
from paceline.plan.model import Exchange, Work
from paceline.plan.timing import Times, Timing


class Job:
    def __init__(self, group: Group) -> None:
        self.name = group.name
        view = self.view = group.views[0]
        phase, rank = view.phase, view.rank
        replicas = max(1, rank.facts.replicas)
        self.devices = rank.world * replicas  # on which it was observed
        self.total_batch = max(1, phase.batch) * rank.world
        self.batch = -(-self.total_batch // self.devices)
        self.epoch_samples = (phase.steps_per_epoch or 0) * self.total_batch or None
        self.cores = (rank.cores.allowed if rank.cores else 0.0) or 1.0
        neighbours = sum(each.host == rank.host for each in view.run.ranks)
        self.loader = loader_of(view, view.of("input")[0]) if view.of("input") else None
        self.supply = supply.of(view, self.loader, self.cores / neighbours) if self.loader else None
        self.timing = Timing(view, self.supply.waiting_ms if self.supply else 0.0)
        self.memory = memory.of(view)
        self.calls = phase.sizing.calls if phase.sizing and phase.sizing.calls else self._spanned()
        self.times = functools.cache(self._times)

    @property
    def trains(self) -> bool:
        return self.view.phase.kind == "training"

    @property
    def unit(self) -> int:
        """The smallest batch: a step may cut its samples into several micro-batches."""
        return self.batch // math.gcd(self.batch, *(each.batch for each in self.calls))

    @property
    def micro_batches(self) -> int:
        """Into which a step's samples are cut."""
        return max(1, self.batch // (max(each.batch for each in self.calls) or self.batch))

    def work(self, batch: int, replayed: bool = False) -> Work:
        times, view = self.times(batch, replayed), self.view
        own = [each for each in view.of("communication") if each.detail != "DDP"]
        return Work(
            step_ms=times.step_ms,
            exchanges=self._exchanges(times.backward_ms),
            calls=sum(each.count for each in self.calls),
            weight_bytes=sum(each.count * each.weights.bytes for each in self.calls),
            weight_tensors=sum(each.count * each.weights.tensors for each in self.calls),
            forward_ms=times.forward_ms,
            launching_ms=None if times.gpu_ms is None else times.launching_ms,
            sync_norms=sum(each.count * each.weights.sync_norms for each in self.calls),
            collectives=sum(each.calls for each in own),
            limit=times.limit,
        )

    def _times(self, batch: int, replayed: bool) -> Times:
        return self.timing.at(batch / self.batch, replayed)

    def _exchanges(self, backward_ms: float) -> tuple[Exchange, ...]:
        phase = self.view.phase
        if phase.sizing is not None and phase.sizing.gradients:
            return tuple(
                Exchange(
                    sum(bucket.bytes for bucket in each.buckets),
                    each.tensors,
                    each.share * backward_ms,
                    tuple(each.buckets),
                )
                for each in phase.sizing.gradients
            )
        if not self.trains:
            return ()
        # Which weights each update had is unknown, so each gets the largest model's.
        count = min(64, max(1, round(phase.updates / phase.steady_steps)))
        passes = max(count, sum(each.calls for each in self.view.of("backward")))
        model = max((each.weights for each in self.calls), key=lambda each: each.trained_bytes)
        return (Exchange(model.trained_bytes, model.trained_tensors, backward_ms / passes),) * count

    def _spanned(self) -> list[Calls]:
        """Without a survey, the doctor's spans say which classes a step calls."""
        facts = self.view.rank.facts
        known = [each for each in self.view.of("forward") if each.detail in facts.models]
        calls = [Calls(each.detail, each.calls, facts.models[each.detail]) for each in known]
        size, tensors = facts.gradient_bytes, min(facts.tensor_counts, default=1)
        return calls or [Calls("", 1, Weights(size, tensors, size, tensors))]
