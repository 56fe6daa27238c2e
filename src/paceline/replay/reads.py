"""Check a recorded call's reads of Python state, of which a large model makes a hundred thousand.

No Python runs for each one. Most are in dictionaries whose stamps show that they have not changed,
or in fields that still point at the same objects. The rest are made again by C loops.
"""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from paceline.replay import kinds, places, pointers, stamps
from paceline.replay.trace.state import Read

Difference = tuple[Read, Any]  # with the value that is there now
_FEW = 256  # reads, for which stamps would save nothing
_MOST_HABITS = 8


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


class _Stamped:
    """Reads by their holder and the offset of its stamp."""

    def __init__(self, groups: dict[tuple[int, int], list[Read]]) -> None:
        self._groups = list(groups.values())
        self._stamps = stamps.Stamps([(g[0].place.args[0], at) for (_, at), g in groups.items()])
        self._habits: dict[tuple[int, ...], _Bulk | None] = {}  # by the stamps that had changed

    def differences(self) -> list[Difference]:
        changed, now = self._stamps.changed()
        if not changed:
            return []
        if not (found := self._again(tuple(changed))):
            self._stamps.accept(now)
        return found

    def _again(self, changed: tuple[int, ...]) -> list[Difference]:
        """A call that stores attributes, as spectral norm does, changes the same ones each time."""
        reads = (read for index in changed for read in self._groups[index])
        if changed not in self._habits:
            if len(self._habits) >= _MOST_HABITS:
                self._habits.clear()
            self._habits[changed] = None
            return _one_by_one(reads)
        bulk = self._habits[changed] = self._habits[changed] or _Bulk(list(reads), False)
        return bulk.differences()


class _Pointed:
    """Reads with the offset of a word in their holder, and what it must contain."""

    def __init__(self, reads: list[tuple[Read, int, int]]) -> None:
        self._reads = [read for read, _, _ in reads]
        self._stamps = stamps.Stamps([(read.place.args[0], at) for read, at, _ in reads])
        # Never any others: an equal object could die, and another take its address.
        self._stamps.accept(np.array([content for _, _, content in reads], dtype=np.uint64))

    def differences(self) -> list[Difference]:
        return _one_by_one(map(self._reads.__getitem__, self._stamps.changed()[0]))


def _one_by_one(reads: Iterable[Read]) -> list[Difference]:
    return [
        (read, value)
        for read in reads
        if (value := read.place.get(*read.place.args)) is not read.value
        if not kinds.same(value, read.value)
    ]


class Reads:
    def __init__(self, reads: list[Read]) -> None:
        stamped: dict[tuple[int, int], list[Read]] = collections.defaultdict(list)
        pointed: list[tuple[Read, int, int]] = []
        others: dict[bool, list[Read]] = collections.defaultdict(list)
        use_stamps = len(reads) > _FEW and stamps.available()
        for read in reads:
            if use_stamps and (offset := _stamp_offset(read.place)) is not None:
                stamped[id(read.place.args[0]), offset].append(read)
            elif use_stamps and (word := pointers.word_of(read)) is not None:
                pointed.append((read, *word))
            else:
                others[read.place.get in places.BY_VALUE].append(read)
        self._parts: list[_Bulk | _Pointed | _Stamped] = [
            *(_Bulk(others[by_value], by_value) for by_value in sorted(others)),
            *([_Pointed(pointed)] if pointed else []),
            *([_Stamped(stamped)] if stamped else []),
        ]

    def differences(self) -> list[Difference]:
        return [difference for part in self._parts for difference in part.differences()]
