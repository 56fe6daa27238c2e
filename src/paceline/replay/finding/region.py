"""The region of a function that nobody marked. Until it is replayed, it is as if it were none."""

from collections.abc import Hashable
from typing import Any

from paceline.replay.backends import eviction, pools
from paceline.replay.engine import ENGINE
from paceline.replay.ledger import Entry
from paceline.replay.recording import Recording
from paceline.replay.refusal import Refusal, Where
from paceline.replay.region import Call, Caller, Region
from paceline.replay.signature import Arguments, flatten_call
from paceline.replay.timing import Sample
from paceline.replay.variant import Variant

_ACCUMULATES = Refusal("calls backward; @paceline.replay makes a region of a whole step")


class FoundRegion(Region):
    """`encloses` says that it calls other regions."""

    def __init__(self, entry: Entry, home: Where | None, is_timed: bool, encloses: bool) -> None:
        super().__init__(entry, home, is_timed)
        self._encloses = encloses
        self._inner: list[Entry] = []  # a call for each, in the last recording
        self._needs_many_ops = True
        # The survey has seen a call. Each further one would set up the regions inside for nothing.
        self._tracks.has_seen_a_call = encloses

    def has_variants(self) -> bool:
        return bool(self._tracks.variants())

    def is_in_debt(self) -> bool:
        return self._is_timed and self._tracks.debt > 0

    def as_written(self, caller: Caller, try_children: bool) -> Any:
        return caller.bare()

    def _flatten(self, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return flatten_call(args, kwargs, knows_parameters=True)

    def _unmatched(self, call: Call, is_warming: bool) -> Any:
        return call.caller.bare()

    def _watch(
        self, caller: Caller, arguments: Arguments, changing: frozenset[Hashable]
    ) -> tuple[Any, Recording | Refusal]:
        if self._encloses:  # it needs the memory that their graphs hold
            eviction.make_way(pools.LARGE)
        result, made = super()._watch(caller, arguments, changing)
        self._inner = ENGINE.inner_entries
        return result, _ACCUMULATES if isinstance(made, Recording) and made.accumulates else made

    def _replay(
        self, call: Call, variant: Variant, inputs: list[Any], sample: Sample | None
    ) -> Any:
        result = super()._replay(call, variant, inputs, sample)
        for entry in self._inner:
            ENGINE.count_call()
            entry.calls += 1
            entry.replayed += 1
            entry.backend = self.entry.backend
        return result
