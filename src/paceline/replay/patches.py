"""Replace attributes of torch's classes and modules, and put them back later."""

import contextlib
from typing import Any

from paceline.replay.kinds import MISSING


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
