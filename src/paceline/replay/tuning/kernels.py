"""Compile a group of operations with Inductor."""

import contextlib
import logging
import random
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from paceline.replay import compat
from paceline.replay.backends import copies
from paceline.replay.patches import Patches
from paceline.replay.tape import Op, Tape, Value
from paceline.replay.tuning import norms

_OPTIONS = {
    # Or it keeps a process for each core, and may wait for ever if the one that leads them dies.
    "compile_threads": 1,
    "emulate_precision_casts": True,  # or it would keep half-precision temporaries in float32
    "joint_graph_constant_folding": False,  # which takes `x * 0` to be zero
    "pattern_matcher": False,
    "triton.cudagraphs": False,
}
_LOGGERS = ("torch", "filelock", "triton")


class Unfit(Exception):
    """The compiler did its work, and the result will not do."""


class Kernel:
    """Takes the piece's inputs and gives its outputs."""

    __name__ = "fused"

    def __init__(self, piece: Tape) -> None:
        self._outputs = [piece.tensor(slot) for slot in piece.outputs]
        samples = sample_inputs(piece)
        options: dict[str, Any] = _OPTIONS | compat.inductor_determinism()
        if piece.gpu is None:  # or a sum takes any threads added later, and overruns its array
            options["cpp.threads"] = torch.get_num_threads()
        with _unnoticed(piece):
            graph = make_fx(_traceable(piece), tracing_mode="fake")(*samples)
            self._compiled = compat.compile_graph(graph, samples, options)
            results = self(*samples)  # which also settles each kernel's launch parameters
        storages = [compat.storage_id(tensor) for tensor in (*samples, *results)]
        if len(set(storages)) < len(storages):
            raise Unfit("the compiled results share memory")

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        # Batch norm does not raise its statistics' versions, and the compiled code would.
        results = self._compiled(*(tensor.data for tensor in inputs))
        return list(map(_as_recorded, results, self._outputs))


def sample_inputs(piece: Tape) -> list[Tensor]:
    """Positive numbers that differ for each input, from generators that are not the script's."""
    samples = []
    for seed, value in enumerate(map(piece.tensor, piece.inputs)):
        tensor = copies.allocate(value.shape, value.stride, value.dtype, value.device, 0)
        whole = compat.over(tensor.untyped_storage(), value.dtype, 0, [_span(tensor)], [1])
        generator = torch.Generator(value.device).manual_seed(seed)
        if value.dtype.is_floating_point:
            whole.uniform_(0.5, 1.5, generator=generator)
        else:
            whole.random_(*((0, 2) if value.dtype is torch.bool else (1, 4)), generator=generator)
        samples.append(tensor)
    return samples


def _span(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _lies_as(tensor: Tensor, value: Value) -> bool:
    return 0 in value.shape or copies.lie_alike(value.shape, tensor.stride(), value.stride)


def _as_recorded(tensor: Tensor, value: Value) -> Tensor:
    if tensor.shape != value.shape or not _lies_as(tensor, value):
        raise Unfit("a compiled result has another layout")
    is_exact = tensor.stride() == value.stride
    return tensor if is_exact else tensor.as_strided(value.shape, value.stride)


def _traceable(piece: Tape) -> Callable[..., list[Tensor]]:
    ops = [replace(op, func=norms.portable(op)) for op in piece.ops]

    def run(*inputs: Tensor) -> list[Tensor]:
        env = piece.environment(inputs)
        for op in ops:
            op.run(env)
            _lay_out(op, piece, env)
        return [env[slot] for slot in piece.outputs]

    return run


def _lay_out(op: Op, piece: Tape, env: list[Any]) -> None:
    """A formula may lay its result out otherwise than the kernel did, which a view would notice."""
    for slot in () if op.is_view else op.outs:
        if slot is not None and env[slot] is not None:
            tensor, value = env[slot], piece.tensor(slot)
            if tensor.shape == value.shape and not _lies_as(tensor, value):
                env[slot] = tensor.new_empty_strided(value.shape, value.stride).copy_(tensor)


@contextlib.contextmanager
def _unnoticed(piece: Tape) -> Iterator[None]:
    """The compiler draws random numbers, calls modules and changes settings of the process."""
    from paceline.replay.engine import ENGINE  # which imports this module in the end

    devices: Sequence[int] = [] if piece.gpu is None else [piece.gpu.index]
    state, limit, folder = random.getstate(), sys.getrecursionlimit(), tempfile.tempdir
    try:
        with (
            ENGINE.hushed(),
            torch.random.fork_rng(devices),
            warnings.catch_warnings(),
            _unlogged(),
            compat.above_autograd(),
            torch.no_grad(),
            Patches() as patches,
        ):
            # Even a hidden bar starts a thread, and its lock fixes multiprocessing's start method.
            patches.replace(*compat.progress_bar())
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(state)
        sys.setrecursionlimit(limit)
        tempfile.tempdir = folder


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Torch logs a traceback for some errors before it raises them, and filelock logs each lock."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or record.name.partition(".")[0] not in _LOGGERS

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    with contextlib.ExitStack() as stack:
        for handler in {each for logger in loggers for each in getattr(logger, "handlers", ())}:
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield
