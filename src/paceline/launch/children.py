"""Have the Python processes that a script starts load Paceline, in case they become ranks.

They see the environment that they were given, and run as written unless they join a process group.
"""

from __future__ import annotations

import marshal
import os
import sys

from paceline.launch import booting
from paceline.launch.watcher import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

HANDOVER = "_PACELINE_CHILD"
_DEAF = {"-E", "-I", "-S"}  # with these, Python would not load it
_PRELUDE = """import sys
sys.path.insert(0, {!r})
import paceline
del sys.path[0]
from paceline.launch.startup import start_child
start_child({!r})"""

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
    for module, (holder, name, change) in _STARTERS.items():
        if module not in _originals and _watcher.is_imported(module):
            owner = getattr(sys.modules[module], holder, None) if holder else sys.modules[module]
            if (theirs := getattr(owner, name, None)) is not None:  # the script may have its own
                _originals[module] = owner, name, theirs, _changing(theirs, change)
                setattr(owner, name, _originals[module][3])
    if len(_originals) == len(_STARTERS):
        _watcher.stop()


def _changing(original: Any, change: Callable[..., None]) -> Any:
    def start(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        if _message is not None:
            change(given, kwargs)
        return original(*given, **kwargs)

    vars(start).update(__wrapped__=original)
    start.__name__, start.__qualname__ = original.__name__, original.__qualname__
    start.__doc__ = original.__doc__
    return start


def _for_popen(args: list[Any], kwargs: dict[str, Any]) -> None:
    """As Lightning and torchrun start their ranks."""
    command = args[1] if len(args) == 2 else kwargs.get("args")
    if type(command) not in (list, tuple) or kwargs.get("shell") or kwargs.get("executable"):
        return
    words = [os.fsdecode(w) if isinstance(w, bytes | os.PathLike) else w for w in command]
    given = os.environ if (chosen := kwargs.get("env")) is None else chosen
    if not words or not all(type(word) is str for word in (*words, *given)):
        return
    if _is_this_python(words[0], given) and _DEAF.isdisjoint(booting.interpreter_options(words)):
        path = given.get("PYTHONPATH")
        path = path if path is None else os.fsdecode(path)
        handover = marshal.dumps((_message, {"PYTHONPATH": path})).hex()
        kwargs["env"] = {**given, "PYTHONPATH": booting.path_before(path), HANDOVER: handover}


def _is_this_python(program: str, environment: Any) -> bool:
    """Any other name in its folder may be the same one. A link from another is not."""
    folders = [""] if os.path.dirname(program) else os.get_exec_path(environment)
    for path in (os.path.abspath(os.path.join(folder, program)) for folder in folders):
        if os.path.isfile(path):
            is_beside = os.path.dirname(path) == os.path.dirname(sys.executable)
            return is_beside and os.path.samefile(path, sys.executable)
    return False


def _for_multiprocessing(args: list[Any], kwargs: dict[str, Any]) -> None:
    """It starts a worker, or a server that forks them, as `python -c`."""
    words = list(args[1]) if len(args) > 1 and os.fsdecode(args[0]) == sys.executable else []
    at = words.index("-c") + 1 if "-c" in words[:-1] else None
    if at and any(f"multiprocessing.{name} " in words[at] for name in ("spawn", "forkserver")):
        prelude = _PRELUDE.format(booting.ROOT, marshal.dumps(_message).hex())
        words[at] = f"exec({prelude!r}, {{}}); {words[at]}"
        args[1] = words


_STARTERS = {
    "subprocess": ("Popen", "__init__", _for_popen),
    "multiprocessing.util": ("", "spawnv_passfds", _for_multiprocessing),
}
_watcher = ImportWatcher(tuple(_STARTERS), _patch_what_is_imported)
