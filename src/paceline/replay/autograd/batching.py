"""Backward passes with `create_graph` under `vmap`, as a vectorized Jacobian makes.

Autograd never sees a batched tensor, only the plain one inside it. So the pass is differentiated,
and joined to the script's graph, on those.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from paceline.replay import compat

Grads = Sequence[Tensor | None]
Differentiate = Callable[..., list[Tensor | None]]


def is_needed(grads: Grads) -> bool:
    return compat.is_transforming() or any(g is not None and compat.is_batched(g) for g in grads)


def on_plain_tensors(
    grads: Grads,
    differentiate: Differentiate,
    run: Callable[[Grads, Differentiate], list[Tensor | None]],
) -> list[Tensor | None]:
    """`run` gets plain gradients and a function on plain tensors, and gives plain results."""
    plain, given = _peeled(grads)
    found: list[compat.Batches] = []

    def batched(seeds: Grads, *rest: Any) -> list[Tensor | None]:
        outside.close()
        results, found[:] = _peeled(differentiate(_wrapped(seeds, given), *rest))
        outside.enter_context(compat.outside_transforms())
        return results

    with contextlib.ExitStack() as outside:
        outside.enter_context(compat.outside_transforms())
        results = run(plain, batched)
    return _wrapped(results, found)


def _peeled(grads: Grads) -> tuple[list[Tensor | None], list[compat.Batches]]:
    pairs = [(None, []) if grad is None else compat.unbatched(grad) for grad in grads]
    if any(tensor is not None and _has_derivative(tensor) for tensor, _ in pairs):
        raise RuntimeError(
            "Paceline cannot apply torch.func or forward-mode differentiation to a backward pass "
            "with create_graph=True through a replayed call. Name the module in --skip."
        )
    return [tensor for tensor, _ in pairs], [batches for _, batches in pairs]


def _has_derivative(tensor: Tensor) -> bool:
    return compat.is_transformed(tensor) or forward_ad.unpack_dual(tensor).tangent is not None


def _wrapped(grads: Grads, batches: list[compat.Batches]) -> list[Tensor | None]:
    pairs = zip(grads, batches, strict=True)
    return [None if grad is None else compat.batched(grad, each) for grad, each in pairs]
