"""One module, optimizer or function, and the decision at each of its calls: replay it or not."""

import collections
import sys
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol


from paceline.replay import audit, compat, recording, signature
from paceline.replay.backends import loop, pools, runner
from paceline.replay.footprint import Footprint
from paceline.replay.garbage import no_collection
from paceline.replay.guards import Miss
from paceline.replay.ledger import Entry
from paceline.replay.refusal import Refusal, Where
from paceline.replay.signature import Arguments
from paceline.replay.tape import Tape
from paceline.replay.timing import Sample, Verdict
from paceline.replay.variant import Variant

_MOST_VARIANTS = 32
_MOST_TRACKS = 128
_MOST_UNUSED = 3  # recordings of one signature that no call has matched
_IDLE_CALLS = 256  # after which a variant may make way for another
_RECENT_CALLS, _FEW_SIGNATURES = 64, 8
_FEWEST_OPS = 6  # a replay's own cost is about that of this many operations
_LONGEST_WAIT = 1 << 16


class Caller(Protocol):
    """One call of a region, as the engine hands it over."""

    root: Any

    def as_written(self, try_children: bool) -> Any: ...
    def traced(self) -> Any: ...


@dataclass(eq=False)
class Track:
    """The history of one signature."""

    calls: int = 0
    variants: list[Variant] = field(default_factory=list)  # the last one used comes first
    wait: int = 1  # unmatched calls until the next recording; a first one often sets things up
    backoff: int = 2
    refusal: Refusal | None = None
    try_children: bool = False
    floats: list[float] = field(default_factory=list)
    changing: set[Hashable] = field(default_factory=set)


