"""The library's functions. Each imports what it needs when called, so torch stays unimported."""

from __future__ import annotations

from paceline.launch import activation, farewell
from paceline.launch.shadowing import OwnImports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from os import PathLike
    from typing import TypeVar

    from paceline.notebook import Watch

    Target = TypeVar("Target")


def enable(
    *,
    replay: str | None = None,
    skip: Iterable[str] = (),
    replicas: int | None = None,
    tune: bool | None = None,
    tune_budget: float | None = None,
) -> None:
    """Replay module calls and optimizer steps from now on, as `paceline run` does.

    `replay` is "auto", "always" or "off". It defaults to the command line's mode under
    `paceline run`, and to "auto" elsewhere. `skip` names classes and functions to run as written,
    besides those of `--skip`. `replicas`, `tune` and `tune_budget` are as the options of those
    names, and default to them. If torch is not imported yet, this takes effect when it is.
    """
    names = frozenset([skip] if isinstance(skip, str) else skip)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"skip takes names, not {name!r}; pass an object to paceline.skip()")
    with OwnImports():
        from paceline.replay.settings import Settings, tuning_budget

    mode, skipped, count, budget = activation.defaults
    if tune is None:
        tune = budget is not None and replay != "off"
    settings = Settings(
        mode if replay is None else replay,
        skipped | names,
        count if replicas is None else replicas,
        tuning_budget(tune, budget if tune and tune_budget is None else tune_budget),
    )
    farewell.expect()  # first, since children are told where to leave their figures
    activation.turn_on((settings.mode, settings.skip, settings.replicas, settings.tune))


def disable() -> None:
    """Run everything as written again, and free every tape and graph.

    Outside `paceline run` this also prints the summary, since a notebook has no exit to wait for.
    """
    activation.turn_off()
    farewell.summarize_early()


def replay(target: Target) -> Target:
    """Make a module or a function, such as a whole training step, a region. Also a decorator."""
    with OwnImports():
        from paceline.replay.explicit import replay as mark

    farewell.expect()
    return mark(target)


def watch(
    *,
    steps: int | None = None,
    json: str | PathLike[str] | None = None,
    html: str | PathLike[str] | None = None,
) -> Watch:
    """`paceline doctor` for the code in a `with` block. The verdict is printed at its end.

    `steps` leaves the block after that many steady steps. `json` and `html` name files to write.
    """
    with OwnImports():
        from paceline.notebook import Watch

    return Watch(steps, json, html)


def data_parallel_class() -> type:
    with OwnImports():
        from paceline.parallel.wrapper import DataParallel

    farewell.expect()
    return DataParallel


def predict_function() -> object:
    with OwnImports():
        from paceline.plan.prediction import predict

    return predict


def skip(target: Target) -> Target:
    """Always run a module or a function as written. Also a decorator."""
    with OwnImports():
        from paceline.replay.explicit import skip as mark

    return mark(target)
