"""What two calls must have in common to share a tape: their arguments' form and torch's modes."""

import collections
import contextlib
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from paceline.replay import compat, containers, kinds, reducer
from paceline.replay.refusal import Refusal

_MOST_PARTS = 20_000
_DEEPEST = 32
_VECTOR_BYTES = 16  # GPU kernels are chosen by alignment, up to this


@dataclass
class Arguments:
    """A call's arguments, flattened."""

    key: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # each distinct one, once
    containers: list[Any] = field(default_factory=list)  # likewise
    floats: list[float] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)  # anything else, known by identity
    knows_parameters: bool = False  # by identity, as those that a call finds by itself
    _positions: dict[int, int] = field(default_factory=dict)

    def add(self, item: Any, depth: int = 0) -> None:
        if len(self.key) > _MOST_PARTS or depth > _DEEPEST:
            raise Refusal("takes too large a structure as an argument")
        if self.knows_parameters and type(item) is Parameter:
            self._add_object(item)
        elif kinds.is_tensor(item):
            self._add_tensor(item)
        elif kinds.is_float(item):
            self.floats.append(item)
            self.key.append(type(item))
        elif kinds.is_atom(item):
            self.key.append((type(item), item))
        elif id(item) in self._positions:
            self.key.append(("again", self._positions[id(item)]))
        elif is_data(item) and (taken := containers.take_apart(item)) is not None:
            layout, parts = taken
            if not isinstance(layout.keys, int) and not all(map(kinds.is_atom, layout.keys)):
                raise Refusal("takes a dictionary whose keys are not strings or numbers")
            self._positions[id(item)] = len(self.containers)
            self.containers.append(item)
            self.key.append(layout)
            for part in parts:
                self.add(part, depth + 1)
        elif kinds.is_numpy(item, "ndarray"):
            raise Refusal("takes a NumPy array; pass a tensor")
        else:
            self._add_object(item)

    def _add_object(self, item: Any) -> None:
        self.objects.append(item)
        self.key.append((type(item), id(item)))

    def key_without_integers(self) -> tuple[Any, ...]:
        return tuple(part for part in self.key if type(part) is not tuple or part[:1] != (int,))

    def _add_tensor(self, tensor: Tensor) -> None:
        position = self._positions.setdefault(id(tensor), len(self.tensors))
        if position < len(self.tensors):
            self.key.append(position)
            return
        if not compat.is_ordinary(tensor):
            raise Refusal(
                "takes a tensor that is not a plain dense one on the CPU or a CUDA device"
            )
        self.tensors.append(tensor)
        self.key.append((*form(tensor), type(tensor), tensor.is_leaf, tensor.is_inference()))


def form(tensor: Tensor) -> tuple[Hashable, ...]:
    """Everything about a tensor, bar its contents, that can decide which kernel runs."""
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        misalignment(tensor),
    )


def alignment(tensor: Tensor) -> int:
    return _VECTOR_BYTES if tensor.is_cuda else 1


def misalignment(tensor: Tensor) -> int:
    return tensor.data_ptr() % _VECTOR_BYTES if tensor.is_cuda else 0


def is_data(item: Any) -> bool:
    cls = type(item)
    plain = (tuple, list, dict, types.SimpleNamespace, collections.UserDict)
    return issubclass(cls, plain) or (hasattr(cls, "__dataclass_fields__") and not callable(item))


def flatten_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], knows_parameters: bool = False
) -> Arguments:
    key = [len(args), *kwargs, compat.settings(), reducer.bucket_bytes()]
    arguments = Arguments(key, knows_parameters=knows_parameters)
    with compat.no_function_modes():
        for item in (*args, *kwargs.values()):
            arguments.add(item)
    return arguments


def tensors_in(result: Any) -> list[Tensor]:
    found = Arguments()
    with contextlib.suppress(Refusal), compat.no_function_modes():
        found.add(result)
    return found.tensors


def argument_token(index: int) -> Hashable:
    """Names a float argument, as `Place.token` names a place."""
    return index


def is_argument_token(token: Hashable) -> bool:
    return type(token) is int


def changed_floats(before: list[float], now: list[float]) -> set[Hashable]:
    pairs = enumerate(zip(before, now, strict=False))
    return {argument_token(index) for index, pair in pairs if not kinds.same(*pair)}
