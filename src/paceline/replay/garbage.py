"""Hold Python's garbage collector off."""

import contextlib
import gc
from collections.abc import Iterator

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
