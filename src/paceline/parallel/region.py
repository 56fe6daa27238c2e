"""The region of a module's replicas. It decides for them all at once, by replay's own rules."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from paceline.parallel import lineup, written
from paceline.parallel.job import Job, Shares
from paceline.parallel.launch import Launcher
from paceline.replay import signature
from paceline.replay.ledger import Entry
from paceline.replay.recording import Recording
from paceline.replay.refusal import Refusal, Where
from paceline.replay.region import Caller, Region
from paceline.replay.signature import Arguments
from paceline.replay.timing import Sample
from paceline.replay.variant import Variant


@dataclass
class JobCaller:
    job: Job
    stable: written.Stable
    root: Any  # the blueprint, which stands for the module
    has_begun: bool = False

    def as_written(self, try_children: bool) -> Any:
        self.has_begun = True
        return self.stable.run(self.job)

    def bare(self) -> Any:
        return self.as_written(False)

    def traced(self) -> Any:
        raise AssertionError("`lineup.record` makes the calls itself")


class ReplicaRegion(Region):
    def __init__(
        self, stable: written.Stable, entry: Entry, home: Where | None, is_timed: bool
    ) -> None:
        super().__init__(entry, home, is_timed)
        self._stable = stable
        self._mailboxes: lineup.Mailboxes = weakref.WeakValueDictionary()

    def _flatten(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        assert isinstance(caller, JobCaller)
        job = caller.job
        each = [signature.flatten_call(*share) for share in job.shares]
        is_training = job.blueprint.attributes[0].get("training") is True
        key = [job.modes, job.copying, job.is_seen, is_training]
        shares = Shares(key, job=job, each=each)
        for own in each:
            shares.key.append(tuple(own.key))
            shares.tensors += own.tensors
            shares.floats += own.floats
            shares.objects += own.objects
        return shares

    def _watch(
        self, caller: Caller, arguments: Arguments, changing: frozenset[Hashable]
    ) -> tuple[Any, Recording | Refusal]:
        assert isinstance(arguments, Shares)
        caller.has_begun = True
        return lineup.record(arguments, changing, self._stable, self._mailboxes)

    def _new_variant(self, made: Recording, *options: Any) -> Variant:
        assert isinstance(made, lineup.Lineup)
        return Launcher(self._stable, made, *options)

    def _follow_backward(self, sample: Sample, result: Any, first_node: int) -> None:
        """Only forward passes are timed: waiting for each backward one would keep them apart."""
