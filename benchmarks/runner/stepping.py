"""Runs an unchanged workload in this process, with a say in each of its steps."""

import importlib
import sys
from unittest import mock

from common.clock import Clock


class Finished(Exception):
    """Raised around a step, to end the workload there."""


def run(workload, arguments, around):
    """Each step is taken inside `with around(step, batch, loop) as batch`.

    `step` counts from 0, and `loop` is the frame of the script's `for` statement.
    """
    over = Clock.over

    def surrounded(clock, batches):
        loop = sys._getframe(1)
        for batch in over(clock, batches):
            with around(clock.step, batch, loop) as given:
                yield given

    script = importlib.import_module(workload)
    sys.argv = [script.__file__, *arguments]
    with mock.patch.object(Clock, "over", surrounded):
        try:
            script.main()
        except Finished:
            return
    raise SystemExit(f"{workload} ended before the step that was wanted")
