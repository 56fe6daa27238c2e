"""List one step's model calls, and time when its backward passes finish their gradients."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import Tensor, nn

from paceline.observe import waits
from paceline.observe.probes.models import tensors_in, weights_of
from paceline.observe.sizing.calls import KeptCall
from paceline.observe.sizing.leaks import has_finalizer
from paceline.observe.sizing.record import Bucket, Calls, Gradients, Sizing
from paceline.replay import compat

_FIRST_BUCKET, _BUCKET = 2**20, 25 * 2**20  # DDP's defaults
_MOST_KEPT, _MOST_CALLS, _MOST_PASSES = 6, 64, 64


@dataclass
class _Moment:
    host_s: float = field(default_factory=perf_counter)
    event: Any = field(default_factory=waits.gpu_event)

    def since(self, earlier: "_Moment") -> float:
        """In milliseconds, by the GPU's clock if both have it."""
        if self.event is None or earlier.event is None or self.event.device != earlier.event.device:
            return 1000 * (self.host_s - earlier.host_s)
        self.event.synchronize()
        return float(earlier.event.elapsed_time(self.event))


class _Pass:
    def __init__(self) -> None:
        self.began = self.ended = _Moment()
        self.tensors = 0
        self._full: list[tuple[int, _Moment]] = []
        self._filling = 0

    def note_gradient(self, weight: Tensor) -> None:
        self.tensors += 1
        is_sparse = weight.grad is not None and weight.grad.is_sparse
        self._filling += compat.sparse_bytes(weight.grad) if is_sparse else weight.nbytes
        if self._filling >= (_BUCKET if self._full else _FIRST_BUCKET):
            self._full.append((self._filling, _Moment()))
            self._filling = 0

    @property
    def ms(self) -> float:
        return max(self.ended.since(self.began), 1e-6)

    def buckets(self) -> list[Bucket]:
        sizes = [*self._full, *[(self._filling, self.ended)] * bool(self._filling)]
        return [Bucket(size, min(1.0, at.since(self.began) / self.ms)) for size, at in sizes]


class Survey:
    def __init__(self) -> None:
        self.kept: list[tuple[KeptCall, Calls]] = []
        self.models: dict[int, nn.Module] = {}
        self._calls: dict[Hashable, Calls] = {}
        self._obstacle: str | None = None
        self._passes: list[_Pass] = []
        self._applied: list[_Pass] = []

    def note_call(self, module: nn.Module, arguments: Any, shape: tuple[int, ...] | None) -> None:
        """`shape` is the first tensor's, with the batch put first."""
        self.models[id(module)] = module
        weights, name = weights_of(module), type(module).__name__
        key = (name, repr(weights), shape)  # so a copy of a model counts as the model
        if key not in self._calls and len(self._calls) < _MOST_CALLS:
            calls = self._calls[key] = Calls(name, 0, weights, shape[0] if shape else 0)
            if has_finalizer(module):
                self._obstacle = f"{name} has an open file or a finalizer"
            elif compat.is_transforming():
                self._obstacle = f"{name} is called under torch.func"
            elif shape and shape[0] and len(self.kept) < _MOST_KEPT:
                axis = int(tuple(tensors_in(arguments)[0].shape) != shape)
                self.kept.append((KeptCall(module, arguments, shape[0], axis), calls))
        if key in self._calls:
            self._calls[key].count += 1

    def begin_pass(self) -> Callable[[], None]:
        """Returns what to call at its end."""
        weights = {id(w): w for model in self.models.values() for w in nn.Module.parameters(model)}
        trained = [each for each in weights.values() if each.requires_grad and each.is_leaf]

        def note(weight: Tensor) -> None:
            current.note_gradient(weight)

        hooks = [each.register_post_accumulate_grad_hook(note) for each in trained]
        current = _Pass()

        def end() -> None:
            current.ended = _Moment()
            for hook in hooks:
                hook.remove()
            self._passes.append(current)

        return end

    def note_update(self) -> None:
        """Earlier passes only accumulated, and DDP need not exchange after those."""
        latest = next((each for each in reversed(self._passes) if each.tensors), None)
        if latest is not None and latest not in self._applied:
            self._applied.append(latest)

    def result(self) -> Sizing:
        if not self._applied:  # the script updates its weights by hand
            self.note_update()
        whole_ms = sum(each.ms for each in self._passes)
        applied = self._applied[:_MOST_PASSES]
        gradients = [
            Gradients(each.tensors, each.ms / whole_ms, each.buckets()) for each in applied
        ]
        sizing = Sizing(list(self._calls.values()), gradients)
        if self._obstacle or not self.kept:
            self.kept = []
            why = self._obstacle or "no model was called with a batch of tensors"
            sizing.gaps.append(f"no other batch was tried, since {why}")
        return sizing
