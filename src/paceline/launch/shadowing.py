"""Keep Paceline's imports apart from the script's files of the same name."""

from __future__ import annotations

import os
import sys
from _frozen_importlib_external import PathFinder  # importlib.machinery would load `warnings`
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_NEEDED = sys.stdlib_module_names | {"click", "markdown_it", "mdurl", "pygments", "rich"}
# Those try these and do without them: `copy` looks for Jython's `org`, and Rich for attrs.
_OPTIONAL = {"attr", "org"}
_STDLIB = os.path.dirname(os.__file__)


class OwnImports:
    """Inside this block, this thread gets the real standard library, click and Rich.

    A script's own `statistics.py` is not run by accident, and is set aside if already imported.
    After the block, `import statistics` gives the script's file, as it would have without it.
    """

    def __enter__(self) -> None:
        self._thread = get_ident()
        self._overruled: set[str] = set()
        self._set_aside = _remove_modules({name for name in _NEEDED if _holds_impostor(name)})
        position = sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0
        sys.meta_path.insert(position, self)

    def __exit__(self, *_: object) -> None:
        # A new list, because another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _remove_modules(self._overruled)
        sys.modules.update(self._set_aside)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if get_ident() != self._thread:
            return None
        if name in _OPTIONAL:
            found = PathFinder.find_spec(name)
            if found is not None and found.origin and not _is_installed(found.origin):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name not in _NEEDED:
            return None
        real, scripts = _find_real(name), PathFinder.find_spec(name)
        if real is not None and scripts is not None and real.origin != scripts.origin:
            self._overruled.add(name)
        return real


def _is_installed(path: str) -> bool:
    parts = path.split(os.sep)
    in_stdlib = (path + os.sep).startswith(_STDLIB + os.sep)
    return in_stdlib or not {"site-packages", "dist-packages", "lib-dynload"}.isdisjoint(parts)


def _find_real(name: str) -> ModuleSpec | None:
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    # The script's folder is at the front of sys.path, so the rest is searched from the back.
    return PathFinder.find_spec(name, [*filter(_is_installed, entries), *reversed(entries)])


def _holds_impostor(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    if not isinstance(file, str) or _is_installed(file):
        return False
    real = _find_real(name)
    return real is not None and real.origin != file


def _remove_modules(packages: set[str]) -> dict[str, ModuleType]:
    if not packages:
        return {}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