class Region:
    def __init__(self, entry: Entry, home: Where | None, is_timed: bool) -> None:
        self.entry = entry
        self._home = home or (None, None)  # its definition, or else the line that calls it
        if entry.file is None:
            entry.file, entry.line = self._home
        self.progress = 0  # counts the calls that were replayed, or brought that nearer
        self._is_timed = is_timed
        self._calls = 0
        self._tracks: dict[Hashable, Track] = {}
        self._recent: collections.deque[Track] = collections.deque(maxlen=_RECENT_CALLS)
        self._changing: set[Hashable] = set()
        self._footprint = Footprint()
        self._retired: Refusal | None = None

    def explain(self, refusal: Refusal) -> None:
        self.entry.reason = refusal.reason
        self.entry.file, self.entry.line = refusal.where or self._home

    def longest_tape(self) -> int:
        variants = (variant for track in self._tracks.values() for variant in track.variants)
        return max((len(variant.recording.tape.ops) for variant in variants), default=0)

    def refuse(self, caller: Caller, refusal: Refusal, try_children: bool = True) -> Any:
        self.explain(refusal)
        return caller.as_written(try_children)

    def call(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        arguments = self._retired or _flattened(args, kwargs)
        if isinstance(arguments, Refusal):
            return self.refuse(caller, arguments, try_children=self._retired is None)
        track = self._track(caller.root, arguments)
        first_miss = None
        for variant in track.variants:
            sample = self._sample(variant)
            begun = sample.start() if sample else 0.0
            with compat.no_function_modes():
                inputs = variant.recording.bind(arguments)
            if not isinstance(inputs, Miss):
                return self._hit(caller, arguments, track, variant, inputs, sample, begun)
            first_miss = self._learn(track, variant, inputs, first_miss)
        return self._miss(caller, arguments, track, first_miss)

    def _track(self, root: Any, arguments: Arguments) -> Track:
        state = getattr(root, "__dict__", {})
        key = (type(root), id(state), state.get("training") is True, *arguments.key)
        track = self._tracks.pop(key, None) or Track()
        self._tracks[key] = track
        if len(self._tracks) > _MOST_TRACKS:
            del self._tracks[next(k for k, old in self._tracks.items() if not old.variants)]
        self._recent.append(track)
        track.calls += 1
        if not track.variants:
            track.changing |= signature.changed_floats(track.floats, arguments.floats)
            track.floats = arguments.floats
        return track

    def _sample(self, variant: Variant) -> Sample | None:
        return None if variant.contest is None else Sample(variant.contest.device)

    # No variant matches

    def _learn(self, track: Track, variant: Variant, miss: Miss, first: Miss | None) -> Miss:
        if miss.changing and miss.other is None:
            # A tape that takes these as inputs will do all that this one did.
            track.changing |= miss.changing
            self._changing |= {t for t in miss.changing if not signature.is_argument_token(t)}
            track.variants = [other for other in track.variants if other is not variant]
            track.wait = 0 if variant.hits or track.backoff <= 32 else track.wait
            track.backoff *= 1 if variant.hits else 2
        return first or miss

    def _miss(self, caller: Caller, arguments: Arguments, track: Track, miss: Miss | None) -> Any:
        unused = [variant for variant in track.variants if not variant.hits]
        if miss is not None and miss.other is not None and len(unused) >= _MOST_UNUSED:
            track.variants = [variant for variant in track.variants if variant.hits]
            self._give_up(track, miss.other)
        is_warming = track.refusal is None
        if track.wait > 0:
            track.wait -= 1
        elif (refusal := recording.obstacle() or self._crowding(track)) is not None:
            self.explain(refusal)
            is_warming = False
        else:
            return self._record(caller, arguments, track)
        if track.calls == 1 and len(set(self._recent)) > _FEW_SIGNATURES:
            self.explain(Refusal(_TOO_VARIED))
            is_warming = False
        with self._footprint.room_for(arguments, track if is_warming else None):
            return caller.as_written(track.try_children)

    def _crowding(self, track: Track) -> Refusal | None:
        """Why this signature is not worth a recording yet, if it is not."""
        if self._is_timed:
            lately = self._recent.count(track)
            few = len(set(self._recent)) <= _FEW_SIGNATURES
            if lately < 6 and not (few and (lately >= 2 or track.calls >= 16)):
                return Refusal(_RARE if few else _TOO_VARIED)
        held = [(variant, other) for other in self._tracks.values() for variant in other.variants]
        if len(held) >= _MOST_VARIANTS:
            oldest, owner = min(held, key=lambda pair: pair[0].last_used)
            if self._calls - oldest.last_used < _IDLE_CALLS:
                return Refusal(_TOO_VARIED)
            owner.variants.remove(oldest)
        return None

    def _record(self, caller: Caller, arguments: Arguments, track: Track) -> Any:
        result, made, cost = self._recorded(caller, arguments, track)
        track.wait = 1
        if isinstance(made, Refusal):
            self._give_up(track, made)
        elif made.overwritten - self._changing:
            self._changing |= made.overwritten
            track.wait = 0
        elif self._is_timed and _work(made.tape) < _FEWEST_OPS:
            self._give_up(track, Refusal("is too small to gain from replay"), is_final=True)
        else:
            variant = Variant(made, track, self._is_timed, cost)
            variant.last_used = self._calls
            track.variants.insert(0, variant)
            self._footprint.note(arguments, variant.runner.peak_bytes)
            self.progress += 1
        return result

    def _recorded(
        self, caller: Caller, arguments: Arguments, track: Track
    ) -> tuple[Any, recording.Recording | Refusal, float]:
        begun = time.perf_counter()
        changing = self._changing | track.changing
        with self._footprint.room_for(arguments, track):
            result, made = recording.record(caller.traced, caller.root, arguments, changing)
        cost = time.perf_counter() - begun
        self.entry.setup_s += cost
        return result, made, cost

    def _give_up(self, track: Track, refusal: Refusal, is_final: bool = False) -> None:
        """Run this signature as written, and look again after a while."""
        self.explain(refusal)
        track.refusal, track.try_children = refusal, not is_final
        track.wait = _LONGEST_WAIT if is_final else track.backoff * (8 if self._is_timed else 1)
        track.backoff = min(4 * track.backoff, _LONGEST_WAIT)

    def _drop(self, track: Track, variant: Variant, refusal: Refusal, is_final: bool) -> None:
        track.variants.remove(variant)
        self._give_up(track, refusal, is_final)
        pools.forget(variant.runner)

    # A variant matches

    def _hit(
        self,
        caller: Caller,
        arguments: Arguments,
        track: Track,
        variant: Variant,
        inputs: list[Any],
        sample: Sample | None,
        begun: float,
    ) -> Any:
        variant.hits += 1
        variant.last_used = self._calls
        self.progress += 1
        if track.variants[0] is not variant:
            track.variants.sort(key=lambda other: other is not variant)
        contest = variant.contest
        if contest is not None and (verdict := contest.verdict()) is not None:
            variant.contest = contest = sample = None
            self._accept(verdict, variant)
        if variant.faults:
            self._drop(track, variant, variant.faults[0], is_final=True)
            return caller.as_written(False)
        if contest is not None and sample is not None and contest.needs_plain():
            contest.plain.append(sample)
            return self._time_as_written(caller, arguments, track, sample)
        if contest is None and audit.is_due(variant, self._is_timed) and not recording.obstacle():
            return self._audit(caller, arguments, track, variant)
        outcome = self._replay(arguments, track, variant, inputs, sample, begun)
        if isinstance(outcome, Refusal):
            if not isinstance(outcome, loop.Untouched):
                self._drop(track, variant, outcome, is_final=outcome.reason == runner.NO_ROOM)
            return caller.as_written(False)
        return outcome[0]

    def _replay(
        self,
        arguments: Arguments,
        track: Track,
        variant: Variant,
        inputs: list[Any],
        sample: Sample | None,
        begun: float,
    ) -> tuple[Any] | Refusal:
        if not variant.is_ready:
            if not self._footprint.has_room_for_backward(arguments, variant.recording.tape, inputs):
                return Refusal(runner.NO_ROOM)
            self._footprint.make_room(arguments, track)
        started, captures = time.perf_counter(), runner.setup_seconds
        was_ready = variant.is_ready
        try:
            result, ran = variant.replay(inputs, arguments, sample)
        except Refusal as refusal:
            return type(refusal)(refusal.reason, refusal.where)
        if sample is not None and variant.contest is not None and ran.is_steady:
            sample.end_forward(begun)
            variant.contest.replayed.append(sample)
        setup = runner.setup_seconds - captures if was_ready else time.perf_counter() - started
        entry = self.entry
        entry.setup_s += setup
        variant.cost += setup if variant.audits == 0 else 0
        entry.replayed += 1
        entry.backend = "cuda-graph" if ran.in_graph else entry.backend or "loop"
        if track.refusal is not None and variant.hits > _MOST_UNUSED:
            if entry.reason == track.refusal.reason:
                entry.reason, (entry.file, entry.line) = None, self._home
            track.refusal, track.try_children = None, False
        return (result,)

    def _time_as_written(
        self, caller: Caller, arguments: Arguments, track: Track, sample: Sample
    ) -> Any:
        with self._footprint.room_for(arguments, track), no_collection():
            first_node = compat.next_sequence_nr()
            begun = sample.start()
            result = caller.as_written(False)
            sample.end_forward(begun)
        sample.follow_backward(signature.tensors_in(result), first_node)
        return result

    def _accept(self, verdict: Verdict, variant: Variant) -> None:
        entry = self.entry
        if verdict.wins or entry.replay_ms is None or (entry.plain_ms or 0) <= entry.replay_ms:
            if not verdict.wins or verdict.plain_ms > (entry.plain_ms or 0) or entry.reason:
                entry.plain_ms, entry.replay_ms = verdict.plain_ms, verdict.replay_ms
        if verdict.replay_ms is None:
            variant.faults.append(Refusal("already keeps the GPU busy (measured)"))
        elif not verdict.wins:
            times = f"{verdict.replay_ms:.2f} ms against {verdict.plain_ms:.2f} ms as written"
            variant.faults.append(Refusal(f"is not faster replayed (measured: {times})"))

    def _audit(self, caller: Caller, arguments: Arguments, track: Track, variant: Variant) -> Any:
        result, made, _ = self._recorded(caller, arguments, track)
        variant.audits += 1
        variant.audited_at = time.perf_counter()
        if isinstance(made, Refusal):  # a signal, say: nothing shows that the tape is wrong
            self._drop(track, variant, made, is_final=False)
        elif (difference := audit.difference(variant.recording, made)) is not None:
            self._retired = Refusal(f"changed in a way that no guard saw: {difference}")
            self._tracks.clear()
            self._recent.clear()
            self.explain(self._retired)
            message = (
                f"paceline: WARNING: {self.entry.name} {self._retired.reason}. Replayed calls since "
                "the last audit may have been wrong. It runs as written from now on."
            )
            print(message, file=sys.stderr, flush=True)
        return result


_TOO_VARIED = "is called with too many different shapes or arguments; pad them to a few sizes"
_RARE = "has a few calls of a shape too rare to be worth recording"


def _work(tape: Tape) -> int:
    """In operations, counting one on lists of tensors as several."""
    return sum(max(1, len(op.writes)) for op in tape.ops)


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | Refusal:
    try:
        return signature.flatten_call(args, kwargs)
    except Refusal as refusal:
        return refusal.detached()
