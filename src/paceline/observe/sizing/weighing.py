"""Follow every tensor of the script's own steps, to learn their peak memory at any batch size."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paceline.observe.sizing.growth import Growth
from paceline.observe.sizing.record import Footprint, Sizing
from paceline.replay import compat

_SCALES = (1 / 16, 1.0, 4.0, 32.0, 512.0)  # the peak may come at another moment at each
_BLOCK = 512  # to which the CUDA allocator rounds


@dataclass
class _Storage:
    power: int
    size: int
    reference: object  # a weak one, whose callback takes it off the scales


class Weighing(compat.DispatchMode):
    def __init__(
        self,
        weights: Iterable[Tensor],
        batches: Collection[int],
        in_backward: Callable[[], bool],
    ) -> None:
        super().__init__()
        self.failure: str | None = None
        self.is_on = True  # it cannot leave the stack while a mode of the script's is above it
        self._growth, self._in_backward = Growth(batches), in_backward
        self._storages: dict[int, _Storage] = {}
        self._input: tuple[int, int] | None = None
        self._reserved: object = None
        self._live = [0, 0, 0]  # bytes, by power
        self._largest, self._made = [0, 0, 0], [0, 0, 0]
        self._peaks = dict.fromkeys(_SCALES, (0.0, Footprint(0, 0)))
        tensors = list(_tensors(list(weights)))
        on_gpus = (each.device for each in tensors if each.is_cuda)
        self._device = next(on_gpus, torch.device("cpu"))
        for weight in tensors:
            self._growth.note_fixed(tuple(weight.shape))
            if compat.storage_id(weight) not in self._storages:
                self._add(weight, 0)

    def note_input(self, tensor: Any) -> None:
        """A model's input is a batch, whatever its shape and whatever it was cut from."""
        if not isinstance(tensor, Tensor) or not compat.is_ordinary(tensor):
            return
        self._input, self._reserved = _place(tensor), compat.reserve_storage_id(tensor)
        known = self._storages.get(compat.storage_id(tensor))
        if known and not known.power and tensor.nbytes == tensor.untyped_storage().nbytes():
            self._live[0] -= known.size
            self._live[1] += known.size
            known.power = 1

    def describe(self, sizing: Sizing) -> None:
        unseen = 0  # such as a library's workspace, or data that stays on the GPU
        if self._device.type == "cuda":
            unseen = max(0, torch.cuda.memory_allocated(self._device) - sum(self._live))
        peaks = dict.fromkeys(peak for _, peak in self._peaks.values())
        sizing.footprints = [replace(each, fixed=each.fixed + unseen) for each in peaks]
        sizing.largest, sizing.made = Footprint(0, *self._largest[1:]), Footprint(*self._made)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with compat.no_function_modes():
            with compat.as_outside_modes(func):
                result = compat.direct(func)(*args, **kwargs or {})
            if self.is_on:
                try:
                    self._note(func, [*args, *(kwargs or {}).values()], result)
                except Exception as error:
                    self.is_on, self.failure = False, type(error).__name__
        return result

    def _note(self, func: Any, arguments: list[Any], result: Any) -> None:
        powers = [(self._power(each), each) for each in _tensors(arguments)]
        sources = [power for power, each in powers if power or any(each.stride())]
        is_product = func is torch.ops.aten.mm.default and all(sources)
        in_backward = self._in_backward()
        for position, tensor in enumerate(_tensors([result])):
            shape = tuple(tensor.shape)
            if (known := self._storages.get(compat.storage_id(tensor))) is not None:
                if known.power and not in_backward:
                    self._growth.note_view(shape)
                continue
            # A layer's backward gives the gradients of its weights after that of its input.
            may_sum_batch = is_product or (in_backward and position > 0)
            self._add(tensor, self._growth.of_result(shape, sources, in_backward, may_sum_batch))

    def _power(self, tensor: Tensor) -> int:
        shape, known = tuple(tensor.shape), self._storages.get(compat.storage_id(tensor))
        power = self._growth.of_stranger(shape) if known is None else known.power
        if known is None:  # a data set that is held in the host's memory is no part of a step
            self._add(tensor, power, counts=bool(power) or self._growth.is_like_a_weight(shape))
        elif not power and 0 not in tensor.stride():  # or else it was expanded to fit a batch
            self._growth.note_fixed(shape)
        return power or int(_place(tensor) == self._input)

    def _add(self, tensor: Tensor, power: int, counts: bool = True) -> None:
        storage, identity = tensor.untyped_storage(), compat.storage_id(tensor)
        counts = counts and tensor.device == self._device
        size = -(-storage.nbytes() // _BLOCK) * _BLOCK if counts else 0
        live, storages = self._live, self._storages

        def remove(reference: object) -> None:
            gone = storages.pop(identity)
            live[gone.power] -= gone.size

        storages[identity] = _Storage(power, size, weakref.ref(storage, remove))
        live[power] += size
        self._made[power] += size
        self._largest[power] = max(self._largest[power], size)
        now = Footprint(*live)
        for scale, (most, _) in self._peaks.items() if size else ():
            if (amount := now.at(scale)) > most:
                self._peaks[scale] = (amount, now)


def _place(tensor: Tensor) -> tuple[int, int]:
    return compat.storage_id(tensor), int(tensor.storage_offset())


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and compat.is_ordinary(value):
            yield value
