"""Attach the probes to whatever of torch, Keras and replay has been imported."""

import os
import weakref
from time import perf_counter

from paceline.observe import forking
from paceline.observe.observer import Observer
from paceline.observe.probes.chores import Chores
from paceline.observe.probes.compute import Compute
from paceline.observe.probes.exchange import Exchange
from paceline.observe.probes.loaders import Loaders
from paceline.observe.sizing.observer import SizingCompute, SizingObserver
from paceline.observe.window import OpenWindow
from paceline.replay.patches import Patches


class Installation:
    def __init__(self, folder: str, limit: int | None, began: float, sizes: bool = False) -> None:
        self.observer = (SizingObserver if sizes else Observer)(folder, limit, began)
        self._patches = Patches()
        self._compute = (SizingCompute if sizes else Compute)(self.observer, self._patches)
        self._chores = Chores(self.observer, self._patches)
        self._covered: set[str] = set()
        _installations.add(self)

    def cover(self, module: str) -> None:
        if module in self._covered:
            return
        self._covered.add(module)
        if module == "torch":
            self._compute.install()
            self._chores.install()
            Loaders(self.observer, self._patches).install()
            Exchange(self._compute).install()
        elif module == "keras":
            self._compute.install_keras()
            self._chores.install_keras()
        else:
            self._compute.install_replay()

    def after_exit_handlers(self) -> None:
        if isinstance(self.observer, SizingObserver):
            self.observer.guard(self.observer.try_other_batches)

    def remove(self) -> None:
        self.observer.finish()
        self._patches.close()
        _installations.discard(self)


_installations: weakref.WeakSet[Installation] = weakref.WeakSet()


def _restart_in_child() -> None:
    """It may be a loader's worker or a rank. Either way, the parent's steps are not its own."""
    if OpenWindow.ever_opened:
        forking.skip_inherited_exit_handlers()
    for installation in _installations:
        forking.never_free(installation.observer.waits, installation.observer.laps)
        installation.observer.profiling.abandon()
        installation.observer.timeline.restore_interval()
        installation.observer.restart(perf_counter())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_child)
