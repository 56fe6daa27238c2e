"""Spare a forked child what observing left in its parent."""

import ctypes


def never_free(*inherited: object) -> None:
    """Destroying a CUDA event in a child, which may not use CUDA, would abort it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def skip_inherited_exit_handlers() -> None:
    """Kineto keeps a thread, and its destructor would wait for it for ever in a child that exits.

    C's handlers run last first. So after Python's own and any that the child adds, these two flush
    C's files and leave with the status, as `multiprocessing` children do anyway.
    """
    libc = ctypes.CDLL(None)
    on_exit = getattr(libc, "on_exit", None)  # glibc's, where the wait is
    if on_exit is not None:
        on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc["fflush"], None, None)
