"""Tell, for thousands of tensors at once, that none has changed its form or its address.

NumPy compares the words in which torch keeps those facts several times faster than torch can be
asked. The words are never interpreted: any difference only means that torch has to be asked.
`layout` finds them on probes and proves that they show each kind of change, or else gives None.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.replay import compat, stamps
from paceline.replay.trace import frames
from paceline.replay.trace.frames import WORD, word_at

_INLINE_DIMS = 5  # further sizes and strides lie outside the `TensorImpl`
_PAST_COUNTS = 2 * WORD  # a C++ object's class and its reference counts come first
_SEARCHED = range(0, 32 * WORD, WORD)  # a search stops at its find


class Layout(NamedTuple):
    """The offsets to watch in a tensor's Python object, and in the C++ objects behind it."""

    python: list[int]
    impl: list[int]
    storage: list[int]
    autograd: list[int]
    to_autograd: int  # the one in `impl` that points to the `AutogradMeta`, if there is any


def suits(tensor: Tensor) -> bool:
    """A view's `requires_grad` also depends on its base."""
    return tensor.dim() <= _INLINE_DIMS and not compat.is_view(tensor)


class TensorStamps:
    """Of tensors that it `suits`, and which it keeps alive."""

    def __init__(self, tensors: Sequence[Tensor], layout: Layout) -> None:
        self._alive = tensors
        impls = list(map(compat.impl_address, tensors))
        levels = (
            (list(map(id, tensors)), layout.python),
            (impls, layout.impl),
            (list(map(compat.storage_id, tensors)), layout.storage),
            ([at for impl in impls if (at := word_at(impl + layout.to_autograd))], layout.autograd),
        )
        words = [stamps.Words(np.add.outer(bases, at).ravel()) for bases, at in levels if bases]
        self._levels = [(each, each.read()) for each in words]

    def hold(self) -> bool:
        """In order: a level is read only once those before it show that its objects still live."""
        return all(np.array_equal(words.read(), seen) for words, seen in self._levels)


@functools.cache
def layout() -> Layout | None:
    if not frames.supported():
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad():
            found = _search()
            return found if all(_shows(found, change) for change in _changes()) else None
    except Exception:  # this torch keeps them in some other way
        return None


def _probe() -> Tensor:
    """With an `AutogradMeta`, and room to move within its storage."""
    tensor = torch.empty(1009, dtype=torch.float32, device="cpu")
    return tensor.resize_([2] * _INLINE_DIMS).requires_grad_().requires_grad_(False)


def _add_weight(tensor: Tensor) -> None:
    tensor.add_(torch.zeros((), dtype=tensor.dtype, device="cpu", requires_grad=True))


def _search() -> Layout:
    tensor = _probe()
    impl, storage = compat.impl_address(tensor), compat.storage_id(tensor)
    # The dispatch keys are a `TensorImpl`'s last field, and a storage's flags follow its size.
    keys = _offset(impl, compat.dispatch_keys(tensor))
    flags = _offset(storage, tensor.untyped_storage().nbytes()) + WORD
    fields = [0, *range(_PAST_COUNTS, keys + WORD, WORD)]

    bare = torch.empty(1, dtype=torch.float32, device="cpu")
    (to_autograd,) = _changed(compat.impl_address(bare), fields, bare.requires_grad_)
    autograd = word_at(impl + to_autograd)

    def flip() -> None:
        tensor.requires_grad_(not tensor.requires_grad)

    def recast() -> None:
        tensor.grad_dtype = torch.float16 if tensor.grad_dtype is torch.float64 else torch.float64

    flag = next(at for at in _SEARCHED if _changed(autograd, [at], flip))
    cast = next(at for at in _SEARCHED if _changed(autograd, [at], recast))
    tensor.requires_grad_(False)
    history = _changed(autograd, range(0, flag, WORD), lambda: _add_weight(tensor))
    return Layout(
        [stamps.TYPE_OFFSET, _offset(id(tensor), impl)],
        fields,
        list(range(_PAST_COUNTS, flags + WORD, WORD)),
        [0, *history, flag, cast],
        to_autograd,
    )


def _offset(address: int, content: int) -> int:
    return next(at for at in _SEARCHED if word_at(address + at) == content)


def _changed(address: int, offsets: Sequence[int], change: Callable[[], Any]) -> list[int]:
    before = [word_at(address + at) for at in offsets]
    change()
    return [at for at, old in zip(offsets, before, strict=True) if word_at(address + at) != old]


def _shows(layout: Layout, change: Callable[[Tensor], Any]) -> bool:
    tensor = _probe()
    seen = TensorStamps([tensor], layout)
    held = seen.hold()
    change(tensor)
    return held and not seen.hold()


def _changes() -> Iterator[Callable[[Tensor], Any]]:
    def restride(shape: Sequence[int], stride: Sequence[int], offset: int = 0) -> Any:
        return lambda tensor: tensor.as_strided_(shape, stride, offset)

    shape, stride = _probe().shape, _probe().stride()
    for dim in range(_INLINE_DIMS):
        yield restride([n + (i == dim) for i, n in enumerate(shape)], stride)
        yield restride(shape, [n + (i == dim) for i, n in enumerate(stride)])
    yield restride(shape, stride, 1)
    yield lambda tensor: setattr(tensor, "__class__", torch.nn.Parameter)
    yield lambda tensor: setattr(tensor, "data", tensor.clone())
    yield lambda tensor: setattr(tensor, "data", tensor.view(torch.int32))
    yield lambda tensor: (storage := tensor.untyped_storage()).resize_(storage.nbytes())
    yield lambda tensor: setattr(tensor, "grad_dtype", torch.float64)
    yield lambda tensor: setattr(tensor, "grad_dtype", None)
    yield Tensor.requires_grad_
    yield _add_weight
