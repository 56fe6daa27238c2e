"""Check a recorded call's reads of Python state, of which a large model makes a hundred thousand.

No Python runs for each one. Most are in dictionaries whose stamps show that they have not changed;
the rest are made again by C loops over prepared lists.
"""

import collections
import itertools
import operator
from typing import Any

from paceline.replay import kinds, places, stamps
from paceline.replay.trace.state import Read

Difference = tuple[Read, Any]  # with the value that is there now
_FEW = 256  # reads, for which stamps would save nothing


class _Bulk:
    def __init__(self, reads: list[Read], by_value: bool) -> None:
        self._reads = sorted(reads, key=lambda read: id(read.place.get))
        self._batch = places.Batch([read.place for read in self._reads])
        self._values = [read.value for read in self._reads]
        self._by_value = by_value

    def differences(self) -> list[Difference]:
        now = self._batch.values()
        if now == self._values if self._by_value else all(map(operator.is_, now, self._values)):
            return []
        differs = operator.ne if self._by_value else operator.is_not
        found = []
        for index in itertools.compress(itertools.count(), map(differs, now, self._values)):
            if not self._by_value and kinds.same(now[index], self._values[index]):
                self._values[index] = now[index]
            else:
                found.append((self._reads[index], now[index]))
        return found


def _stamp_offset(place: places.Place) -> int | None:
    """Where in its holder a word is that changes whenever this place does, if one is."""
    get, holder = place.get, place.args[0]
    if get is dict.get:
        return stamps.VERSION_OFFSET
    if get is type:
        return stamps.TYPE_OFFSET
    if get is len and type(holder) in kinds.MAPPINGS:
        return stamps.VERSION_OFFSET
    # An OrderedDict can be reordered without a new version.
    return stamps.VERSION_OFFSET if get is tuple and type(holder) is dict else None


class Reads:
    def __init__(self, reads: list[Read]) -> None:
        stamped: dict[tuple[int, int], list[Read]] = collections.defaultdict(list)
        others: list[Read] = []
        use_stamps = len(reads) > _FEW and stamps.available()
        for read in reads:
            offset = _stamp_offset(read.place) if use_stamps else None
            (others if offset is None else stamped[id(read.place.args[0]), offset]).append(read)
        self._bulks = [
            _Bulk([read for read in others if (read.place.get in places.BY_VALUE) == flag], flag)
            for flag in (False, True)
        ]
        self._groups = list(stamped.values())
        words = [(group[0].place.args[0], offset) for (_, offset), group in stamped.items()]
        self._stamps = stamps.Stamps(words) if words else None

    def differences(self) -> list[Difference]:
        found = [difference for bulk in self._bulks for difference in bulk.differences()]
        if self._stamps is not None:
            changed, now = self._stamps.changed()
            before = len(found)
            for index in changed:
                for read in self._groups[index]:
                    value = read.place.get(*read.place.args)
                    if value is not read.value and not kinds.same(value, read.value):
                        found.append((read, value))
            if len(found) == before:
                self._stamps.accept(now)
        return found
