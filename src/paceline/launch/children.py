"""Have the Python processes that a script starts load Paceline, in case they become ranks.

They see the environment that they were given, and run as written unless they join a process group.
"""

from __future__ import annotations

import marshal
import os
import sys

from paceline import tracebacks
from paceline.launch import booting
from paceline.launch.shadowing import OwnImports
from paceline.launch.watcher import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

HANDOVER = "_PACELINE_CHILD"
_DEAF = {"-E", "-I", "-S"}  # with these, Python would not load it
_PRELUDE = """import sys
sys.path.insert(0, root)
try:
    import paceline
finally:
    del sys.path[0]
from paceline.launch.activation import wait_to_be_a_rank
wait_to_be_a_rank(*message)"""

_message: Any = None
_originals: dict[str, tuple[Any, str, Any, Any]] = {}  # by module: owner, name, theirs and ours


def follow(message: Any) -> None:
    """From now on, children get `message`. It must be something that `marshal` takes."""
    global _message
    _message = message
    _watcher.start()
    _patch_what_is_imported()


def let_go() -> None:
    global _message
    _message = None
    _watcher.stop()
    while _originals:
        owner, name, theirs, ours = _originals.popitem()[1]
        if getattr(owner, name) is ours:
            setattr(owner, name, theirs)


def _patch_what_is_imported() -> None:
    for module, (holder, name, stand_in) in _STARTERS.items():
        if module not in _originals and _watcher.is_imported(module):
            owner = getattr(sys.modules[module], holder, None) if holder else sys.modules[module]
            theirs = getattr(owner, name, None) if owner else None  # it may be the script's file
            if theirs is not None:
                _originals[module] = owner, name, theirs, _wrapping(theirs, stand_in)
                setattr(owner, name, _originals[module][3])
    if len(_originals) == len(_STARTERS):
        _watcher.stop()


def _wrapping(original: Any, stand_in: Callable[..., Any]) -> Any:
    def start(*args: Any, **kwargs: Any) -> Any:
        try:
            if _message is None:
                return original(*args, **kwargs)
            return stand_in(original, *args, **kwargs)
        except BaseException as error:
            tracebacks.strip(error)
            raise

    # Importing functools would hide a file of the script's by that name.
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(start, name, getattr(original, name, ""))
    vars(start).update(__wrapped__=original)
    return start


def _popen(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As Lightning and torchrun start their ranks."""
    command = args[1] if len(args) == 2 else kwargs.get("args")
    try:
        if _would_load_paceline(command, kwargs):
            kwargs["env"] = _with_handover(kwargs.get("env"))
    except (AttributeError, OSError, TypeError, ValueError):
        pass  # bad arguments are Popen's to report
    return original(*args, **kwargs)


def _would_load_paceline(command: Any, options: dict[str, Any]) -> bool:
    if type(command) not in (list, tuple) or options.get("shell") or options.get("executable"):
        return False
    words = [os.fsdecode(word) for word in command]
    if not words or not _DEAF.isdisjoint(booting.interpreter_options(words)):
        return False
    start = os.fsdecode(options.get("cwd") or "")
    folders = [""] if os.path.dirname(words[0]) else os.get_exec_path(options.get("env"))
    for path in (os.path.abspath(os.path.join(start, folder, words[0])) for folder in folders):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            # A link to this Python from another folder is another virtual environment.
            is_beside = os.path.dirname(path) == os.path.dirname(sys.executable)
            return is_beside and os.path.samefile(path, sys.executable)
    return False


def _with_handover(given: Any) -> dict[str, str]:
    pairs = (_inherited() if given is None else given).items()
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}
    path = environment.get("PYTHONPATH")
    handover = marshal.dumps((_message, {"PYTHONPATH": path})).hex()
    return {**environment, "PYTHONPATH": booting.path_before(path), HANDOVER: handover}


def _inherited() -> Any:
    """A child gets C's environment. `os.environ` misses what `putenv` and C libraries have set."""
    if sys.platform != "linux":
        return os.environ
    try:
        with OwnImports():
            import ctypes
    except ImportError:
        return os.environ
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    variables: dict[bytes, bytes] = {}
    at = 0
    while entries and (entry := entries[at]) is not None:
        name, _, value = entry.partition(b"=")
        variables.setdefault(name, value)
        at += 1
    return variables


def _preparation_data(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A worker of `spawn` or `forkserver` unpickles this first, and ignores the extra key."""
    return {**original(*args, **kwargs), HANDOVER: _Prelude()}


class _Prelude:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_PRELUDE, {"root": booting.ROOT, "message": _message})


_STARTERS = {
    "subprocess": ("Popen", "__init__", _popen),
    "multiprocessing.spawn": ("", "get_preparation_data", _preparation_data),
}
_watcher = ImportWatcher(tuple(_STARTERS), _patch_what_is_imported)
