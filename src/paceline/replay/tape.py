"""A tape: straight-line operations over numbered slots, each holding a tensor or a number."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from paceline.replay import collectives, compat

_CHECKS_FLOATS = ("binary_cross_entropy", "_assert_async", "histc", "histogram", "_histogram")


@dataclass(slots=True, unsafe_hash=True)
class Ref:
    """An argument that is the contents of a slot."""

    slot: int


class Value(NamedTuple):
    """The tensor in a slot, as it was when recorded."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: int  # equal for slots that share memory
    counter: int  # equal for slots that share a version counter

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(slots=True)
class Op:
    """One ATen operation, or one step of arithmetic on Python numbers."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    outs: tuple[int | None, ...] = ()  # a slot for each new item of the flattened result
    writes: tuple[int, ...] = ()  # the slots that it changes in place
    grad: bool = False  # grad mode, which a few kernels consult too
    is_view: bool = False
    is_random: bool = False
    reads: tuple[int, ...] = field(init=False)
    _call: Callable[..., Any] = field(init=False)
    _direct: tuple[tuple[int, int], ...] = field(init=False)
    _is_flat: bool = field(init=False)

    def __post_init__(self) -> None:
        self._call = compat.direct(self.func)
        self._direct = tuple([(i, a.slot) for i, a in enumerate(self.args) if type(a) is Ref])
        self.reads = tuple([a.slot for a in self.arguments() if type(a) is Ref])
        self._is_flat = len(self.reads) == len(self._direct)

    @property
    def name(self) -> str:
        """Without its overload, as in `add_`."""
        return str(getattr(self.func, "__name__", "")).partition(".")[0]

    @property
    def is_collective(self) -> bool:
        return self.func is collectives.all_gather or self.func is collectives.all_reduce

    @property
    def is_arithmetic(self) -> bool:
        """On a tape as it was recorded, whether it works on Python numbers."""
        return not (isinstance(self.func, compat.OpOverload) or self.is_view or self.is_collective)

    def arguments(self) -> list[Any]:
        return flatten((*self.args, *self.kwargs.values()))

    def substituted(self, change: Callable[[Ref], Any]) -> "Op":
        args, kwargs = self._map(change)
        return replace(self, args=tuple(args), kwargs=kwargs)

    def _map(self, change: Callable[[Ref], Any]) -> tuple[list[Any], dict[str, Any]]:
        def visit(item: Any) -> Any:
            if type(item) is list:
                return [change(part) if type(part) is Ref else part for part in item]
            return change(item) if type(item) is Ref else item

        return [visit(a) for a in self.args], {k: visit(v) for k, v in self.kwargs.items()}

    def call(self, env: Any) -> Any:
        """Run the operation on the contents of `env`, which is indexed by slot."""
        if self._is_flat:
            args, kwargs = list(self.args), self.kwargs
            for position, slot in self._direct:
                args[position] = env[slot]
        else:
            args, kwargs = self._map(lambda ref: env[ref.slot])
        return self._call(*args, **kwargs)

    def run(self, env: Any) -> None:
        """Run the operation and put its results in `env`."""
        result = self.call(env)
        if self.outs:
            for slot, item in zip(self.outs, flatten((result,)), strict=True):
                if slot is not None:
                    env[slot] = item


@dataclass(frozen=True, eq=False)
class Tape:
    inputs: tuple[int, ...]
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    values: tuple[Value | None, ...]  # by slot; None for a number

    def tensor(self, slot: int) -> Value:
        value = self.values[slot]
        assert value is not None
        return value

    def storages(self, slots: Iterable[int]) -> set[int]:
        return {value.storage for slot in slots if (value := self.values[slot]) is not None}

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the inputs whose memory the tape changes."""
        storages = self.storages(slot for op in self.ops for slot in op.writes)
        values = (self.values[slot] for slot in self.inputs)
        return tuple(i for i, value in enumerate(values) if value and value.storage in storages)

    @property
    def written_bytes(self) -> int:
        return sum(self.tensor(self.inputs[position]).nbytes for position in self.written)

    @cached_property
    def reshaped(self) -> frozenset[int]:
        """The slots whose sizes or strides change in place. `values` has those they began with."""
        return frozenset(
            slot
            for op in self.ops
            for slot in op.writes
            if torch.Tag.inplace_view in getattr(op.func, "tags", ())
            or 0 in self.tensor(slot).shape  # which `out=` resizes
        )

    @cached_property
    def generators(self) -> tuple[torch.Generator, ...]:
        """Those that it may draw from."""
        random = [op for op in self.ops if op.is_random]
        found = [a for op in random for a in op.arguments() if isinstance(a, torch.Generator)]
        if random:
            found.append(torch.default_generator)
            found += [torch.cuda.default_generators[self.gpu.index]] if self.gpu else []
        return tuple(found)

    @cached_property
    def communicates(self) -> bool:
        return any(op.is_collective for op in self.ops)

    @cached_property
    def risky_part(self) -> "Tape":
        """Up to the last operation that may reject its data, such as an index out of range.

        On a GPU that is none of it: a kernel's error ends the process's use of the device.
        """
        ops = self.ops if self.gpu is None else ()
        end = max((i + 1 for i, op in enumerate(ops) if self.may_reject(op)), default=0)
        return replace(self, ops=ops[:end])

    def may_reject(self, op: Op) -> bool:
        if op.is_random or op.name.startswith(_CHECKS_FLOATS):
            return True
        values = (self.values[slot] for slot in op.reads)
        return any(value and value.dtype in (torch.int64, torch.int32) for value in values)

    def rejecting_on_host(self) -> Op | None:
        """In a GPU's tape, an operation whose error a script could survive, with nothing undone."""
        for op in self.ops if self.gpu is not None else ():
            values = (self.values[slot] for slot in (*op.reads, *op.outs) if slot is not None)
            devices = {value.device.type for value in values if value}
            if devices == {"cpu"} and not op.is_view and self.may_reject(op):
                return op
        return None

    @cached_property
    def gpu(self) -> torch.device | None:
        return next((v.device for v in self.values if v and v.device.type == "cuda"), None)

    @cached_property
    def dead_after(self) -> tuple[tuple[int, ...], ...]:
        """For each operation, the slots that nothing later needs."""
        live = set(self.outputs)
        dead = []
        for op in reversed(self.ops):
            slots = {slot for slot in (*op.reads, *op.outs) if slot is not None} - live
            live |= slots
            dead.append(tuple(slots))
        return tuple(reversed(dead))

    def peak_bytes(self) -> int:
        """The most GPU memory that the tape's own tensors hold at once."""
        given = self.storages(self.inputs)
        users: dict[int, int] = {}
        sizes: dict[int, int] = {}
        live = peak = 0
        for op, dead in zip(self.ops, self.dead_after, strict=True):
            for slot in op.outs:
                if slot is not None and (value := self.values[slot]) and value.storage not in given:
                    if value.storage not in sizes:
                        sizes[value.storage] = value.nbytes if value.device.type == "cuda" else 0
                        live += sizes[value.storage]
                    users[value.storage] = users.get(value.storage, 0) + 1
            peak = max(peak, live)
            for slot in dead:
                if (value := self.values[slot]) and value.storage in users:
                    users[value.storage] -= 1
                    live -= 0 if users[value.storage] else sizes[value.storage]
        return peak

    def beginning(self, kernels: int) -> "Tape":
        """Its first operations, with no outputs, and so needing little memory."""
        counts = itertools.accumulate(not op.is_view for op in self.ops)
        return replace(self, ops=self.ops[: sum(n <= kernels for n in counts)], outputs=())

    def environment(self, inputs: Sequence[Any]) -> list[Any]:
        env: list[Any] = [None] * len(self.values)
        for slot, item in zip(self.inputs, inputs, strict=True):
            env[slot] = item
        return env


