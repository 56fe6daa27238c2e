"""A region's history by signature, and the rules that bound how often it is recorded."""

import collections
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from paceline.replay import signature
from paceline.replay.guards import Miss
from paceline.replay.refusal import INTERRUPTED, Refusal
from paceline.replay.signature import Arguments
from paceline.replay.variant import Variant

_MOST_TRACKS = 128
_MOST_VARIANTS = 32  # of a region
_MOST_ALIKE = 8  # variants of one signature, each of which a miss has to check
_MOST_UNUSED = 3  # of those, that no call has matched
_IDLE_CALLS = 256  # after which a variant makes way for the next recording
_RECENT_CALLS, _FEW_SIGNATURES = 64, 8
_OFTEN, _OFTEN_IN_ALL = 6, 16  # calls, among the recent ones and ever
_LEADING_SHARE = 1 / 6  # of all calls; among many signatures, a lesser one has to be earned
_FREE_RECORDINGS = 6  # of one signature; later ones have to be earned
_RETRIES = 2  # in a row, after signals; more suggest a timer that every recording will meet
_SPARE_TIME = 0.01  # the share of a run that recordings may cost beyond what replay has saved
_LONGEST_WAIT = 1 << 16

TOO_VARIED = Refusal(
    "is called with too many different shapes, arguments or streams; pad to a few sizes, "
    "and reuse streams"
)
_COUNTING = Refusal("takes an integer that keeps changing")
_RARE = Refusal("has some calls of a shape too rare to be worth recording")
_RESTLESS = Refusal("reads state that changes too often for recording to pay")


@dataclass(eq=False)
class Track:
    """The history of one signature."""

    calls: int = 0
    recordings: int = 0
    variants: list[Variant] = field(default_factory=list)  # the last one used comes first
    wait: int = 1  # unmatched calls until the next recording; a first one often sets things up
    backoff: int = 2
    refusal: Refusal | None = None
    refused_at: float = 0.0
    cure: int | None = None  # the id of a variant made since, which may show that it has passed
    try_children: bool = False
    interruptions: int = 0  # of its last recordings, by signal handlers
    floats: list[float] = field(default_factory=list)  # the last call's
    changing: set[Hashable] = field(default_factory=set)  # float arguments that have changed

    def forgives(self, outcome: object) -> bool:
        """Whether only a signal spoiled this recording, so that the next call should try again."""
        is_interrupted = isinstance(outcome, Refusal) and outcome.reason == INTERRUPTED
        self.interruptions = self.interruptions + 1 if is_interrupted else 0
        return 0 < self.interruptions <= _RETRIES


