"""Stand between Python and the script's signal handlers, which `signal` still shows as its own."""

import contextlib
import ctypes
import importlib
import os
import signal
from collections.abc import Iterator
from types import FrameType
from typing import Any

from paceline.replay import compat, recording, signals
from paceline.replay.patches import Patches
from paceline.replay.refusal import Refusal

# `signal`'s functions look these up at each call, so `from signal import signal` is covered too.
_native: Any = importlib.import_module("_signal")
_set, _get = _native.signal, _native.getsignal
_ACTION_BYTES = 512  # more than any system's `struct sigaction`


class _Relay:
    def __init__(self, handler: signals.Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> object:
        return signals.receive(self.handler, number, frame)


compat.hide_from_compiler(_Relay.__call__, callees=True)
signals.deaf(compat.RELEASE_STORAGE_ID)


def install(patches: Patches) -> None:
    patches.replace(_native, "signal", _set_handler)
    patches.replace(_native, "getsignal", _get_handler)
    _exchange_all(_relayed)
    patches.callback(_exchange_all, _scripts)


def _set_handler(number: int, handler: Any, /) -> Any:
    recording.interrupt(lambda: Refusal("sets a signal handler"))
    return _scripts(_set(number, _relayed(handler)))


def _get_handler(number: int, /) -> Any:
    recording.interrupt(lambda: Refusal("looks up a signal handler"))
    return _scripts(_get(number))


def _relayed(handler: Any) -> Any:
    return _Relay(_scripts(handler)) if callable(handler) else handler


def _scripts(handler: Any) -> Any:
    return handler.handler if type(handler) is _Relay else handler


def _exchange_all(change: Any) -> None:
    if signals.is_main_thread():  # no other may, or runs handlers
        for number in map(int, signal.valid_signals()):
            if callable(handler := _get(number)):
                with _same_action(number):
                    _set(number, change(handler))


@contextlib.contextmanager
def _same_action(number: int) -> Iterator[None]:
    """Setting a handler would undo `siginterrupt`, and any that native code has put before it."""
    if os.name != "posix":
        yield
        return
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_ACTION_BYTES)
    is_known = sigaction(number, None, action) == 0
    yield
    if is_known:
        sigaction(number, action, None)
