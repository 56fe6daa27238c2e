"""One module, optimizer or function, and the decision at each of its calls: replay it or not."""

import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from paceline.replay import audit, compat, recording, reducer, signature
from paceline.replay.autograd import hook_limits
from paceline.replay.backends import eviction, loop, runner
from paceline.replay.footprint import Footprint
from paceline.replay.garbage import no_collection
from paceline.replay.guards import Miss
from paceline.replay.guesses import WrongGuess
from paceline.replay.ledger import Entry
from paceline.replay.recording import Recording
from paceline.replay.refusal import Refusal, Where, warn
from paceline.replay.signature import Arguments
from paceline.replay.timing import Contest, Sample, Verdict
from paceline.replay.tracks import TOO_VARIED, Track, Tracks
from paceline.replay.variant import Variant

_FEWEST_OPS = 6  # a replay's own cost is about that of this many operations
_SETTLED = 4  # matching calls after which an earlier refusal is history
_LONGEST_CONTEST = 64  # calls, after which replays are timed whatever backend they get
_MANY_INPUTS = 64  # with fewer, a second pass of the guards is quicker mostly for their own sake


class Caller(Protocol):
    """One call of a region, as the engine hands it over."""

    root: Any
    has_begun: bool  # once it has, an exception cannot be answered by running it as written

    def as_written(self, try_children: bool) -> Any: ...
    def traced(self) -> Any: ...
    def bare(self) -> Any:
        """As written, with the calls inside it as outermost as they would be without it."""


@dataclass(slots=True)
class Call:
    caller: Caller
    arguments: Arguments
    track: Track


@dataclass(slots=True)
class _Mistaken:
    """In place of a call's result: the variant guessed wrongly, and has changed nothing."""

    refusal: Refusal


def _begin_sample(variant: Variant, contest: Contest, arguments: Arguments) -> Sample:
    """A call as written is timed after its guards, and so a replay gets the same head start.

    The first to visit many tensors waits for memory, and makes a Python object for each `.grad`.
    """
    if len(variant.recording.tape.inputs) > _MANY_INPUTS and not contest.needs_plain():
        with compat.no_function_modes():
            variant.recording.bind(arguments)
    return contest.begin()


