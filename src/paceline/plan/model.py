"""What a step takes on several GPUs: one GPU's work, plus what each strategy adds to it."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from paceline.observe.sizing.record import Bucket
from paceline.plan.constants import FITTED, Constants
from paceline.plan.links import Link

Strategy = Literal["dp", "ddp", "paceline"]
Bottleneck = Literal[
    "gpu",  # computing
    "host",  # one Python launching one GPU's kernels
    "cpu",  # computing, in a run without a GPU
    "loader",
    "link",
    "network",
    "latency",  # of small collectives
    "bookkeeping",  # DDP's hooks and copies
    "stragglers",
    "replication",  # the host's work for each replica's weights
    "gil",
]
Costs = dict[Bottleneck, float]  # in milliseconds
STRATEGIES: tuple[Strategy, ...] = ("dp", "ddp", "paceline")
MOST_GPUS = 1024
FORWARD, BACKWARD = 1 / 3, 2 / 3  # of a step where they were not timed, by their arithmetic

_BUCKET = 25 * 2**20  # DDP's default
_RESIDENT_PIECES = 4  # in which Paceline's replicas send their gradients
_RESIDENT_MS, _RESIDENT_MS_A_REPLICA = 0.021, 0.0023  # a weight tensor; from benchmarks/host.py
_SCATTER_MS = 0.1  # assumed, for each replica of a call: its thread, its input and its result
_SYNC_NORM_MS = 0.25  # assumed: the host's work and wait in one layer, forward and backward
_HOST_DOUBT = 1.4  # Python runs up to 1.9 times as fast on one host as on another
_NOTABLE = 0.15  # of the step: a loss that is named before the work itself


@dataclass(frozen=True)
class Exchange:
    """The gradients that one update needs from every GPU."""

    bytes: float
    tensors: float
    backward_ms: float
    buckets: tuple[Bucket, ...] = ()  # if they were timed


@dataclass(frozen=True)
class Work:
    """One GPU's step, when it is alone and never waits for a batch."""

    step_ms: float
    exchanges: tuple[Exchange, ...]
    # Summed over the step's model calls, since a DataParallel copies the model for each.
    calls: float
    weight_bytes: float
    weight_tensors: float
    forward_ms: float
    launching_ms: float | None = None  # the host's part of `forward_ms`
    sync_norms: float = 0.0
    collectives: float = 0.0  # the script's own
    limit: Bottleneck = "gpu"