class Tracks:
    """With `is_thrifty`, recording must also be worth its time."""

    def __init__(self, is_thrifty: bool) -> None:
        self.calls = 0
        self.debt = 0.0  # seconds spent on set-up, less those that replay has saved
        self.changing: set[Hashable] = set()  # places and addresses that have changed
        self.has_seen_a_call = False  # before the first, which can then be recorded at once
        self._is_thrifty = is_thrifty
        self._tracks: dict[Hashable, Track] = {}
        self._recent: collections.deque[Track] = collections.deque(maxlen=_RECENT_CALLS)
        self._objects: set[int] = set()
        self._strangers, self._stranger = 0, ""
        self._rests: collections.deque[int] = collections.deque(maxlen=_MOST_TRACKS)
        self._counted = 0  # signatures since the last recorded one that were new only in integers
        self._started = time.perf_counter()

    def visit(self, root: Any, arguments: Arguments) -> Track:
        state = getattr(root, "__dict__", {})
        key: Any = (type(root), id(state), state.get("training") is True, *arguments.key)
        known = self._tracks.pop(key, None)
        track = self._tracks[key] = known or Track()  # last, as the most recent
        if self.has_seen_a_call and not self.calls:
            track.wait = 0
            self._recent.append(track)
        if len(self._tracks) > _MOST_TRACKS:
            del self._tracks[next(k for k, old in self._tracks.items() if not old.variants)]
        self._recent.append(track)
        self.calls += 1
        track.calls += 1
        if arguments.objects:
            self._note_objects(track, arguments)
        if track.variants:
            self._counted = 0
        elif track.refusal is None:
            self._note_integers(track, arguments)
        if not track.variants:
            track.changing |= signature.changed_floats(track.floats, arguments.floats)
            track.floats = arguments.floats
        return track

    def _note_objects(self, track: Track, arguments: Arguments) -> None:
        """An argument known by its identity gives a new signature whenever it is a new object."""
        new = [item for item in arguments.objects if id(item) not in self._objects]
        self._objects = set(map(id, arguments.objects))
        if track.variants:
            self._strangers = 0
        elif new and track.calls == 1:
            self._strangers += 1
            self._stranger = type(new[0]).__name__
        if self._strangers > _MOST_UNUSED and track.calls == 1:
            self.pause(track, Refusal(f"takes a new {self._stranger} at each call"), False)

    def _note_integers(self, track: Track, arguments: Arguments) -> None:
        """So does a batch's index, which Lightning hands to the module beneath DDP."""
        if track.calls == 1:
            rest = hash(arguments.key_without_integers())
            self._counted += rest in self._rests
            self._rests.append(rest)
        if self._counted > _FEW_SIGNATURES:
            self.pause(track, _COUNTING, False)

    def variants(self) -> list[Variant]:
        return [variant for track in self._tracks.values() for variant in track.variants]

    def are_many(self) -> bool:
        return len(set(self._recent)) > _FEW_SIGNATURES

    def have_been_few(self) -> bool:
        return len(self._tracks) <= _FEW_SIGNATURES

    def learn(self, track: Track, variant: Variant, miss: Miss) -> None:
        """If only floats and tensors differ, a tape with those as inputs replaces the variant."""
        if miss.changing and miss.other is None:
            arguments = set(filter(signature.is_argument_token, miss.changing))
            track.changing |= arguments
            self.changing |= miss.changing - arguments
            track.variants = [other for other in track.variants if other is not variant]
            track.wait = min(track.wait, int(track.recordings > _FREE_RECORDINGS))

    def is_hopeless(self, track: Track) -> bool:
        """Whether recording after recording has gone unused; if so, they are dropped."""
        used = [variant for variant in track.variants if variant.hits]
        if len(track.variants) - len(used) < _MOST_UNUSED:
            return False
        track.variants = used
        return True

    def pause(self, track: Track, refusal: Refusal, is_final: bool) -> None:
        """Run this signature as written, and look again after a while."""
        track.refusal, track.try_children, track.cure = refusal, not is_final, None
        track.refused_at = time.perf_counter()
        track.wait = _LONGEST_WAIT if is_final else track.backoff * (8 if self._is_thrifty else 1)
        track.backoff = min(4 * track.backoff, _LONGEST_WAIT)

    def objection(self, track: Track, miss: Miss | None, upset: float) -> Refusal | None:
        """Why not to record this signature now. If there is no reason, room is made for it.

        `upset` is the seconds that it would cost other regions.
        """
        if self._is_thrifty:
            waited = time.perf_counter() - track.refused_at
            if track.refusal is not None and upset > _SPARE_TIME * waited:
                return track.refusal  # it would most likely be refused again
            lately, many = self._recent.count(track), self.are_many()
            if lately < _OFTEN and (many or (lately < 2 and track.calls < _OFTEN_IN_ALL)):
                return TOO_VARIED if many else _RARE
            spare = _SPARE_TIME * (time.perf_counter() - self._started)
            if track.recordings >= _FREE_RECORDINGS and self.debt > spare:
                return (miss and miss.other) or _RESTLESS
            if many and track.calls < _LEADING_SHARE * self.calls and self.debt > spare:
                return _RARE  # one of many takes long to pay, so the others must have paid first
        # What has been idle this long may be all that keeps an old layer or model alive.
        for other in self._tracks.values():
            other.variants = [v for v in other.variants if self.calls - v.last_used < _IDLE_CALLS]
        del track.variants[_MOST_ALIKE - 1 :]
        return TOO_VARIED if len(self.variants()) >= _MOST_VARIANTS else None