def flatten(items: Iterable[Any]) -> list[Any]:
    flat = []
    for item in items:
        if isinstance(item, (list, tuple)):
            flat += flatten(item)
        else:
            flat.append(item)
    return flat


def pruned(tape: Tape, done_ahead: Iterable[Op] = (), wanted: Iterable[int] = ()) -> Tape:
    """Without the unused views, copies and operations in `done_ahead`. Any other might raise."""
    spare = set(map(id, done_ahead))
    live = {*tape.outputs, *wanted}
    ops = []
    for op in reversed(tape.ops):
        is_spare = op.is_view or op.func is torch.ops.aten.clone.default or id(op) in spare
        if op.writes or not is_spare or not live.isdisjoint(op.outs):
            live.update(op.reads)
            ops.append(op)
    return replace(tape, ops=tuple(reversed(ops)))


def numbers_first(tape: Tape) -> Tape:
    """With what follows from its input numbers alone at the start, where it splits no graph."""
    numbers = {slot for slot in tape.inputs if tape.values[slot] is None}
    if not numbers:
        return tape
    early, late = [], []
    for op in tape.ops:
        is_movable = op.is_arithmetic or op.func is torch.ops.aten.scalar_tensor.default
        if is_movable and op.reads and numbers.issuperset(op.reads):
            early.append(op)
            numbers.update(slot for slot in op.outs if slot is not None and op.is_arithmetic)
        else:
            late.append(op)
    return replace(tape, ops=(*early, *late))


def sliced(tape: Tape, slots: Sequence[int]) -> Tape:
    """Only the operations and inputs that decide the contents of `slots`."""
    live, storages = set(slots), tape.storages(slots)
    ops = []
    for op in reversed(tape.ops):
        if not live.isdisjoint(op.outs) or not storages.isdisjoint(tape.storages(op.writes)):
            live.update(op.reads)
            storages |= tape.storages(op.reads)
            ops.append(op)
    inputs = tuple(slot for slot in tape.inputs if slot in live)
    return Tape(inputs, tuple(reversed(ops)), tuple(slots), tape.values)
