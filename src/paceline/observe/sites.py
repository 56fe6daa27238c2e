"""Which line of the user's own code a stack is at."""

import functools
import os
import sys
import sysconfig
import traceback
from types import FrameType

from paceline import tracebacks
from paceline.observe.record import Site

Where = tuple[str, int]  # a `Site` that is quick to make and to hash

PLUMBING, LIBRARY, USERS = range(3)
OWN = os.path.dirname(tracebacks.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LAUNCHERS = sysconfig.get_path("scripts") + os.sep
_FRAMEWORKS = frozenset(
    """torch keras numpy lightning pytorch_lightning lightning_fabric lightning_utilities
    accelerate tqdm click IPython ipykernel""".split()
)
_DEEPEST = 96


@functools.lru_cache(maxsize=8192)
def standing(filename: str) -> int:
    """Whose file this is. A library's line is blamed only if none is the user's."""
    if filename.startswith((OWN, _LAUNCHERS, "<frozen", "<eval_with_key")):
        return PLUMBING
    if filename == "<string>":  # what a dataclass or `exec` made, unless Python was given -c
        return USERS if sys.argv[:1] == ["-c"] else PLUMBING
    if any(filename.startswith(folder) for folder in _folders(_FRAMEWORKS)):
        return PLUMBING
    if "-packages" + os.sep in filename:
        return USERS if filename.startswith(_main_package()) else LIBRARY
    return PLUMBING if filename.startswith(_STANDARD) else USERS


def _folders(packages: frozenset[str]) -> list[str]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    return [os.path.dirname(file) + os.sep for file in files if file and "__init__" in file]


def _main_package() -> tuple[str, ...]:
    """An installed package that was started with -m is the user's."""
    name = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
    return tuple(_folders(frozenset([name.partition(".")[0]])))


def users_frame(frame: FrameType | None) -> FrameType | None:
    library = None
    while frame is not None:
        whose = standing(frame.f_code.co_filename)
        if whose == USERS:
            return frame
        if whose == LIBRARY and library is None:
            library = frame
        frame = frame.f_back
    return library


def of(frame: FrameType | None) -> Where | None:
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno or 0)


def here() -> Where | None:
    return of(users_frame(sys._getframe(1)))


def is_within(module: str) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return any(frame.f_globals.get("__name__") == module for frame in frames)


def path() -> tuple[Where, ...]:
    """The user's lines on this thread's stack, innermost first."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEEPEST):
        if frame is None:
            break
        if standing(frame.f_code.co_filename) == USERS:
            lines.append((frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    if not lines and (fallback := here()) is not None:
        lines.append(fallback)
    return tuple(lines)


@functools.lru_cache(maxsize=8192)
def site(where: Where | None) -> Site | None:
    return None if where is None else Site(*where)
