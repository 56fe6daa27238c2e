"""Objects that are made anew for each call, and whose maker answers for them in place of guards."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from paceline.replay.trace.state import State


@dataclass(frozen=True)
class Loans:
    """The sets hold identities. `objects` includes those of the `tensors`."""

    tensors: Sequence[Tensor | None] = ()  # the maker has to supply these inputs at each replay
    objects: frozenset[int] = frozenset()
    scratch: frozenset[int] = frozenset()  # lasting dictionaries, put back as they were after it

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
        objects, sources = self.objects, state.inputs.sources
        state.reads = {
            token: read
            for token, read in state.reads.items()
            if id(read.value) not in objects and id(read.place.args[0]) not in objects
        }
        sources.fixed = [position for position in sources.fixed if position not in positions]
        for position in positions:
            del sources.known[position]
            state.inputs.items[position] = None
