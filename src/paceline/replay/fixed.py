"""Check the tensors that a tape uses where they lie, such as weights: their forms and addresses."""

import itertools
import operator

from torch import Tensor

from paceline.replay import compat, tensor_stamps

_FEW = 128  # tensors, for which stamps would save little
_PAUSE = 16  # checks between two makings of stamps, each of which costs as much as a few
_grad_dtype = operator.attrgetter("grad_dtype")


class Fixed:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._all = self._unstamped = _Asked(tensors)
        self._stamps: tensor_stamps.TensorStamps | None = None
        self._wait = 0

    def moved(self) -> list[Tensor] | None:
        """Those at other addresses. None if any has another shape, type or kind of gradient."""
        self._wait -= 1
        if self._stamps is not None and self._stamps.hold() and self._unstamped.moved() == []:
            return []
        moved = self._all.moved()
        if moved == [] and self._wait < 0 and len(self._all.tensors) > _FEW:
            self._wait = _PAUSE
            self._stamp()
        return moved

    def _stamp(self) -> None:
        tensors = self._all.tensors
        if (layout := tensor_stamps.layout()) is None:
            return
        # Torch's check also sees this thread's dispatch keys, so it keeps one tensor of each kind.
        kept = set({compat.dispatch_keys(tensor): id(tensor) for tensor in tensors}.values())
        suits = [id(tensor) not in kept and tensor_stamps.suits(tensor) for tensor in tensors]
        stamps = tensor_stamps.TensorStamps(list(itertools.compress(tensors, suits)), layout)
        unstamped = _Asked(list(itertools.compress(tensors, map(operator.not_, suits))))
        if self._all.moved() == []:  # or another thread has changed one meanwhile
            self._stamps, self._unstamped = stamps, unstamped


class _Asked:
    """Torch's own answers, tensor by tensor."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._are_alike = compat.metadata_check(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._trained = [tensor for tensor in tensors if tensor.requires_grad]
        self._grad_dtypes = list(map(_grad_dtype, self._trained))

    def moved(self) -> list[Tensor] | None:
        if not self._are_alike(*self.tensors):
            return None
        if list(map(_grad_dtype, self._trained)) != self._grad_dtypes:
            return None
        addresses = list(map(Tensor.data_ptr, self.tensors))
        if addresses == self._addresses:
            return []
        return list(itertools.compress(self.tensors, map(operator.ne, addresses, self._addresses)))
