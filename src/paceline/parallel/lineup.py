"""Record every replica's call, and hold the recordings as one."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from paceline.parallel import packing, workers, written
from paceline.parallel.forms import Form
from paceline.parallel.job import Job, Shares
from paceline.parallel.mailbox import Mailbox
from paceline.parallel.trees import Tree
from paceline.parallel.turns import Thread, Turns, wait_unless_stalled
from paceline.replay import recording, signature
from paceline.replay.engine import ENGINE
from paceline.replay.guards import Miss
from paceline.replay.recording import Recording
from paceline.replay.refusal import Refusal, internal
from paceline.replay.signature import Arguments

Mailboxes = weakref.WeakValueDictionary[Hashable, Mailbox]
_STALLED_SECONDS = 2.0
_WAITS = Refusal("has replicas that wait, perhaps for one another")


@dataclass(frozen=True, kw_only=True)
class Lineup(Recording):
    """What it inherits is the first replica's."""

    members: tuple[Recording, ...]
    pieces: tuple[list[int], ...]  # those of the mailbox that each member takes
    mailbox: Mailbox
    form: Form  # of the module's tensors

    @property
    def parts(self) -> tuple[Recording, ...]:
        return self.members

    def bind(self, arguments: Arguments) -> list[Any] | Miss:
        """A list of inputs for each replica."""
        assert isinstance(arguments, Shares)
        job, bound = arguments.job, []
        if job.blueprint.form is not self.form:
            return Miss(
                other=Refusal("has parameters whose type or `requires_grad` keeps changing")
            )
        self.mailbox.fill(job)  # first, since a lookahead reads it
        for replica, (member, own, offset) in enumerate(_with_offsets(self.members, arguments)):
            with job.modes.of(replica):
                inputs = member.bind(own)
            if isinstance(inputs, Miss):
                return Miss(set(_shifted(inputs.changing, offset)), inputs.other)
            bound.append(inputs)
        return bound


def _with_offsets(items: Any, shares: Shares) -> Iterator[tuple[Any, Arguments, int]]:
    offset = 0
    for item, own in zip(items, shares.each, strict=True):
        yield item, own, offset
        offset += len(own.floats)


def _shifted(tokens: Any, by: int) -> frozenset[Hashable]:
    """Float arguments are numbered within a replica, and across them all in the region."""
    return frozenset(t + by if signature.is_argument_token(t) else t for t in tokens)


def record(
    shares: Shares, changing: frozenset[Hashable], stable: written.Stable, mailboxes: Mailboxes
) -> tuple[list[Any], Recording | Refusal]:
    """The call's results, and its recording. Replicas are recorded on this thread, one by one.

    Their own threads stand by, to run those that are left if one is refused or waits.
    """
    job, conductor = shares.job, Thread.current()
    tensors = written.copies(job.blueprint, job.ids, job.copying, one_by_one=True)
    turns, is_over = Turns(job.ids), threading.Event()
    claims = [threading.Lock() for _ in job.ids]
    outcomes: list[Any] = [None] * len(claims)
    made: list[Recording | Refusal] = []
    guarded: dict[Hashable, Any] = {}

    def stand_by(replica: int) -> None:
        wait_unless_stalled(is_over, conductor, _STALLED_SECONDS)
        if claims[replica].acquire(blocking=False):
            outcomes[replica] = stable.run_one(job, replica, tensors[replica], turns)

    futures = [workers.submit(replica, stand_by, replica) for replica in range(1, len(claims))]
    try:
        for replica, (claim, own, offset) in enumerate(_with_offsets(claims, shares)):
            if not claim.acquire(blocking=False):
                made.append(_WAITS)
                break
            with turns.of(replica):
                watched = _one(
                    job, replica, tensors[replica], own, _shifted(changing, -offset), guarded
                )
            outcomes[replica], part = watched
            made.append(part)
            if isinstance(part, Refusal):
                break
    finally:
        is_over.set()
        wait(futures)
    for future in futures:
        future.result()
    workers.results(outcomes)
    try:
        return outcomes, _lineup(job, made, mailboxes)
    except Exception as error:
        return outcomes, internal(error)


def _one(
    job: Job,
    replica: int,
    tensors: list[Any],
    arguments: Arguments,
    changing: frozenset[Hashable],
    guarded: dict[Hashable, Any],
) -> tuple[Any, Recording | Refusal]:
    tree, was_tracing = Tree(job.blueprint), ENGINE.tracing
    with (
        tree.staged(tensors, replica == 0, guarded) as loans,
        written.inside(job, replica, tree) as call,
    ):
        work = functools.partial(
            recording.record, call, tree.modules[0], arguments, changing, loans
        )
        ENGINE.tracing = "replicas"
        try:
            watched = workers.attempt(job.modes, replica, work)
        finally:
            ENGINE.tracing = was_tracing
    if isinstance(watched, workers.Failure):
        return watched, Refusal("raised an exception")
    result, made = watched
    try:
        if not isinstance(made, Refusal):
            packing.require_packable(job, replica, made)
    except Refusal as refusal:
        made = refusal.detached()
    return result, made


def _lineup(job: Job, made: list[Recording | Refusal], mailboxes: Mailboxes) -> Recording | Refusal:
    if isinstance(made[-1], Refusal):
        return made[-1]
    recordings = [each for each in made if isinstance(each, Recording)]
    contents, form = packing.contents(job, recordings), job.blueprint.form
    key = (contents, form, job.ids, job.modes.streams)
    mailbox = mailboxes[key] = mailboxes.get(key) or Mailbox(job, contents)
    packed = (packing.packed(job, i, each, mailbox) for i, each in enumerate(recordings))
    members, pieces = zip(*packed, strict=True)
    inherited = {
        field.name: getattr(members[0], field.name) for field in dataclasses.fields(Recording)
    }
    inherited["overwritten"] = set().union(*(member.overwritten for member in members))
    return Lineup(**inherited, members=members, pieces=pieces, mailbox=mailbox, form=form)
