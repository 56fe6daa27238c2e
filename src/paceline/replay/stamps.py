"""Tell, for thousands of dictionaries at once, which may have changed.

Up to 3.12, CPython gives a dictionary a new version number whenever it changes. NumPy gathers those
words from memory far faster than Python could visit the dictionaries. `available` proves the layout
first; without it, guards simply read every item.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.replay.trace import frames
from paceline.replay.trace.frames import WORD, word_at

VERSION_OFFSET = 24  # PyDictObject.ma_version_tag
TYPE_OFFSET = 8  # PyObject.ob_type


def word(obj: Any, offset: int) -> int:
    return word_at(id(obj) + offset)


class Words:
    """The words at an array of addresses. Nothing between them is ever read."""

    def __init__(self, addresses: Any) -> None:
        first = int(addresses.min())
        self._indices = (addresses - first) // WORD
        span: Any = ctypes.c_uint64 * (int(self._indices.max()) + 1)
        self._memory = np.frombuffer(span.from_address(first), dtype=np.uint64)

    def read(self) -> Any:
        return self._memory.take(self._indices)


class Stamps:
    """One word of each of some objects, which this keeps alive."""

    def __init__(self, words: Sequence[tuple[Any, int]]) -> None:
        self._alive = [obj for obj, _ in words]
        self._words = Words(np.array([id(obj) + offset for obj, offset in words], dtype=np.int64))
        self._seen = np.zeros(len(words), dtype=np.uint64)  # so at first all count as changed

    def changed(self) -> tuple[list[int], Any]:
        """The positions whose word differs from the accepted one, and what to `accept`."""
        now = self._words.read()
        return (now != self._seen).nonzero()[0].tolist(), now

    def accept(self, now: Any) -> None:
        self._seen = now

    def __repr__(self) -> str:
        return f"<Stamps of {len(self._alive)} objects>"


@functools.cache
def available() -> bool:
    if sys.version_info >= (3, 13) or not frames.supported():
        return False

    class Plain:
        value = 0

    class Other:
        pass

    probe = Plain()
    stamps = Stamps([(vars(probe), VERSION_OFFSET), (probe, TYPE_OFFSET)])

    def changes() -> list[int]:
        changed, now = stamps.changed()
        stamps.accept(now)
        return changed

    changes()
    for value in range(100):  # often enough for the interpreter to specialise the store
        probe.value = value
        if changes() != [0] or changes():
            return False
    probe.__class__ = Other  # type: ignore[assignment]
    return changes() == [1]
