"""Run Adam, AdamW and SGD by PyTorch's fused kernels, with their state as the script knows it.

The swap is beneath `step`, so groups, checkpoints and `GradScaler` see an ordinary optimizer.
"""

import functools
import itertools
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.replay import compat, recording, settings, signals
from paceline.replay.engine import ENGINE
from paceline.replay.patches import Patches
from paceline.replay.tuning import accuracy, budget, operands, store
from paceline.replay.tuning.operands import Lists

FUSED = "a fused optimizer"
Update = Callable[..., None]
_SAMPLE_BYTES = 32 << 20
_RUNS, _MARGIN, _WORSE = 3, 1.05, 2.0

# On a GPU the fused Adam rounds its betas to float32, which moves `1 - beta2` by 1.3e-5 for 0.999.
# Its correction of the bias uses the same betas, so the weights do not show that.
_STATE_ERROR = 1e-4

_verdicts: dict[Hashable, bool] = {}


class _Family(NamedTuple):
    fused: Update
    is_plain: Callable[[dict[str, Any]], bool]  # whether these options mean the same there
    counts_steps: bool  # in its last list


def install(patches: Patches) -> None:
    _verdicts.clear()
    families = {
        "adam": _Family(_adam, _is_plain_adam, True),
        "sgd": _Family(_sgd, _is_plain_sgd, False),
    }
    for name, family in families.items():
        module, updates = compat.optimizer_updates(name)
        for update in updates:
            patches.replace(module, update, _choosing(getattr(module, update), family))


def _choosing(original: Update, family: _Family) -> Update:
    @functools.wraps(original)
    def update(*lists: list[Any], **options: Any) -> None:
        if not compat.is_compiling() and _is_chosen(original, family, list(lists), options):
            ENGINE.note_tuning(FUSED)
            family.fused(*lists, **options)
            # The fused kernels do not, and autograd would then accept a stale graph.
            parameters, _, *state = lists
            compat.raise_versions([*parameters, *itertools.chain(*state)])
        else:
            original(*lists, **options)

    compat.hide_from_compiler(update)
    return update


def _is_plain_adam(options: dict[str, Any]) -> bool:
    if options["has_complex"] or options["capturable"] or options["differentiable"]:
        return False
    # The constructor checks these, but a script can change them, and Python would then raise.
    return all(recording.tested(_is_beta, options[name]) for name in ("beta1", "beta2"))


def _is_beta(number: float) -> bool:
    return bool(0 <= number < 1)


def _is_plain_sgd(options: dict[str, Any]) -> bool:
    # With Nesterov's momentum and no decay, PyTorch's usual update changes `.grad` as well.
    changes_gradients = options["nesterov"] and not recording.tested(bool, options["weight_decay"])
    return not (options["has_sparse_grad"] or changes_gradients)


def _adam(*lists: list[Tensor], **options: Any) -> None:
    *tensors, steps = lists
    counts = torch.stack(steps).to(tensors[0][0].device, torch.float32, non_blocking=True)
    compat.fused_update("adam")(*tensors, list(counts.unbind()), **options)
    compat.foreach_add(steps, 1)


def _sgd(*lists: list[Tensor], **options: Any) -> None:
    compat.fused_update("sgd")(*lists, **options)


def _is_chosen(original: Update, family: _Family, lists: Lists, options: dict[str, Any]) -> bool:
    has_tensors = any(isinstance(option, Tensor) for option in options.values())
    if settings.active.tune is None or not lists[0] or has_tensors or torch.is_grad_enabled():
        return False
    if not family.is_plain(options):
        return False
    if (weights := operands.name_if_fit(lists, family.counts_steps)) is None:
        return False
    work = (original.__name__, weights, *(name for name, on in options.items() if on is True))
    key = (lists[0][0].device, work)
    if key not in _verdicts:
        # A verdict must never change, or an audit would find other operations than it recorded.
        is_free = not recording.is_going_well() and budget.total() > 0
        _verdicts[key] = is_free and signals.held(_judge, original, family, lists, options, work)
    return _verdicts[key] and not any(item is None for part in lists for item in part)


def _judge(
    original: Update, family: _Family, lists: Lists, options: dict[str, Any], work: Hashable
) -> bool:
    sizes = itertools.accumulate(parameter.nbytes for parameter in lists[0])
    count = max(1, sum(size <= _SAMPLE_BYTES for size in sizes))

    def copies(dtype: torch.dtype) -> Lists:
        # A momentum that is yet to be made starts as the gradient.
        pairs = (zip(part[:count], lists[1], strict=False) for part in lists)
        return [[(g if x is None else x).to(dtype, copy=True) for x, g in part] for part in pairs]

    with budget.spending():
        try:
            dtype = lists[0][0].dtype
            runs = [(original, copies(dtype)), (family.fused, copies(dtype))]
            runs.append((original, copies(torch.float64)))
            for update, given in runs:
                update(*given, **options)
            joined = ([_joined(part) for part in given if part] for _, given in runs)
            weights, *others = map(accuracy.error, *joined)
            if not weights.is_within(_WORSE) or any(e.candidate > _STATE_ERROR for e in others):
                return False
            return _is_faster(runs[:2], options, work)
        except Exception:  # as for a device or an option that the fused kernels lack
            return False


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _is_faster(runs: list[tuple[Update, Lists]], options: dict[str, Any], work: Hashable) -> bool:
    # Ranks that chose differently would let their weights drift apart.
    if settings.active.mode != "auto" or compat.is_distributed():
        return True
    device = runs[0][1][0][0].device
    key = store.key(store.digest(work), device)
    if (saved := store.load(key, bool)) is None:
        usual, fused = (min(_seconds(*run, options) for _ in range(_RUNS)) for run in runs)
        store.save(key, saved := fused * _MARGIN < usual)
    return saved


def _seconds(update: Update, lists: Lists, options: dict[str, Any]) -> float:
    def now() -> float:
        if lists[0][0].is_cuda:
            torch.cuda.synchronize(lists[0][0].device)
        return time.perf_counter()

    begun = now()
    update(*lists, **options)
    return now() - begun
