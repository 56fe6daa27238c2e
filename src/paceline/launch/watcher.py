"""Call back when someone else's import of a module completes, without causing that import."""

from __future__ import annotations

import sys

from paceline import tracebacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatcher:
    """A finder that lets the other finders do the finding, and watches the loading."""

    def __init__(self, names: tuple[str, ...], callback: Callable[[], None]) -> None:
        self._names = names
        self._callback = callback
        self._finding: set[str] = set()
        self._loading: set[str] = set()

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        # A new list, because another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def is_imported(self, name: str) -> bool:
        return sys.modules.get(name) is not None and name not in self._loading

    def find_spec(
        self, name: str, path: Any = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other tools watch imports in the same way, and ask this finder in turn.
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _WatchedLoader(spec.loader, name, self)  # type: ignore[assignment]
        return spec

    def loading(self, name: str) -> None:
        self._loading.add(name)

    def loaded(self, name: str, *, failed: bool) -> None:
        self._loading.discard(name)
        if not failed:
            self._callback()


class _WatchedLoader:
    def __init__(self, loader: Any, name: str, watcher: ImportWatcher) -> None:
        self._loader = loader
        self._name = name
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore
            module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.loading(self._name)
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            self._watcher.loaded(self._name, failed=True)
            tracebacks.strip(error)
            raise
        self._watcher.loaded(self._name, failed=False)
