"""A captured tape: its graphs, the steps between them, and the way in and out of their memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat
from paceline.replay.backends import copies, draws, pools
from paceline.replay.backends.copies import Port
from paceline.replay.tape import Op

_READY = "_paceline_ready"


@dataclass(frozen=True)
class HostStep:
    op: Op
    targets: dict[int, Tensor]  # where in the pool its results on the GPU go

    def run(self, env: dict[int, Any]) -> None:
        if not self.targets and not isinstance(self.op.func, compat.OpOverload):
            return self.op.run(env)
        compat.set_grad_enabled(self.op.grad)
        pools.with_room(lambda: self.op.run(env))
        for slot, target in self.targets.items():
            copies.copy(target, env.pop(slot))
        return None


@dataclass(frozen=True)
class Handover:
    """Copies an output out between two graphs, so that other streams can start on it."""

    index: int
    tensor: Tensor

    def run(self, outputs: list[Any]) -> None:
        pools.with_room(lambda: outputs.__setitem__(self.index, self.tensor.clone()))
        event = torch.cuda.current_stream(self.tensor.device).record_event()
        vars(outputs[self.index])[_READY] = event, compat.version(outputs[self.index])


def ready_event(tensor: Tensor) -> torch.cuda.Event | None:
    """For an output that was handed over early, and that autograd has added nothing to since."""
    event, version = vars(tensor).pop(_READY, (None, None))
    return event if version == compat.version(tensor) else None


@dataclass(frozen=True, eq=False)
class Origin:
    """Stands for a program without keeping it. Its resident kept tensors are always the same."""

    passed: frozenset[int]  # but for these, which are the call's inputs


@dataclass
class Program:
    """One capture of a tape, for one set of addresses."""

    steps: list[torch.cuda.CUDAGraph | HostStep | Handover] = field(default_factory=list)
    host_inputs: list[tuple[int, int]] = field(default_factory=list)  # slot and position
    constants: dict[int, Any] = field(default_factory=dict)
    staged: Port = field(default_factory=lambda: Port({}))
    written: Port = field(default_factory=lambda: Port({}))
    cloned: Port = field(default_factory=lambda: Port({}))
    outputs: list[Any] = field(default_factory=list)  # those that stay where they are
    host_outputs: list[tuple[int, int]] = field(default_factory=list)  # index and slot
    passed: list[tuple[int, int]] = field(default_factory=list)  # index and input position
    resident: list[bool] = field(default_factory=list)  # for each kept tensor
    lent: set[int] = field(default_factory=set)  # the kept tensors that stay in the pool
    origin: Origin | None = None
    seconds: float = 0.0  # that capturing it again would take
    draws_on: int | None = None  # its GPU, if it may draw random numbers

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if self.draws_on is None:
            return self._launch(inputs)
        with draws.in_turn(self.draws_on):
            return self._launch(inputs)

    def _launch(self, inputs: Sequence[Any]) -> list[Any]:
        self.staged.fill(inputs)
        env = dict(self.constants)
        for slot, position in self.host_inputs:
            env[slot] = inputs[position]
        outputs = self.outputs.copy()
        for step in self.steps:
            if isinstance(step, HostStep):
                step.run(env)
            elif isinstance(step, Handover):
                step.run(outputs)
            else:
                step.replay()
        self.written.write_back(inputs)
        pools.with_room(lambda: self.cloned.clone_into(outputs))
        for index, slot in self.host_outputs:
            outputs[index] = env[slot]
        for index, position in self.passed:
            outputs[index] = inputs[position]
        return outputs
