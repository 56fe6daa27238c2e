"""What `nn.DataParallel.forward` and `data_parallel` do under Paceline."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import scatter_gather

from paceline.parallel import crew, devices, handles, pytorch
from paceline.parallel.job import Copying, Job
from paceline.parallel.modes import Modes
from paceline.replay import compat
from paceline.replay.refusal import OWN_CODE

_STANDARD_FILES = (compat.PARALLEL_MODULES["data_parallel"].__file__, *OWN_CODE)


def of_wrapper(
    wrapper: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any], original: Callable[..., Any]
) -> Any:
    ids = devices.place(wrapper.device_ids)
    if ids == (devices.CPU,):
        return wrapper.module(*inputs, **kwargs)
    if len(ids) < 2 or not devices.are_known(ids):
        return original(*inputs, **kwargs)
    crew.announce()
    if not hasattr(wrapper, "dim"):  # made without a GPU, before `--replicas` took effect
        wrapper.dim, wrapper.output_device = 0, devices.CPU
    args, named = _or_nothing(*wrapper.scatter(inputs, kwargs, list(ids)))
    if _has_own_steps(wrapper):
        _require_on_first(wrapper.module, ids)
        replicas = wrapper.replicate(wrapper.module, list(ids[: len(args)]))
        outputs = wrapper.parallel_apply(replicas, args, named)
    else:
        outputs = _replicas(wrapper.module, ids[: len(args)], args, named, wrapper.dim, wrapper)
    return wrapper.gather(outputs, wrapper.output_device)


def apply_for_wrapper(wrapper: Any, replicas: Any, inputs: Any, kwargs: Any) -> list[Any]:
    ids = devices.place(wrapper.device_ids)
    if not devices.are_known(ids):
        return pytorch.PARALLEL_APPLY(replicas, inputs, kwargs, ids[: len(replicas)])  # type: ignore[no-any-return]
    return handles.parallel_apply(replicas, inputs, kwargs, ids[: len(replicas)])


def data_parallel(
    original: Callable[..., Any],
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[Any] | None = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    wanted = range(torch.cuda.device_count()) if device_ids is None else device_ids
    ids = devices.place(devices.ids_of(wanted))
    if devices.replicas is None and (len(ids) < 2 or not devices.are_known()):
        return original(module, inputs, device_ids, output_device, dim, module_kwargs)
    crew.announce()
    given = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    args, named = _or_nothing(*scatter_gather.scatter_kwargs(given, module_kwargs, ids, dim))
    if len(ids) == 1:
        return module(*args[0], **named[0])
    outputs = _replicas(module, ids[: len(args)], args, named, dim)
    return scatter_gather.gather(outputs, ids[0] if output_device is None else output_device, dim)


def _or_nothing(args: Any, named: Any) -> tuple[Any, Any]:
    return (args, named) if args or named else (((),), ({},))


def _has_own_steps(wrapper: Any) -> bool:
    """Whether a subclass or a patch has replaced one of the two steps that see the replicas."""
    steps = (
        getattr(step, "__func__", None) for step in (wrapper.replicate, wrapper.parallel_apply)
    )
    files = (getattr(getattr(step, "__code__", None), "co_filename", "") for step in steps)
    return not all(file.startswith(_STANDARD_FILES) for file in files)


def _replicas(
    module: nn.Module, ids: tuple[int, ...], args: Any, named: Any, dim: int, wrapper: Any = None
) -> Any:
    # The wrapper detaches when grad mode is off, and `data_parallel` never does.
    own, copying = crew.of(module), Copying.now(wrapper is not None and not torch.is_grad_enabled())
    if (blueprint := own.prepare(module, ids, wrapper)) is None:
        _require_on_first(module, ids)
        replicas = pytorch.replicate(module, ids, copying.detached)
        return pytorch.parallel_apply(replicas, args, named, ids)
    shares = pytorch.shares(args, named)
    return own.run(Job(module, blueprint, shares, Modes.now(ids), copying, False), dim)


def _require_on_first(module: nn.Module, ids: Sequence[int]) -> None:
    first = devices.device(ids[0])
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.device != first:
            raise RuntimeError(  # in PyTorch's words
                f"module must have its parameters and buffers on device {first} (device_ids[0]) "
                f"but found one of them on device: {tensor.device}"
            )
