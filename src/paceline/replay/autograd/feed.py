"""A backward tape's inputs, without a visit to each of the thousands that never move."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from paceline.replay.autograd.saved import Call
from paceline.replay.autograd.template import Saved
from paceline.replay.backends.runner import addresses

_MOST_PLANS = 64
Fed = tuple[Sequence[Any], list[bool] | None, Hashable]  # the arguments of `Runner.run`


class _Plan(NamedTuple):
    resident: list[bool]
    fixed: bytes  # the addresses of those that the forward programs own
    passed: list[Saved]  # the other resident ones, whose `.data` may have been rebound


class _Inputs(Sequence[Any]):
    def __init__(self, given: list[Tensor], call: Call, used: list[Saved]) -> None:
        self._given, self._call, self._used = given, call, used

    def __len__(self) -> int:
        return len(self._given) + len(self._used)

    def __getitem__(self, position: Any) -> Any:
        if position < len(self._given):
            return self._given[position]
        depth, index = self._used[position - len(self._given)]
        return self._call.orders[depth].values[index]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(self._given, self._call.tensors(self._used))


class Feed:
    """For a tape that takes some gradients and then the `used` saved tensors."""

    def __init__(self, used: list[Saved]) -> None:
        self.used = used
        self._plans: dict[Hashable, _Plan] = {}

    def of(self, given: list[Tensor], call: Call) -> Fed:
        origins = tuple(order.origin for order in call.orders)
        if None in origins:
            items, flags = [*given, *call.tensors(self.used)], call.resident(self.used)
            return items, None if flags is None else [False] * len(given) + flags, None
        if origins not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[origins] = self._plan(len(given), call, origins)
        plan = self._plans[origins]
        key = (plan.fixed, *map(Tensor.data_ptr, call.tensors(plan.passed)))
        return _Inputs(given, call, self.used), plan.resident, key

    def _plan(self, given: int, call: Call, origins: tuple[Any, ...]) -> _Plan:
        flags = call.resident(self.used)
        assert flags is not None
        resident = list(itertools.compress(self.used, flags))
        owned = [index not in origins[depth].passed for depth, index in resident]
        fixed = bytes(flags) + addresses(call.tensors(resident), owned)
        passed = [saved for saved, is_owned in zip(resident, owned, strict=True) if not is_owned]
        return _Plan([False] * given + flags, fixed, passed)
