"""Whether an optimizer's tensors suit the fused kernels.

A step that is not replayed asks every time, so lists that have been met are recognised in C.
"""

import collections
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.backends.copies import is_dense
from paceline.replay.tuning import store

Lists = list[list[Any]]  # the parameters, then their gradients, then each kind of state
_MOST_LENGTHS, _MOST_ALIKE = 64, 8


class _Form(NamedTuple):
    holds: Callable[..., bool]
    nbytes: list[int]
    name: str


_forms: dict[tuple[int, ...], collections.deque[_Form]] = {}  # by the lists' lengths


def name_if_fit(lists: Lists, counts_steps: bool) -> str | None:
    """A name for the parameters' type and shapes, which is the same in any process.

    With `counts_steps`, the last list holds each parameter's number of steps.
    """
    tensors = [item for item in itertools.chain(*lists) if item is not None]
    lengths = tuple(map(len, lists))
    is_whole = len(tensors) == sum(lengths)  # a momentum may be yet to be made
    known = _forms.get(lengths, ()) if is_whole else ()
    form = next((each for each in known if each.holds(*tensors)), None)
    if form is None:
        updated, steps = (lists[:-1], lists[-1]) if counts_steps else (lists, [])
        if not _are_alike(updated) or not _are_counts(steps):
            return None
        name = store.digest((lists[0][0].dtype, [tuple(p.shape) for p in lists[0]]))
        form = _Form(compat.metadata_check(tensors), [t.nbytes for t in tensors], name)
        if is_whole:
            _remember(lengths, form)
    return None if _overlap(tensors, form.nbytes) else form.name


def _remember(lengths: tuple[int, ...], form: _Form) -> None:
    if len(_forms) >= _MOST_LENGTHS:
        _forms.clear()
    _forms.setdefault(lengths, collections.deque(maxlen=_MOST_ALIKE)).appendleft(form)


def _are_alike(lists: Lists) -> bool:
    first = lists[0][0]
    if first.dtype not in (torch.float32, torch.float64):  # they would compute halves in float32
        return False
    for parameter, *others in zip(*filter(None, lists), strict=True):
        tensors = [parameter, *(other for other in others if other is not None)]
        if not all(map(compat.is_ordinary, tensors)):
            return False
        form = (first.dtype, first.device, parameter.shape, parameter.stride())
        if any((t.dtype, t.device, t.shape, t.stride()) != form for t in tensors):
            return False
        if not parameter.is_contiguous() and not is_dense(parameter):
            return False
    return True


def _are_counts(steps: list[Tensor]) -> bool:
    return all(compat.is_ordinary(s) and not s.dim() and s.device == steps[0].device for s in steps)


def _overlap(tensors: list[Tensor], nbytes: list[int]) -> bool:
    """The fused kernels would update a weight that is listed twice, or tied, in another way."""
    starts = list(map(Tensor.data_ptr, tensors))
    ends = sorted(map(operator.add, starts, nbytes))
    return any(map(operator.gt, ends, sorted(starts)[1:]))