@dataclass(frozen=True)
class Cluster:
    gpus: int  # in all
    link: Link
    nodes: int = 1
    network: Link | None = None

    @property
    def gpus_per_node(self) -> int:
        return -(-self.gpus // self.nodes)

    def slowest(self) -> tuple[Bottleneck, Link]:
        if self.nodes == 1 or self.network is None:
            return "link", self.link
        if self.gpus_per_node > 1 and self.link.gb_s < self.network.gb_s:
            return "link", self.link
        return "network", self.network

    def latency_ms(self) -> float:
        """Of one all-reduce: a ring inside a machine, and a tree between machines."""
        between_ms = self.network.hop_ms * math.log2(self.nodes) if self.network else 0.0
        return 2 * (self.link.hop_ms * (self.gpus_per_node - 1) + between_ms)

    def all_reduce_ms(self, size: float) -> float:
        """Without its latency."""
        return 2 * (self.gpus - 1) / self.gpus * size / self.slowest()[1].gb_s / 1e6


@dataclass(frozen=True)
class Estimate:
    """A step's milliseconds, and their 80% range."""

    ms: float
    least_ms: float
    most_ms: float
    bottleneck: Bottleneck

    def rates(self, samples: float) -> tuple[float, float, float]:
        """Samples a second: the likeliest, the low and the high."""
        return (
            1000 * samples / self.ms,
            1000 * samples / self.most_ms,
            1000 * samples / self.least_ms,
        )


def estimate(
    work: Work, strategy: Strategy, cluster: Cluster, constants: Constants = FITTED
) -> Estimate:
    if cluster.gpus == 1:
        return Estimate(work.step_ms, work.step_ms, work.step_ms, work.limit)
    losses = _LOSSES["ddp" if cluster.nodes > 1 else strategy]
    doubt = constants.doubt if losses is _ddp else _HOST_DOUBT

    def bound(direction: int) -> float:
        costs = losses(work, _slowed(cluster, direction), constants)
        sending_ms = costs.pop(cluster.slowest()[0])
        own_ms = work.step_ms * (1 + direction * constants.step_doubt)
        return float(own_ms + sending_ms + sum(costs.values()) * doubt**direction)

    costs = losses(work, cluster, constants)
    lost_ms = sum(costs.values())
    is_notable = lost_ms > _NOTABLE * (work.step_ms + lost_ms)
    bottleneck = max(costs, key=costs.__getitem__) if is_notable else work.limit
    return Estimate(work.step_ms + lost_ms, bound(-1), bound(1), bottleneck)


def _ddp(work: Work, cluster: Cluster, constants: Constants) -> Costs:
    sending_ms = bookkeeping_ms = 0.0
    for exchange in work.exchanges:
        sending_ms += _exposed_ms(exchange, cluster, constants)
        bookkeeping_ms += exchange.tensors * constants.hook_ms
        bookkeeping_ms += exchange.bytes / constants.bucket_gb_s / 1e6
    collectives = len(work.exchanges) + work.collectives + 2 * work.sync_norms
    return {
        cluster.slowest()[0]: sending_ms,
        "latency": collectives * cluster.latency_ms() + work.sync_norms * _SYNC_NORM_MS,
        "bookkeeping": bookkeeping_ms,
        "stragglers": work.step_ms * constants.straggling * math.log2(cluster.gpus),
    }


def _exposed_ms(exchange: Exchange, cluster: Cluster, constants: Constants) -> float:
    """How long the all-reduces go on after the backward pass. They run one after another."""
    if exchange.buckets:
        done_ms = -cluster.latency_ms()  # which is counted once elsewhere
        for bucket in exchange.buckets:
            done_ms = max(done_ms + cluster.latency_ms(), bucket.ready * exchange.backward_ms)
            done_ms += cluster.all_reduce_ms(bucket.bytes)
        return max(0.0, done_ms - exchange.backward_ms)
    earlier = max(0.0, exchange.bytes - _BUCKET)  # the last bucket is ready only at the end
    early_ms = cluster.all_reduce_ms(earlier) + earlier / _BUCKET * cluster.latency_ms()
    hidden_ms = constants.overlap * min(early_ms, exchange.backward_ms)
    return early_ms - hidden_ms + cluster.all_reduce_ms(exchange.bytes - earlier)


def _data_parallel(work: Work, cluster: Cluster, constants: Constants) -> Costs:
    """The weights go out before each call and the gradients come back after, with no overlap."""
    launching_ms = work.launching_ms
    if launching_ms is None:
        launching_ms = min(work.forward_ms, work.weight_tensors * constants.launch_ms)
    each_ms = work.weight_tensors * constants.replicate_ms + work.calls * _SCATTER_MS
    return {
        "link": _copying_ms(work, cluster) * (2 if work.exchanges else 1),
        "replication": cluster.gpus * each_ms,
        "gil": max(0.0, cluster.gpus * launching_ms * constants.contention - work.forward_ms),
    }


def _resident(work: Work, cluster: Cluster, constants: Constants) -> Costs:
    """The same copies, but gradients overlap with backward, and a replica is one launch."""
    copying_ms = _copying_ms(work, cluster)
    returning_ms = copying_ms if work.exchanges else 0.0
    backward_ms = sum(each.backward_ms for each in work.exchanges)
    hidden_ms = constants.overlap * min(returning_ms * (1 - 1 / _RESIDENT_PIECES), backward_ms)
    each_ms = work.weight_tensors * _RESIDENT_MS_A_REPLICA + work.calls * _SCATTER_MS
    # The host's checks run while the GPUs work, and cost only what they take beyond that.
    checks_ms = work.weight_tensors * _RESIDENT_MS * (1.0 if work.exchanges else FORWARD)
    return {
        "link": copying_ms + returning_ms - hidden_ms,
        "replication": cluster.gpus * each_ms + max(0.0, checks_ms - work.step_ms),
    }


def _copying_ms(work: Work, cluster: Cluster) -> float:
    """NCCL passes a copy along a chain, so more GPUs add only hops."""
    hops_ms = work.calls * (cluster.gpus - 1) * cluster.link.hop_ms
    return work.weight_bytes / cluster.link.one_way_gb_s / 1e6 + hops_ms


def _slowed(cluster: Cluster, direction: int) -> Cluster:
    """With the links at one end of their range. The slower stays the one that limits."""
    factor = cluster.slowest()[1].doubt ** direction

    def slowed(link: Link) -> Link:
        speeds = link.gb_s / factor, link.one_way_gb_s / factor
        return dataclasses.replace(link, gb_s=speeds[0], one_way_gb_s=speeds[1])

    network = cluster.network and slowed(cluster.network)
    return dataclasses.replace(cluster, link=slowed(cluster.link), network=network)


_LOSSES: dict[Strategy, Callable[[Work, Cluster, Constants], Costs]] = {
    "ddp": _ddp,
    "dp": _data_parallel,
    "paceline": _resident,
}
