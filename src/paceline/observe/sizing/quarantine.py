"""Keep what a model's forward prints, logs or saves during trials away from the user's files."""

import contextlib
import gc
import io
import logging
import os
import stat
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from paceline.replay import compat
from paceline.replay.patches import Patches

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_REFUSED = frozenset(
    """os.remove os.rename os.mkdir os.rmdir os.truncate os.link os.symlink os.chmod os.utime
    os.system os.exec os.posix_spawn os.fork subprocess.Popen socket.connect socket.sendto
    sqlite3.connect""".split()
)
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Refused(PermissionError):
    """The model tried to change something outside the process."""


@contextlib.contextmanager
def quarantine(own_folder: str) -> Iterator[None]:
    """Open files and the terminal lead nowhere meanwhile, and no other file can be written."""
    is_on = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if not is_on or not (event in _REFUSED or (event == "open" and arguments[2] & _WRITING)):
            return
        if not str(arguments[0] if arguments else "").startswith(own_folder):
            raise Refused(event)

    def refuse(*arguments: Any) -> None:
        raise Refused("torch.save")

    with Patches() as undo, warnings.catch_warnings():
        undo.enter_context(_diverted())
        undo.replace(*compat.FILE_WRITER, refuse)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        warnings.simplefilter("ignore")
        sys.addaudithook(audit)  # for good: a hook cannot be removed
        try:
            yield
        finally:
            is_on = False


@contextlib.contextmanager
def _diverted() -> Iterator[None]:
    files: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), _BUFFERED)]
    _flush(files)
    originals = {number: os.dup(number) for number in list(_written_descriptors())}
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in originals:
        os.dup2(nowhere, number)
    try:
        yield
    finally:
        _flush(files)
        for number, original in originals.items():
            os.dup2(original, number)
            os.close(original)
        os.close(nowhere)


def _flush(files: list[Any]) -> None:
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # closed
            file.flush()


def _written_descriptors() -> Iterator[int]:
    """Not devices, pipes or sockets, which the GPU's driver uses."""
    import fcntl

    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            status = os.fstat(number)
            is_file = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
            if number in (1, 2) or (is_file and fcntl.fcntl(number, fcntl.F_GETFL) & _WRITING):
                yield number
