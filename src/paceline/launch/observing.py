"""Start observing once the script has imported torch.

Every Python process under `paceline doctor` loads this at start-up, so it imports next to nothing.
"""

from __future__ import annotations

import atexit
import os
import sys
from time import perf_counter

from paceline import tracebacks
from paceline.launch import keras_backend
from paceline.launch.shadowing import OwnImports
from paceline.launch.watcher import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from paceline.observe.probes.install import Installation

HANDOVER = "_PACELINE_DOCTOR"  # it stays set, for ranks and workers
_MODULES = ("torch", "keras", "paceline.replay.engine")


class Activation:
    def __init__(self, folder: str, limit: int | None, sizes: bool = False) -> None:
        """`sizes` adds what `paceline plan` measures."""
        self.installation: Installation | None = None
        self._sizes = sizes
        self._folder, self._limit, self._began = folder, limit, perf_counter()
        self._watcher = ImportWatcher(_MODULES, self._after_import)

    def start(self) -> None:
        _active.add(self)
        if self._sizes:  # before any of the script's handlers, so it runs after them all
            atexit.register(self._at_exit)
        self._watcher.start()
        self._after_import()

    def stop(self) -> None:
        _active.discard(self)
        self._watcher.stop()
        if self.installation is not None:
            self.installation.remove()

    def _at_exit(self) -> None:
        if self.installation is not None:
            self.installation.after_exit_handlers()

    def _note_backend(self, name: str) -> None:
        if self in _active:
            with OwnImports():
                from paceline.observe import spool

            note = f"Keras ran on {name}, which is not observed; set KERAS_BACKEND=torch"
            spool.report_problem(self._folder, note)

    def _after_import(self) -> None:
        """This runs inside the script's `import` statement, which must not fail because of it."""
        if self._watcher.is_imported("keras"):
            keras_backend.check(self._note_backend)
        if not self._watcher.is_imported("torch"):
            return
        try:
            with OwnImports():
                from paceline.observe.probes.install import Installation

                if self.installation is None:
                    self.installation = Installation(
                        self._folder, self._limit, self._began, self._sizes
                    )
                for module in filter(self._watcher.is_imported, _MODULES):
                    self.installation.cover(module)
            tracebacks.rewrap_hooks()
        except Exception as error:
            if tracebacks.show_everything():
                raise
            self.stop()
            with OwnImports():
                from paceline.observe import spool

            version = getattr(sys.modules["torch"], "__version__", "unknown")
            spool.report_problem(self._folder, f"torch {version} could not be observed: {error!r}")


_active: set[Activation] = set()


def is_active() -> bool:
    return bool(_active)


def encode(folder: str, limit: int | None, sizes: bool) -> str:
    return f"{limit or 0}:{sizes:d}:{folder}"


def start_from_environment() -> None:
    limit, sizes, folder = os.environ[HANDOVER].split(":", 2)
    if os.path.isdir(folder):  # a process may outlive its doctor
        tracebacks.wrap_hooks()
        Activation(folder, int(limit) or None, sizes == "1").start()
