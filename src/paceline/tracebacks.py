"""Take Paceline's frames out of tracebacks, leaving what plain Python would have shown."""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
_GROUP = getattr(builtins, "BaseExceptionGroup", ())

_wrappers: list[Callable[..., Any]] = []


def show_everything() -> bool:
    """Whether to keep Paceline's frames, for finding a fault in Paceline itself."""
    return os.environ.get("PACELINE_TRACEBACK") == "full"


def strip(error: BaseException) -> None:
    """Edit the tracebacks of an exception, its causes and its group members, in place.

    From Python 3.11, a bare `raise` after this does not put the handler's own frame back.
    """
    if show_everything():
        return
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        BaseException.with_traceback(current, _without_own_frames(current.__traceback__))
        pending += [current.__cause__, current.__context__]
        if isinstance(current, _GROUP):
            pending += current.exceptions  # type: ignore[attr-defined]


def wrap_hooks() -> None:
    """Strip uncaught exceptions. A script's own hook often ends by calling `__excepthook__`."""
    untouched = sys.excepthook is sys.__excepthook__
    sys.__excepthook__ = _stripping(sys.__excepthook__)  # type: ignore[misc]
    sys.excepthook = sys.__excepthook__ if untouched else _stripping(sys.excepthook)


def rewrap_hooks() -> None:
    """After `wrap_hooks`, cover a hook that the script has set since, and threads."""
    if not _wrappers:
        return
    if sys.excepthook not in _wrappers:
        sys.excepthook = _stripping(sys.excepthook)
    threading: Any = sys.modules.get("threading")
    if threading is not None and threading.excepthook not in _wrappers:
        untouched = threading.excepthook is threading.__excepthook__
        threading.excepthook = _stripping_in_threads(threading.excepthook)
        if untouched:
            threading.__excepthook__ = threading.excepthook


def _stripping(hook: Callable[..., Any]) -> Callable[..., Any]:
    def excepthook(kind: Any, error: Any, traceback: TracebackType | None) -> Any:
        if isinstance(error, BaseException):
            strip(error)
        return hook(kind, error, traceback)

    _wrappers.append(excepthook)
    return excepthook


def _stripping_in_threads(hook: Callable[..., Any]) -> Callable[..., Any]:
    def excepthook(arguments: Any) -> Any:
        if arguments.exc_value is not None:
            strip(arguments.exc_value)
        return hook(arguments)

    _wrappers.append(excepthook)
    return excepthook


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback is not None:
        if not _file(traceback).startswith(_PACKAGE):
            kept.append(traceback)
        else:
            # Python hides importlib's frames, unless one of the import watcher's is among them.
            while kept and _file(kept[-1]).startswith("<frozen importlib"):
                kept.pop()
        traceback = traceback.tb_next
    following = None
    for entry in reversed(kept):
        entry.tb_next = following
        following = entry
    return following


def _file(traceback: TracebackType) -> str:
    return traceback.tb_frame.f_code.co_filename
