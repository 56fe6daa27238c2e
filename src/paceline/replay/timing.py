"""Time a few calls as written and a few replayed, forward and backward, and pick the winner.

Each timed part starts and ends with an idle GPU, so that no other work counts towards it.
A busy host can slow all of one side's calls, so a close win is timed again from time to time.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.replay import compat, settings
from paceline.replay.autograd import graph
from paceline.replay.refusal import Refusal

_SAMPLES, _ENOUGH_SECONDS = 3, 0.1  # whichever comes first
_TO_LOSE = 2  # samples, since a garbage collection may have fallen in one
_PATIENCE = 12  # replayed calls to wait for backward passes to time
# A replay has costs outside its samples, such as autograd's for each of its inputs.
_GPU_MARGIN, _CPU_MARGIN = 1.02, 1.10
_HOST_SHARE = 0.5  # a call whose Python takes less of its time than this is waiting for the GPU
_BEYOND_NOISE = 2.0  # a win by this factor stands for good
_REMATCH_GROWTH, _REMATCH_SHARE = 4, 0.01  # in calls, and of the time since the last verdict


@dataclass
class Sample:
    device: torch.device | None
    forward: float | None = None
    host: float = 0.0  # of the forward, before the wait for the GPU
    backward: float | None = None
    is_spoiled: bool = False
    _begun: float = 0.0

    def start(self) -> float:
        if self.device is not None:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def stop(self, begun: float) -> float:
        return self.start() - begun

    def begin_forward(self) -> None:
        self._begun = self.start()

    def end_forward(self) -> None:
        self.host = time.perf_counter() - self._begun
        self.forward = self.stop(self._begun)

    def add_backward(self, seconds: float | None, is_whole: bool) -> None:
        if seconds is None or not is_whole:
            self.is_spoiled = True
        else:
            self.backward = (self.backward or 0.0) + seconds

    def follow_backward(self, results: Sequence[Tensor], first_node: int) -> None:
        """Time the real graph's nodes, from the first to run to the earliest made."""
        roots = [graph.edge(tensor) for tensor in results if tensor.grad_fn is not None]
        own = _Since(first_node)
        nodes = graph.nodes(roots, own)
        if not nodes:
            return
        begun: dict[int, float] = {}

        def enter(grads: Any) -> None:
            if compat.backward_pass_id() not in begun:
                begun[compat.backward_pass_id()] = self.start()

        def leave(*grads: Any) -> None:
            if compat.backward_pass_id() in begun and not torch.is_grad_enabled():
                self.backward = self.stop(begun[compat.backward_pass_id()])

        for root in roots:
            if root not in own:
                root[0].register_prehook(enter)
        min(nodes, key=compat.sequence_nr).register_hook(leave)


@dataclass(frozen=True)
class _Since:
    """Contains the edges that lead out of a call, whose first node had this number."""

    first: int

    def __contains__(self, edge: Any) -> bool:
        return type(edge[0]) is compat.AccumulateGrad or compat.sequence_nr(edge[0]) < self.first


@dataclass(frozen=True)
class Verdict:
    plain_ms: float
    replay_ms: float
    refusal: Refusal | None


@dataclass
class Contest:
    device: torch.device | None
    earlier: "Contest | None" = None  # that a rematch repeats; its times still count
    plain: list[Sample] = field(default_factory=list)
    replayed: list[Sample] = field(default_factory=list)

    def begin(self, as_written: bool = False) -> Sample:
        sample = Sample(self.device)
        if as_written:
            self.plain.append(sample)
        sample.begin_forward()
        return sample

    def needs_plain(self) -> bool:
        return not _is_enough(self.plain)

    def verdict(self) -> Verdict | None:
        """Each side's best time counts, since noise only ever adds."""
        if self.needs_plain():
            return None
        rounds = list(self._rounds())
        plain, plain_backward = _times([sample for each in rounds for sample in each.plain])
        if not plain:
            self.plain.clear()
            return None
        if self.device is not None and self.earlier is None and settings.active.tune is None:
            host = min(sample.host for sample in self.plain if sample.forward is not None)
            if host < _HOST_SHARE * min(plain):
                return Verdict(0, 0, Refusal("already keeps the GPU busy (measured)"))
        timed = [sample for sample in self.replayed if sample.forward is not None]
        replay, replay_backward = _times([sample for each in rounds for sample in each.replayed])
        if not replay or not _is_enough(timed):
            return None
        plain_ms, replay_ms, fewest = 1000 * min(plain), 1000 * min(replay), len(replay)
        may_wait = len(timed) < _PATIENCE
        if plain_backward and replay_backward:
            plain_ms += 1000 * min(plain_backward)
            replay_ms += 1000 * min(replay_backward)
            fewest = min(fewest, len(replay_backward))
        elif plain_backward and may_wait:
            return None
        if replay_ms * (_CPU_MARGIN if self.device is None else _GPU_MARGIN) < plain_ms:
            return Verdict(plain_ms, replay_ms, None)
        if fewest < _TO_LOSE and may_wait:
            return None
        times = f"{replay_ms:.2f} ms against {plain_ms:.2f} ms as written"
        slower = Refusal(f"is not clearly faster replayed (measured: {times})")
        return Verdict(plain_ms, replay_ms, slower)

    def rematch(self, verdict: Verdict, hits: int, upset: float) -> "Rematch | None":
        """`upset` is the seconds that making room for calls as written would cost."""
        if verdict.plain_ms >= _BEYOND_NOISE * verdict.replay_ms:
            return None
        again = Contest(self.device, self)
        if self.device is None and self.earlier is None:
            # Both sides are bound by the host here. With calls as written before and after the
            # replays, one slow spell cannot take in the former and spare the latter.
            return Rematch(again, hits, time.perf_counter())
        cost = upset + len(self.plain) * verdict.plain_ms / 1000
        return Rematch(again, _REMATCH_GROWTH * hits, time.perf_counter() + cost / _REMATCH_SHARE)

    def _rounds(self) -> Iterator["Contest"]:
        yield self
        if self.earlier is not None:
            yield from self.earlier._rounds()


@dataclass(frozen=True)
class Rematch:
    contest: Contest
    least_hits: int
    not_before: float

    def is_due(self, hits: int) -> bool:
        return hits >= self.least_hits and time.perf_counter() >= self.not_before


def _is_enough(samples: list[Sample]) -> bool:
    # Ranks that count alike stay in step, so none is timed while it waits for another's plain call.
    is_long = not compat.is_distributed() and sum(s.forward or 0 for s in samples) > _ENOUGH_SECONDS
    return len(samples) >= _SAMPLES or is_long


def _times(samples: list[Sample]) -> tuple[list[float], list[float]]:
    forward = [s.forward for s in samples if s.forward is not None]
    backward = [s.backward for s in samples if s.backward is not None and not s.is_spoiled]
    return forward, backward