class Region:
    """`is_timed` makes a replay prove that it is faster. `home` is the line to blame by default."""

    def __init__(self, entry: Entry, home: Where | None, is_timed: bool) -> None:
        self.entry = entry
        self.progress = 0  # counts the calls that were replayed, or brought that nearer
        self._home = home or (None, None)
        if entry.file is None:
            entry.file, entry.line = self._home
        self._is_timed = is_timed
        self._needs_many_ops = is_timed
        self._tracks = Tracks(is_timed)
        self._footprint = Footprint()
        self._retired: Refusal | None = None

    def longest_tape(self) -> int:
        return max((len(v.recording.tape.ops) for v in self._tracks.variants()), default=0)

    def refuse(self, caller: Caller, refusal: Refusal, try_children: bool) -> Any:
        self._explain(refusal)
        return self.as_written(caller, try_children)

    def as_written(self, caller: Caller, try_children: bool) -> Any:
        if self._footprint.is_negligible():
            return caller.as_written(try_children)
        with self._footprint.room_for(None):
            return caller.as_written(try_children)

    def call(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self._retired or self._flattened(caller, args, kwargs)
        if isinstance(arguments, Refusal):
            return self.refuse(caller, arguments, try_children=self._retired is None)
        call = Call(caller, arguments, self._tracks.visit(caller.root, arguments))
        first_miss = None
        for variant in tuple(call.track.variants):
            sample = _begin_sample(variant, variant.contest, arguments) if variant.contest else None
            with compat.no_function_modes():
                inputs = variant.recording.bind(arguments)
            if not isinstance(inputs, Miss):
                outcome = self._hit(call, variant, inputs, sample)
                if type(outcome) is not _Mistaken:
                    return outcome
                inputs = Miss(other=outcome.refusal)
            self._tracks.learn(call.track, variant, inputs)
            if variant not in call.track.variants:
                variant.free_graphs()
            first_miss = first_miss or inputs
        return self._miss(call, first_miss)

    # What a subclass may replace

    def _flatten(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return signature.flatten_call(args, kwargs)

    def _watch(
        self, caller: Caller, arguments: Arguments, changing: frozenset[Hashable]
    ) -> tuple[Any, Recording | Refusal]:
        return recording.record(caller.traced, caller.root, arguments, changing)

    def _new_variant(self, made: Recording, *options: Any) -> Variant:
        return Variant(made, *options)

    def _follow_backward(self, sample: Sample, result: Any, first_node: int) -> None:
        sample.follow_backward(signature.tensors_in(result), first_node)

    def _unmatched(self, call: Call, is_warming: bool) -> Any:
        warming = id(call.track) if is_warming else None
        sets_up = is_warming and self._tracks.have_been_few()
        with self._footprint.room_for(call.arguments, warming, sets_up):
            return call.caller.as_written(call.track.try_children)

    # Bookkeeping

    def _flattened(
        self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | Refusal:
        try:
            return self._flatten(caller, args, kwargs)
        except Refusal as refusal:
            return refusal.detached()

    def _explain(self, refusal: Refusal) -> None:
        self.entry.reason = refusal.reason
        self.entry.file, self.entry.line = refusal.where or self._home

    def _pause(self, track: Track, refusal: Refusal, is_final: bool = False) -> None:
        self._explain(refusal)
        self._tracks.pause(track, refusal, is_final)

    def _charge(self, seconds: float) -> None:
        self.entry.setup_s += seconds
        self._tracks.debt += seconds

    # No variant matches

    def _miss(self, call: Call, miss: Miss | None) -> Any:
        track, objection = call.track, None
        if miss is not None and miss.other is not None and self._tracks.is_hopeless(track):
            self._pause(track, miss.other)
        if track.wait > 0:
            track.wait -= 1
            if track.calls == 1:
                objection = track.refusal or (TOO_VARIED if self._tracks.are_many() else None)
        else:
            upset = self._footprint.room_seconds(call.arguments) if track.refusal else 0.0
            if (objection := self._tracks.objection(track, miss, upset)) is None:
                return self._record(call)
        if objection is not None:
            self._explain(objection)
        is_warming = track.refusal is None and objection is None
        result = self._unmatched(call, is_warming)
        if is_warming:
            hook_limits.watch(signature.tensors_in(result))
        return result

    def _record(self, call: Call) -> Any:
        track = call.track
        changing = frozenset(self._tracks.changing | track.changing)
        result, made, cost = self._recorded(call, changing)
        track.recordings += 1
        track.wait = 1
        if track.forgives(made):
            track.wait = 0
        elif isinstance(made, Refusal):
            self._pause(track, made)
        elif made.overwritten - changing:
            self._tracks.changing |= made.overwritten
            track.wait = 0
        elif (
            self._needs_many_ops
            and sum(max(1, len(op.writes)) for op in made.tape.ops) < _FEWEST_OPS
        ):
            self._pause(track, Refusal("is too small to gain from replay"), is_final=True)
        else:
            variant = self._new_variant(made, changing, id(track), self._is_timed, cost)
            variant.last_used = self._tracks.calls
            track.cure = id(variant)
            track.variants.insert(0, variant)
            self._footprint.note(call.arguments, variant.runner.peak_bytes)
            self.progress += 1
        return result

    def _recorded(
        self, call: Call, changing: frozenset[Hashable]
    ) -> tuple[Any, Recording | Refusal, float]:
        begun = time.perf_counter()
        with self._footprint.room_for(call.arguments, id(call.track), sets_up=True):
            result, made = self._watch(call.caller, call.arguments, changing)
        cost = time.perf_counter() - begun
        self._charge(cost)
        hook_limits.watch(signature.tensors_in(result))
        return result, made, cost

    # A variant matches

    def _hit(self, call: Call, variant: Variant, inputs: list[Any], sample: Sample | None) -> Any:
        if reducer.is_unsettled():
            if call.track.calls > _LONGEST_CONTEST:
                self._explain(reducer.UNSETTLED)
            return self.as_written(call.caller, False)
        variant.hits += 1
        variant.last_used = self._tracks.calls
        self.progress += 1
        if call.track.variants[0] is not variant:
            call.track.variants.sort(key=lambda other: other is not variant)
        if variant.contest is not None and (verdict := variant.contest.verdict()) is not None:
            upset = self._footprint.way_seconds(call.arguments)
            variant.rematch = variant.contest.rematch(verdict, variant.hits, upset)
            variant.contest = sample = None
            self._accept(verdict, variant)
        if variant.rematch is not None and variant.rematch.is_due(variant.hits):
            variant.contest, variant.rematch = variant.rematch.contest, None
            self._footprint.make_way(call.arguments)
        if variant.faults:
            self._drop(call.track, variant, variant.faults[0], is_final=True)
        elif variant.contest is not None and variant.contest.needs_plain():
            return self._time_as_written(call, variant.contest.begin(as_written=True))
        elif sample is None and audit.is_due(variant, self._is_timed):
            return self._audit(call, variant)
        else:
            try:
                return self._replay(call, variant, inputs, sample)
            except WrongGuess as wrong:
                variant.hits -= 1
                if variant.trust < 0:
                    self._drop(call.track, variant, wrong.detached(), is_final=False)
                return _Mistaken(wrong.detached())
            except loop.Untouched:
                pass  # as written, the script gets its own error or handles it
            except Refusal as refusal:
                self._drop(
                    call.track, variant, refusal.detached(), refusal.reason == runner.NO_ROOM
                )
        return self.as_written(call.caller, False)

    def _replay(
        self, call: Call, variant: Variant, inputs: list[Any], sample: Sample | None
    ) -> Any:
        track, entry, was_ready = call.track, self.entry, variant.is_ready
        if not was_ready:
            tape, gradients = variant.recording.tape, variant.gradient_bytes(inputs)
            if not self._footprint.has_room_for_backward(call.arguments, tape, gradients):
                raise Refusal(runner.NO_ROOM)
            self._footprint.make_room(call.arguments, id(track), sets_up=True)
        begun = time.perf_counter()
        call.caller.has_begun = True
        result, ran = variant.replay(inputs, call.arguments, sample)
        if variant.contest and sample and (ran.is_steady or variant.hits > _LONGEST_CONTEST):
            sample.end_forward()
            variant.contest.replayed.append(sample)
        setup = variant.take_setup() + (0.0 if was_ready else time.perf_counter() - begun)
        self._charge(setup)
        self._tracks.debt -= variant.saving
        eviction.credit(variant.saving)
        variant.cost += 0.0 if variant.audits else setup
        entry.replayed += 1
        if variant.tuned:
            entry.note_tuning(variant.tuned)
        entry.backend = "cuda-graph" if ran.in_graph else entry.backend or "loop"
        if track.refusal is not None and track.cure == id(variant) and variant.hits >= _SETTLED:
            if entry.reason == track.refusal.reason:
                entry.reason, (entry.file, entry.line) = None, self._home
            track.refusal, track.try_children = None, False
        return result

    def _time_as_written(self, call: Call, sample: Sample) -> Any:
        with (
            self._footprint.room_for(call.arguments, id(call.track), sets_up=True),
            no_collection(),
        ):
            first_node = compat.next_sequence_nr()
            sample.begin_forward()
            result = call.caller.as_written(False)
            sample.end_forward()
        self._follow_backward(sample, result, first_node)
        return result

    def _accept(self, verdict: Verdict, variant: Variant) -> None:
        entry = self.entry
        if entry.plain_ms == variant.plain_ms:  # this variant's last figures are out of date
            entry.plain_ms = entry.replay_ms = None
        variant.plain_ms = verdict.plain_ms
        if verdict.refusal is not None:
            variant.faults.append(verdict.refusal)
            return
        variant.saving = (verdict.plain_ms - verdict.replay_ms) / 1000
        if verdict.plain_ms > (entry.plain_ms or 0):  # the costliest kind of call stands for all
            entry.plain_ms, entry.replay_ms = verdict.plain_ms, verdict.replay_ms

    def _drop(self, track: Track, variant: Variant, refusal: Refusal, is_final: bool) -> None:
        track.variants.remove(variant)
        self._pause(track, refusal, is_final)
        variant.free_graphs()

    def _audit(self, call: Call, variant: Variant) -> Any:
        if self._is_timed:
            self._footprint.make_way(call.arguments)
        result, made, _ = self._recorded(call, variant.changing)
        if call.track.forgives(made):
            return result
        variant.audits += 1
        variant.audited_at = time.perf_counter()
        if isinstance(made, Refusal):  # nothing shows that the tape is wrong
            self._drop(call.track, variant, made, is_final=False)
        elif (difference := audit.difference(variant.recording, made)) is None:
            pass
        elif audit.is_special(variant.recording, made):  # likewise; it is recorded afresh
            call.track.variants.remove(variant)
            variant.free_graphs()
        else:
            self._retired = Refusal(f"changed in a way that no guard saw: {difference}")
            self._tracks = Tracks(self._is_timed)
            self._explain(self._retired)
            warn(
                f"{self.entry.name} {self._retired.reason}. Calls replayed "
                "since the last audit may have been wrong. It runs as written from now on."
            )
        return result
