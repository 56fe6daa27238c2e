"""The time that tuning may take, and what the user is told while it does."""

import contextlib
import sys
import time
from collections.abc import Iterator

from paceline.replay import compat, settings, signals

_QUIET_SECONDS = 5.0  # between two lines of progress

_spent = 0.0
_begun: float | None = None
_last_line = -_QUIET_SECONDS
_said: set[str] = set()


def reset() -> None:
    global _spent, _last_line
    _spent, _last_line = 0.0, -_QUIET_SECONDS
    _said.clear()


def total() -> float:
    return settings.active.tune or 0.0


def spent() -> float:
    return _spent + (0.0 if _begun is None else time.perf_counter() - _begun)


def left() -> float:
    return total() - spent()


def is_being_spent() -> bool:
    return _begun is not None


@contextlib.contextmanager
def spending() -> Iterator[None]:
    global _spent, _begun
    _begun = time.perf_counter()
    try:
        yield
    finally:
        _spent, _begun = spent(), None


def progress(text: str) -> None:
    global _last_line
    signals.allow_ctrl_c()
    if spent() - _last_line >= _QUIET_SECONDS:
        _last_line = spent()
        _say(f"tuning: {text} ({spent():.0f} of {total():g} s)")


def say_once(topic: str, text: str) -> None:
    if topic not in _said:
        _said.add(topic)
        _say(f"tuning: {text}")


def _say(text: str) -> None:
    if compat.is_first_rank():
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            print(f"paceline: {text}", file=sys.stderr, flush=True)
