"""Run a command under observation, from outside, so that no end of it can cost the report."""

import os
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from paceline.hardware.monitor import Monitor
from paceline.launch import observing
from paceline.launch.family import Family
from paceline.launch.interpreter import booting_environment
from paceline.launch.ranks import is_first_rank
from paceline.observe import spool
from paceline.observe.assemble import assemble
from paceline.observe.record import Run
from paceline.report import live

_PERIOD_S = 1.0
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def observe(
    command: Sequence[str],
    shown: Sequence[str],
    limit: int | None,
    sizes: bool = False,
    one_gpu: bool = False,
) -> Run:
    """`shown` is the command as the report will give it. `sizes` adds what a plan needs."""
    family = Family()
    with tempfile.TemporaryDirectory(prefix="paceline-", ignore_cleanup_errors=True) as folder:
        environment = _environment(folder, limit, sizes)
        if one_gpu:
            environment[_VISIBLE] = environment.get(_VISIBLE, "0").partition(",")[0]
        family.start(command, environment)
        monitor = Monitor()
        try:
            status = _attend(family, monitor, folder)
        except BaseException:
            family.end_the_rest()
            raise
        # After a clean end, what is still running is what the script meant to leave.
        endings = {each.rank.ending for each in spool.snapshots(folder)}
        if status or family.signals or endings - {"finished"}:
            family.end_the_rest()
        machine = monitor.finish(map(Path, spool.files(folder, spool.NCCL_LOG)))
        run = assemble(folder, shown, status, machine)
    was_terminated = signal.SIGTERM in family.signals or status == -signal.SIGTERM
    for rank in run.ranks:
        if rank.ending == "running" and (was_terminated or signal.SIGINT in family.signals):
            rank.ending = "terminated" if was_terminated else "interrupted"
    return run


def share_fate(status: int) -> None:
    """If the command died by a signal, so does this process, for its shell to see."""
    if status >= 0 or os.name != "posix":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    os.kill(os.getpid(), -status)


def _environment(folder: str, limit: int | None, sizes: bool) -> dict[str, str]:
    environment, _ = booting_environment()
    environment[observing.HANDOVER] = observing.encode(folder, limit, sizes)
    # Only NCCL's log says which way it sends. A user's own settings for that log stand.
    if not any(name.startswith("NCCL_DEBUG") for name in environment):
        log = os.path.join(folder, f"%h-%p{spool.NCCL_LOG}")
        environment |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": log}
    return environment


def _attend(family: Family, monitor: Monitor, folder: str) -> int:
    display, speaks, due = live.for_stderr(), is_first_rank(), 0.0
    try:
        while (status := family.wait(_PERIOD_S / 2)) is None:
            if time.monotonic() < due:
                continue
            due = time.monotonic() + _PERIOD_S
            monitor.sample()
            if speaks and (text := live.status(spool.snapshots(folder))):
                display.show(text)
    finally:
        display.close()
    return status
