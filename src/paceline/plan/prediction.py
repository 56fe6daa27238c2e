"""`paceline.predict`: the scaling model for a job that is known only by a few numbers."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from paceline.plan import links, model
from paceline.plan.constants import FITTED, Constants
from paceline.plan.errors import PlanError
from paceline.plan.model import MOST_GPUS, STRATEGIES, Bottleneck, Cluster, Exchange, Strategy, Work

_SMALLEST, _LARGEST = 1e-9, 1e15
# Assumed where the count is not given. ResNet-50 has 161 tensors, and BERT-large 393.
_TENSORS_AT_A_MILLION, _TENSORS_GROWTH = 55, 1 / 3


@dataclass(frozen=True)
class Prediction:
    samples_per_s: float  # over all GPUs
    low: float  # to `high`: the 80% range
    high: float
    step_ms: float
    efficiency: float  # the share of `samples_per_s` on as many GPUs that each worked alone
    bottleneck: Bottleneck


def predict(
    *,
    step_ms: float,
    batch: float,
    params: float,
    tensors: int | None = None,
    grad_bytes: float = 4,
    strategy: Strategy = "ddp",
    link: str | float,
    gpus_per_node: int,
    nodes: int = 1,
    network: str | float | None = None,
    calls: int = 1,
) -> Prediction:
    """Predict training on several GPUs from one GPU's `step_ms` at a `batch` that each will get.

    The model has `params` parameters in `tensors` tensors, with `grad_bytes` of gradient each.
    `link` and `network` are kinds, such as "pcie4" and "ib100", or GB/s. `calls` is how many times
    a step calls the wrapped model. For "paceline", `step_ms` is one GPU's under `paceline run`.
    Raises ValueError for anything else.
    """
    if strategy not in STRATEGIES:
        raise PlanError(f"unknown strategy {strategy!r:.80}; valid are {', '.join(STRATEGIES)}")
    work = work_of(step_ms, params, tensors, grad_bytes, calls)
    cluster = cluster_of(link, gpus_per_node, nodes, network)
    if strategy == "dp" and cluster.nodes > 1:
        raise PlanError('"dp" drives one machine; valid for several nodes are ddp and paceline')
    estimate = model.estimate(work, strategy, cluster)
    samples = _positive("batch", batch) * cluster.gpus
    rate, low, high = estimate.rates(samples)
    return Prediction(rate, low, high, estimate.ms, work.step_ms / estimate.ms, estimate.bottleneck)


def work_of(
    step_ms: float, params: float, tensors: int | None, grad_bytes: float, calls: int = 1
) -> Work:
    step_ms, calls = _positive("step_ms", step_ms), _count("calls", calls, 10**6)
    params = _positive("params", params)
    size = params * _positive("grad_bytes", grad_bytes)
    if tensors is None:
        tensors = math.ceil(_TENSORS_AT_A_MILLION * (params / 1e6) ** _TENSORS_GROWTH)
    elif (tensors := _count("tensors", tensors, 10**9)) > params:
        raise PlanError(
            f"params is {params:g}, which cannot fill {tensors} tensors; valid is the number of "
            "parameters itself, not millions"
        )
    exchange = Exchange(size, tensors, model.BACKWARD * step_ms)
    return Work(step_ms, (exchange,), calls, calls * size, calls * tensors, model.FORWARD * step_ms)


def cluster_of(
    link: object, gpus_per_node: int, nodes: int, network: object, constants: Constants = FITTED
) -> Cluster:
    nodes = _count("nodes", nodes, MOST_GPUS)
    gpus = _count("gpus_per_node", gpus_per_node, MOST_GPUS) * nodes
    if gpus > MOST_GPUS:
        raise PlanError(f"that is {gpus:,} GPUs; valid are 1 to {MOST_GPUS:,} in all")
    if network in (None, "") and nodes > 1:
        raise PlanError(f"{nodes} nodes need a network; valid are {links.VALID}")
    between = None if network in (None, "") else links.parse(network, "network", constants)
    return Cluster(gpus, links.parse(link, "link", constants), nodes, between)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _positive(name: str, value: Any) -> float:
    if not (_is_number(value) and _SMALLEST <= value <= _LARGEST):
        valid = f"a positive number, from {_SMALLEST:g} to {_LARGEST:g}"
        raise PlanError(f"{name} is {value!r:.80}; valid is {valid}")
    return float(value)


def _count(name: str, value: Any, most: int) -> int:
    if not (_is_number(value) and 1 <= value <= most and value == int(value)):
        raise PlanError(f"{name} is {value!r:.80}; valid is a whole number from 1 to {most:,}")
    return int(value)
