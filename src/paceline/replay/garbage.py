"""Hold Python's garbage collector off."""

import contextlib
import gc
from collections.abc import Iterator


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
            gc.enable()
