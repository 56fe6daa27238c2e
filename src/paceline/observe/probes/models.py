"""What a module is and what it is called with."""

import dataclasses
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from paceline.observe.facts import Setup
from paceline.observe.sizing.record import Weights
from paceline.replay import compat

_LOOKS = 3  # Keras and lazy modules get their weights in their first call
_MOST_MODELS, _MOST_CLASSES = 4096, 32


def tensors_in(value: Any, most: int = 1, depth: int = 4) -> list[Any]:
    """The first few arrays with a dimension, however the script nests them."""
    if isinstance(value, torch.Tensor):
        return [value] if value.dim() and not value.is_nested else []
    if isinstance(value, tuple | list):
        items: Any = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif dataclasses.is_dataclass(value):
        items = getattr(value, "__dict__", {}).values()
    else:
        return [value] if type(value).__name__ == "ndarray" and value.ndim else []
    found: list[Any] = []
    for position, item in enumerate(items if depth else ()):
        found += tensors_in(item, most - len(found), depth - 1)
        if len(found) >= most or position >= 16:
            break
    return found


def weights_of(module: nn.Module) -> Weights:
    weights = list(nn.Module.parameters(module))
    every = [each for each in (*weights, *nn.Module.buffers(module)) if not is_lazy(each)]
    trained = [each for each in every if each.requires_grad]
    norms = [each for each in nn.Module.modules(module) if isinstance(each, nn.SyncBatchNorm)]
    syncing = sum(each.training for each in norms)
    return Weights(_bytes(every), len(weights), _bytes(trained), len(trained), syncing)


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


class Layouts:
    """Finds the batch in a call's input: second, if it so reaches a module without batch_first."""

    def __init__(self) -> None:
        self.looks_inside = False  # the present call
        self._looks: dict[int, int] = {}
        self._sequence_first: set[int] = set()
        self._recent: deque[tuple[int, tuple[int, ...]]] = deque(maxlen=4)

    def shape_of(self, root: int, module: Any, arguments: Any) -> tuple[int, ...] | None:
        """Of the first tensor, with the batch first."""
        self.looks_inside = False
        tensors = tensors_in(arguments)
        if not tensors or (tensors[0].ndim == 1 and "float" in str(tensors[0].dtype)):
            return None  # a lone vector is one sample's features, and a step may hold many
        shape = tuple(tensors[0].shape)
        looks = self._looks.get(root, 0)
        if looks < _LOOKS and len(self._looks) < _MOST_MODELS and module is not None:
            self._looks[root] = looks + 1
            self._recent.append((root, shape))
            self.look_at(module, arguments)
            self.looks_inside = any(map(_takes_sequence_first, nn.Module.modules(module)))
        if root in self._sequence_first and len(shape) > 1:
            return (shape[1], shape[0], *shape[2:])
        return shape

    def look_at(self, module: Any, arguments: Any) -> None:
        for tensor in tensors_in(arguments) if _takes_sequence_first(module) else ():
            lead = tuple(tensor.shape[:2])
            if tensor.ndim > 2 and lead[0] != lead[1]:
                self._sequence_first |= {root for root, shape in self._recent if shape[:2] == lead}


def _takes_sequence_first(module: Any) -> bool:
    return getattr(module, "__dict__", {}).get("batch_first") is False


class Models:
    """Tells models from losses, metrics and transforms, which are modules too."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._known: dict[int, list[Any]] = {}  # a weak reference, the answer, looks so far

    def has_weights(self, module: nn.Module) -> bool:
        known = self._known.get(id(module))
        if known is None:
            identity = id(module)
            alive = weakref.ref(module, lambda _: self._known.pop(identity, None))
            known = self._known[identity] = [alive, False, 0]
        if known[2] < _LOOKS:
            known[1] = self._look(module)
            known[2] += 2 if known[1] else 1
        return bool(known[1])

    def _look(self, module: nn.Module) -> bool:
        weights = list(nn.Module.parameters(module))
        if not weights:
            is_unbuilt = vars(module).get("built") is False
            is_quantized = any(".quantized" in type(part).__module__ for part in module.modules())
            return is_unbuilt or is_quantized or isinstance(module, torch.jit.ScriptModule)
        if any(map(is_lazy, weights)):
            return True
        setup, seen, name = self._setup, weights_of(module), type(module).__name__
        known = setup.models.get(name)
        if seen.bytes > known.bytes if known else len(setup.models) < _MOST_CLASSES:
            setup.models[name] = seen
        buffers = sum(1 for _ in nn.Module.buffers(module))
        if len(setup.tensor_counts) < 32:
            counts = {seen.tensors, seen.trained_tensors, seen.tensors + buffers}
            setup.tensor_counts |= counts - {0}
        if (count := sum(weight.numel() for weight in weights)) > setup.parameters:
            setup.parameters, setup.gradient_bytes = count, seen.trained_bytes
        setup.gpus |= {weight.get_device() for weight in weights if weight.is_cuda}
        setup.is_compiled |= any(map(compat.is_compiled, (module, *module.children())))
        return True
