"""Replace attributes of torch's classes and modules, and put them back later."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.optim import Optimizer

from paceline.replay.kinds import MISSING

Function = Callable[..., Any]


class Patches(contextlib.ExitStack):
    """`close` undoes them, the latest first."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        original = vars(owner).get(name, MISSING)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # someone has wrapped ours, which now does nothing
            if original is MISSING:  # it was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.callback(restore)

    def wrap_steps(self, wrap: Callable[[Function], Function]) -> None:
        """Wrap the `step` of every optimizer class, present and future.

        Torch wraps each class's `step` once, to run hooks. Ours goes inside that wrapper.
        """
        add_hooks = Optimizer.profile_hook_step

        def add_both(step: Function) -> Function:
            hooked = add_hooks(step)
            self._wrap_inside(hooked, wrap)
            return hooked

        self.replace(Optimizer, "profile_hook_step", staticmethod(add_both))
        for cls in set(_subclasses(Optimizer)):
            if getattr(vars(cls).get("step"), "hooked", False):
                # `torch.compile` puts a wrapper of its own around some, which copies that mark.
                self._wrap_inside(inspect.unwrap(vars(cls)["step"], stop=_runs_hooks), wrap)

    def _wrap_inside(self, hooked: Any, wrap: Callable[[Function], Function]) -> None:
        # A scheduler holds on to torch's wrapper, so it is changed in place and not replaced.
        cells: dict[str, CellType] = dict(
            zip(hooked.__code__.co_freevars, hooked.__closure__ or (), strict=True)
        )
        if (cell := cells.get("func")) is None:
            return
        original = cell.cell_contents
        value = cell.cell_contents = wrap(original)

        def restore() -> None:
            if cell.cell_contents is value:
                cell.cell_contents = original

        self.callback(restore)


def _runs_hooks(step: Any) -> bool:
    """Torch's wrapper keeps the class's own `step` in a variable of that name."""
    return "func" in getattr(getattr(step, "__code__", None), "co_freevars", ())


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
