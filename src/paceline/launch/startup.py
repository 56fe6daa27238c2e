"""What happens in the script's interpreter just before the script starts."""

import marshal
import os

from paceline import tracebacks
from paceline.launch import activation, children, farewell, observing

HANDOVER = "_PACELINE_RUN"


def encode(
    options: tuple[str, frozenset[str], int | None, float | None],
    report: str | None,
    restore: dict[str, str | None],
) -> str:
    """The value of `HANDOVER`. `restore` holds the variables changed to get this far."""
    return marshal.dumps((options, report, restore)).hex()


def start() -> None:
    if HANDOVER in os.environ:
        _start_replaying()
    elif children.HANDOVER in os.environ:
        message, restore = marshal.loads(bytes.fromhex(os.environ.pop(children.HANDOVER)))
        _restore(restore)
        activation.wait_to_be_a_rank(*message)
    if observing.HANDOVER in os.environ:  # second, so that its probes are outermost
        observing.start_from_environment()


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


def _start_replaying() -> None:
    options, report, restore = marshal.loads(bytes.fromhex(os.environ.pop(HANDOVER)))
    _restore(restore)

    # Registered before any exit handler of the script's, so it runs after them all.
    farewell.expect_from_run(report)
    tracebacks.wrap_hooks()
    activation.defaults = options
    activation.turn_on(options)
