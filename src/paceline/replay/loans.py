"""Objects that are made anew for each call, and whose maker answers for them in place of guards."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from paceline.replay import kinds
from paceline.replay.trace.state import Read, State

_PLAIN = (dict.get, len, tuple, type, vars)  # getters that no device or mode can sway


@dataclass(frozen=True)
class Loans:
    """The sets hold identities. `objects` includes those of the `tensors`."""

    tensors: Sequence[Tensor | None] = ()  # the maker has to supply these inputs at each replay
    objects: frozenset[int] = frozenset()
    scratch: frozenset[int] = frozenset()  # lasting dictionaries, put back as they were after it
    # By token, what recordings that are always checked just before this one have read.
    guarded: dict[Hashable, Any] = field(default_factory=dict)

    def positions(self, state: State) -> dict[int, int]:
        """The index among `tensors` of each input that is one of them."""
        found = ((None if t is None else state.inputs.position(t)) for t in self.tensors)
        return {position: index for index, position in enumerate(found) if position is not None}

    def drop_writes(self, state: State) -> bool:
        """Forget what the call stored where nothing lasts, and say if there was any."""
        passing = self.objects | self.scratch
        dropped = [token for token, (to, _) in state.writes.items() if id(to.holder) in passing]
        for token in dropped:
            del state.writes[token]
        for identity in self.objects:
            state.external.pop(identity, None)
        return bool(dropped)

    def drop_reads(self, state: State, positions: dict[int, int]) -> None:
        if not self.objects:
            return
        sources = state.inputs.sources
        state.reads = {t: read for t, read in state.reads.items() if self._needs_guard(t, read)}
        self.guarded.update(
            (token, read.value) for token, read in state.reads.items() if read.place.get in _PLAIN
        )
        sources.fixed = [position for position in sources.fixed if position not in positions]
        for position in positions:
            del sources.known[position]
            state.inputs.items[position] = None

    def _needs_guard(self, token: Hashable, read: Read) -> bool:
        if id(read.value) in self.objects or id(read.place.args[0]) in self.objects:
            return False
        return token not in self.guarded or not kinds.same(self.guarded[token], read.value)
