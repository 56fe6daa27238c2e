"""A variant: one recording of a region, and all that it takes to replay it."""

import time
from collections.abc import Hashable
from typing import Any

import torch

from paceline.replay.autograd import attach, hook_limits, link
from paceline.replay.autograd.saved import Call, News, Order, Visible
from paceline.replay.backends import pools
from paceline.replay.backends.runner import Kept, Ran, Runner
from paceline.replay.recording import Recording
from paceline.replay.refusal import internal
from paceline.replay.signature import Arguments
from paceline.replay.timing import Contest, Rematch, Sample


class Variant:
    def __init__(
        self,
        recording: Recording,
        changing: frozenset[Hashable],
        owner: int,
        is_timed: bool,
        cost: float,
    ) -> None:
        self.recording = recording
        self.changing = changing  # what it was told to take as inputs
        self.saving = 0.0  # seconds a call, measured
        self.contest = Contest(recording.tape.gpu) if is_timed else None
        self.rematch: Rematch | None = None
        self.plain_ms: float | None = None  # as last measured
        self.hits = 0  # calls whose guards held
        self.last_used = 0
        self._news = News()
        self.faults = self._news.faults
        self.cost = cost  # seconds that recording took, and that an audit will
        self.audits = 0
        self.audited_at = time.perf_counter()
        self.is_ready = recording.outline is None  # or else the next replay links it
        self.runner = Runner(recording.tape, owner=owner)
        self._owner = owner
        self._joint: attach.Joint | None = None
        self._visible = Visible(None)

    def replay(
        self, inputs: list[Any], arguments: Arguments, sample: Sample | None
    ) -> tuple[Any, Ran]:
        """Do all that the call would. A `Refusal` means that nothing has changed."""
        ran = self.run(inputs, arguments)
        return self.finish(inputs, ran, arguments, sample), ran

    def run(self, inputs: list[Any], arguments: Arguments, may_capture: bool = True) -> Ran:
        """The first half of `replay`, which gives the device its work."""
        if not self.is_ready:
            return self._link(inputs, arguments)
        if self._joint is not None:
            hook_limits.require_known_order(self._joint.template, inputs)
        resident = self.recording.guards.resident if may_capture else None
        ran = self.runner.run(inputs, resident, key=())  # the guards have checked the addresses
        self._news.setup += ran.setup
        return ran

    def finish(
        self, inputs: list[Any], ran: Ran, arguments: Arguments, sample: Sample | None
    ) -> Any:
        """The second half: the call's result, with gradients that lead to `inputs`."""
        recording = self.recording
        if recording.bumped:
            torch.autograd.graph.increment_version([inputs[i] for i in recording.bumped])
        outputs = ran.outputs
        if self._joint is not None:
            order = Order.whole(ran.kept, self._visible, [*inputs, *outputs])
            outputs = self._joint.attach(inputs, outputs, Call((order,), sample, self._news))
        elif recording.spent:
            attach.spend(outputs, recording.spent)
        built = recording.results.build(inputs, outputs, arguments.containers)
        return recording.results.commit(built)

    def share_news(self, other: "Variant") -> None:
        """Have this one's faults and set-up time count as the other's."""
        self._news, self.faults = other._news, other.faults

    def gradient_bytes(self, inputs: list[Any]) -> int:
        return sum(item.nbytes for item in inputs if getattr(item, "requires_grad", False))

    def free_graphs(self) -> None:
        pools.forget(self.runner)

    def take_setup(self) -> float:
        """The seconds spent on captures and on recording backward passes, since last asked."""
        seconds, self._news.setup = self._news.setup, 0.0
        return seconds

    def _link(self, inputs: list[Any], arguments: Arguments) -> Ran:
        try:
            linked = link.link(self.recording, inputs, arguments.containers)
        except Exception as error:
            raise internal(error) from None
        self.runner = Runner(linked.tape, len(linked.saved), self._owner)
        self._joint = attach.Joint(linked.template, len(inputs), len(linked.outputs), linked.read)
        self._visible = Visible(linked.tape, len(linked.outputs))
        self.is_ready = True
        if linked.tape.communicates:  # that run was only a rehearsal
            del linked
            return self.runner.run(inputs, None)._replace(is_steady=False)
        return Ran(linked.outputs, Kept(linked.saved), False, False)
