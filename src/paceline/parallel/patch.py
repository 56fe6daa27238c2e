"""Route `nn.DataParallel` and the functions of `torch.nn.parallel` to resident replicas."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline import tracebacks
from paceline.parallel import anywhere, crew, devices, forward, handles
from paceline.parallel.devices import are_known
from paceline.parallel.ranks import patch as ranks
from paceline.replay import compat
from paceline.replay import patch as replay_patch
from paceline.replay.engine import ENGINE
from paceline.replay.finding import survey
from paceline.replay.patches import Patches
from paceline.replay.settings import Settings

# Surveys go by these too, since a script without an optimizer may call no region.
_CALLS = ("__call__", "forward", "data_parallel")

_undo = Patches()
_patched: set[str] = set()


def install(settings: Settings) -> None:
    """Call it after replay's `install`, whose patch of `forward` this has to wrap."""
    devices.replicas = settings.replicas
    if settings.mode == "off" and settings.replicas is None:
        return
    _wrap(nn.DataParallel, "forward", _forward)
    _wrap(nn.DataParallel, "parallel_apply", _dropping_original(forward.apply_for_wrapper))
    functions: dict[str, Callable[..., Any]] = {
        "data_parallel": forward.data_parallel,
        "replicate": _replicate,
        "parallel_apply": _parallel_apply,
    }
    for name, function in functions.items():
        modules = (compat.PARALLEL_MODULES[name], compat.PARALLEL_MODULES["data_parallel"])
        for owner in {nn.parallel, *modules}:
            _wrap(owner, name, function)
    if settings.replicas:
        _wrap(nn.DataParallel, "__init__", _initialise)
        _wrap(nn.DataParallel, "__call__", _call_as_placed)
        _allow_any_device()
    if settings.mode != "off" and torch.distributed.is_available():
        ranks.install(_wrap, _undo)


def install_for(wrapper: Any) -> None:
    """The little that `paceline.DataParallel` needs when nothing else is enabled."""
    if len(wrapper.device_ids) > 1 and not replay_patch.is_installed():
        replay_patch.install(Settings(), takes_all=False)
    if devices.CPU in wrapper.device_ids:
        _allow_any_device()


def uninstall() -> None:
    devices.replicas = None
    crew.forget()
    _patched.clear()
    _undo.close()


def _allow_any_device() -> None:
    if "anywhere" not in _patched:
        _patched.add("anywhere")
        for stand_in in anywhere.STAND_INS:
            _wrap(*stand_in)


def _wrap(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Replace an attribute by `function`, whose first argument is the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling():
            return original(*args, **kwargs)
        try:
            if name in _CALLS and ENGINE.is_survey_due():
                work = functools.partial(function, original, *args, **kwargs)
                return ENGINE.surveyor("replicas", work)
            return survey.unobserved(function, original, *args, **kwargs)
        except BaseException as error:
            tracebacks.strip(error)
            raise

    compat.hide_from_compiler(call)
    _undo.replace(owner, name, call)


def _dropping_original(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda original, *args, **kwargs: function(*args, **kwargs)


def _forward(original: Any, wrapper: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    return forward.of_wrapper(wrapper, inputs, kwargs, functools.partial(original, wrapper))


def _replicate(original: Any, network: Any, devices: Any, detach: bool = False) -> Any:
    return (handles.replicate if are_known() else original)(network, devices, detach)


def _parallel_apply(
    original: Any, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None
) -> Any:
    return (handles.parallel_apply if are_known() else original)(
        modules, inputs, kwargs_tup, devices
    )


def _call_as_placed(original: Any, wrapper: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    """Under `--replicas`, a subclass's own code sees the ids in use, and a pickle the script's."""
    own, ids = vars(wrapper), devices.place(wrapper.device_ids)
    given = own["device_ids"]
    own["device_ids"] = [] if ids == (devices.CPU,) else list(ids)
    try:
        return original(wrapper, *inputs, **kwargs)
    finally:
        own["device_ids"] = given


def _initialise(
    original: Any,
    wrapper: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    """Under `--replicas`, a script may name GPUs that this machine lacks."""
    ids = None if device_ids is None else devices.ids_of(device_ids)
    output = None if output_device is None else devices.id_of(output_device)
    original(wrapper, module, ids, output, dim)
    wrapper.dim = dim  # PyTorch leaves these out without a GPU
    if not wrapper.device_ids:
        wrapper.output_device, wrapper.src_device_obj = devices.CPU, devices.device(devices.CPU)
