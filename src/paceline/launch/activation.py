"""Turn replay on and off. Torch is patched once the script has imported it, never before."""

from __future__ import annotations

import os
import sys

from paceline import tracebacks
from paceline.launch import children, gathering, keras_backend
from paceline.launch.shadowing import OwnImports
from paceline.launch.watcher import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Options = tuple[str, frozenset[str], int | None, float | None]  # the fields of `Settings`

# What `enable()` starts from. `paceline run` puts its options here.
defaults: Options = ("auto", frozenset(), None, None)

_wanted: Options | None = None
_installed: Options | None = None
_keras_installed = False
_awake_in: int | None = None  # the process in which it is on, and not just waiting to be


def turn_on(options: Options) -> None:
    global _awake_in
    _awake_in = os.getpid()
    _want(options)
    _patch_what_is_imported()


def wait_to_be_a_rank(options: Options, home: gathering.Home | None) -> None:
    """In a process that the script started: turn on if it joins a process group."""
    global defaults
    defaults = options
    gathering.settle(home)
    _want(options)
    _guarded(_patch_what_is_imported)  # a fork server may have imported torch


def _want(options: Options) -> None:
    global _wanted, _installed
    _wanted, _installed = options, None
    children.follow((options, gathering.home))
    _watcher.start()


def _on_group(group: Any) -> None:
    if group is None or _wanted is None:
        return
    gathering.joined(group.rank())
    # A fork of a process that has used CUDA must not touch its graphs, even to free them.
    if _awake_in != os.getpid() and not sys.modules["paceline.replay.compat"].is_bad_fork():
        if _awake_in is None:
            tracebacks.wrap_hooks()
        options = _wanted
        _guarded(lambda: turn_on(options))


def turn_off() -> None:
    global _wanted, _installed, _keras_installed
    _wanted, _installed, _keras_installed = None, None, False
    _watcher.stop()
    children.let_go()
    if membership := sys.modules.get("paceline.parallel.ranks.membership"):
        membership.forget(_on_group)
    for name in ("paceline.parallel.patch", "paceline.replay.patch"):
        if patch := sys.modules.get(name):
            patch.uninstall()


def _patch_what_is_imported() -> None:
    global _installed, _keras_installed
    if _awake_in is not None and _watcher.is_imported("keras"):
        keras_backend.check()
    if _wanted is None or not _watcher.is_imported("torch"):
        return
    with OwnImports():
        from paceline.parallel.ranks import membership

    membership.listen(_on_group)
    if _awake_in != os.getpid():
        return
    with OwnImports():
        from paceline.parallel import patch as parallel
        from paceline.replay import patch
        from paceline.replay.settings import Settings

        if _installed != _wanted:
            parallel.uninstall()  # it wraps one of replay's patches
            patch.install(Settings(*_wanted))
            parallel.install(Settings(*_wanted))
            _installed = _wanted
        if not _keras_installed and _watcher.is_imported("keras"):
            patch.install_keras()
            _keras_installed = True
    if _keras_installed:
        _watcher.stop()
    tracebacks.rewrap_hooks()


def _guarded(start: Callable[[], None]) -> None:
    """This runs inside the script's `import`, say, which must not fail because of it."""
    try:
        start()
    except Exception as error:
        if tracebacks.show_everything():
            raise
        turn_off()
        print(f"paceline: replay is off, since it could not start: {error!r}", file=sys.stderr)


_watcher = ImportWatcher(("torch", "keras"), lambda: _guarded(_patch_what_is_imported))
