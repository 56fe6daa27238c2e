"""Keep Python's clean-up from coming at a bad time."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator

from paceline.replay import signals

_MANY_OBJECTS = 50_000


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """A finaliser would look like part of a recorded call, or free a graph during a capture.

    Set-up also makes so many objects that collections would take much of its time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > _MANY_OBJECTS:
                gc.collect(1)  # left to itself, it would walk them once for each young generation
            gc.enable()


def on_death(close: Callable[[int], None], identity: int) -> Callable[[object], None]:
    """A weak reference's callback. As Python ends, the modules that `close` needs may be empty."""
    is_ending = sys.is_finalizing
    return signals.deaf(lambda dead: None if is_ending() else close(identity))
