"""One call of a module's replicas."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.parallel.blueprint import Blueprint
from paceline.parallel.meter import Reading
from paceline.parallel.modes import Modes
from paceline.replay.signature import Arguments

Share = tuple[tuple[Any, ...], dict[str, Any]]  # one replica's arguments


class Copying(NamedTuple):
    """How `replicate` was asked to treat the weights."""

    differentiable: bool  # whether their copies take gradients
    detached: bool  # the first replica then has the parameters themselves

    @staticmethod
    def now(detach: bool) -> "Copying":
        return Copying(torch.is_grad_enabled() and not detach, detach)


@dataclass
class Job:
    module: Any
    blueprint: Blueprint
    shares: Sequence[Share]
    modes: Modes
    copying: Copying
    is_seen: bool  # whether the script can look at the replicas afterwards
    reading: Reading = field(default_factory=Reading)
    roots: dict[int, Any] = field(default_factory=dict)  # if so, those that ran as written
    filled: set[int] = field(default_factory=set)  # the mailboxes that have its weights, by id

    @property
    def ids(self) -> tuple[int, ...]:
        return self.modes.ids


@dataclass(kw_only=True)
class Shares(Arguments):
    """Every replica's arguments, one after another."""

    job: Job
    each: list[Arguments]
