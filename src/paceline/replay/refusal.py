"""Why a call runs as written, and which line of the user's code is to blame."""

import functools
import os
import sys
import sysconfig
from types import FrameType

from paceline import tracebacks

Where = tuple[str, int]

_PACKAGE = os.path.dirname(tracebacks.__file__)
# What may run inside a recorded call, and is no part of it.
OWN_CODE = (
    *(os.path.join(_PACKAGE, name, "") for name in ("replay", "parallel", "observe")),
    tracebacks.__file__,
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORKS = ("torch", "keras", "numpy", "optree")
_LONGEST_LINE = 160
INTERRUPTED = "was interrupted by a signal handler"


class Refusal(Exception):
    """Raised inside Paceline only. `reason` is a verb phrase whose subject is the region."""

    def __init__(self, reason: str, where: Where | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.where = where

    def detached(self) -> "Refusal":
        """A copy to keep: a traceback would keep the script's tensors alive."""
        return Refusal(self.reason, self.where)


def internal(error: BaseException) -> Refusal:
    """A fault of ours must cost the user speed and nothing else."""
    if isinstance(error, Refusal):
        return error.detached()
    return Refusal(
        f"could not be handled by Paceline ({type(error).__name__}: {first_line(error)})"
    )


def warn(text: str) -> None:
    """For what cannot wait for the summary, and that no warnings filter may hide."""
    print(f"paceline: WARNING: {text}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..."


@functools.cache
def is_users(filename: str) -> bool:
    """Whether a file is one to blame: anything but Python, the frameworks and Paceline."""
    if filename.startswith((*OWN_CODE, "<frozen")):
        return False
    if filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename:
        return False
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    return not any(file and filename.startswith(os.path.dirname(file) + os.sep) for file in files)


def outside(frame: FrameType | None) -> FrameType | None:
    """The first frame at or above `frame` that is not Paceline's."""
    while frame is not None and frame.f_code.co_filename.startswith(OWN_CODE):
        frame = frame.f_back
    return frame


def is_called_by_user(frame: FrameType | None) -> bool:
    caller = outside(frame)
    return caller is not None and is_users(caller.f_code.co_filename)


def blame(frame: FrameType | None) -> Where | None:
    """The innermost line of the user's code at or above `frame`."""
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
