"""Tell which of many dictionaries may have changed, without visiting each in Python."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from paceline.replay import stamps

_VALUES = operator.methodcaller("values")


class Watch:
    def __init__(self, dictionaries: Sequence[dict[Any, Any]]) -> None:
        # An OrderedDict can be reordered without a new stamp.
        has_stamp = [type(each) is dict and stamps.available() for each in dictionaries]
        self._stamped = [index for index, flag in enumerate(has_stamp) if flag]
        self._others = [index for index, flag in enumerate(has_stamp) if not flag]
        words = [(dictionaries[index], stamps.VERSION_OFFSET) for index in self._stamped]
        self._stamps = stamps.Stamps(words) if words else None
        self._compared = [dictionaries[index] for index in self._others]
        self._sizes: list[int] = []
        self._items: list[Any] = []
        self.changes()

    def changes(self) -> list[int]:
        """The positions of all that have changed since the last time, and perhaps of more."""
        changed = []
        if self._stamps is not None:
            indices, now = self._stamps.changed()
            self._stamps.accept(now)
            changed = [self._stamped[index] for index in indices]
        sizes = list(map(len, self._compared))
        items = [*_joined(self._compared), *_joined(map(_VALUES, self._compared))]
        if sizes != self._sizes or not all(map(operator.is_, items, self._items)):
            changed += self._differing(sizes, items)
        self._sizes, self._items = sizes, items
        return changed

    def _differing(self, sizes: list[int], items: list[Any]) -> list[int]:
        if sizes != self._sizes:
            return self._others
        owners = list(_joined(map(itertools.repeat, self._others, sizes))) * 2
        return list(set(itertools.compress(owners, map(operator.is_not, items, self._items))))


def _joined(parts: Iterable[Iterable[Any]]) -> Iterable[Any]:
    return itertools.chain.from_iterable(parts)
