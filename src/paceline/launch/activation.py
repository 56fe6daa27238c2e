"""Turn replay on and off. Torch is patched once the script has imported it, never before."""

from __future__ import annotations

import sys

from paceline import tracebacks
from paceline.launch.shadowing import OwnImports
from paceline.launch.watcher import ImportWatcher

# What `enable()` starts from. `paceline run` puts its options here.
default_mode = "auto"
default_skip: frozenset[str] = frozenset()
default_replicas: int | None = None

_wanted: tuple[str, frozenset[str], int | None] | None = None
_installed: tuple[str, frozenset[str], int | None] | None = None
_keras_installed = False


def turn_on(mode: str, skip: frozenset[str], replicas: int | None) -> None:
    global _wanted, _installed
    _wanted, _installed = (mode, skip, replicas), None
    _watcher.start()
    _patch_what_is_imported()


def turn_off() -> None:
    global _wanted, _installed, _keras_installed
    _wanted, _installed, _keras_installed = None, None, False
    _watcher.stop()
    for name in ("paceline.parallel.patch", "paceline.replay.patch"):
        if patch := sys.modules.get(name):
            patch.uninstall()


def _patch_what_is_imported() -> None:
    global _installed, _keras_installed
    if _wanted is None or not _watcher.is_imported("torch"):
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


def _after_import() -> None:
    """This runs inside the script's `import` statement, which must not fail because of it."""
    try:
        _patch_what_is_imported()
    except Exception as error:
        if tracebacks.show_everything():
            raise
        turn_off()
        print(f"paceline: replay is off, since it could not start: {error!r}", file=sys.stderr)


_watcher = ImportWatcher(("torch", "keras"), _after_import)
