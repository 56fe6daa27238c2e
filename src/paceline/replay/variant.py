"""A variant: one recording of a region, and all that it takes to replay it."""

import time
from collections.abc import Hashable
from typing import Any

import torch

from paceline.replay import compat, guesses
from paceline.replay.autograd import attach, hook_limits, link
from paceline.replay.autograd.saved import Call, News, Order, Visible
from paceline.replay.backends import pools
from paceline.replay.backends.runner import Kept, Ran, Runner
from paceline.replay.recording import Recording
from paceline.replay.refusal import internal
from paceline.replay.signature import Arguments
from paceline.replay.timing import Contest, Rematch, Sample
from paceline.replay.undo import Undo

_FIRST_TRUST, _MOST_TRUST = 3.0, 16.0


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
        self.faults, self.tuned = self._news.faults, self._news.tuned
        self.cost = cost  # seconds that recording took, and that an audit will
        self.audits = 0
        self.audited_at = time.perf_counter()
        self.is_ready = recording.outline is None  # or else the next replay links it
        # Ranks must keep equal weights, so what may update them has the same kernels on all.
        options = {"borrows": recording.differentiates, "tunes": not compat.is_distributed()}
        self.runner = Runner(recording.tape, 0, owner, (), **options)
        self.trust = _FIRST_TRUST  # how many more wrong guesses its right ones have paid for
        self._tentative = guesses.tentative(recording.tape)
        self._owner = owner
        self._joint: attach.Joint | None = None
        self._visible = Visible(None)

    def replay(
        self, inputs: list[Any], arguments: Arguments, sample: Sample | None
    ) -> tuple[Any, Ran]:
        """Do all that the call would. A `Refusal` means that nothing has changed."""
        run = self.run if self._tentative is None else self._run_guessing
        ran = run(inputs, arguments)
        return self.finish(inputs, ran, arguments, sample), ran

    def _run_guessing(self, inputs: list[Any], arguments: Arguments) -> Ran:
        assert self._tentative is not None
        with compat.as_recorded():
            undo = Undo(self._tentative, inputs)
        try:
            ran = self.run(inputs, arguments)
        except guesses.WrongGuess:
            with compat.as_recorded():
                undo.apply()
            self.trust -= 1
            raise
        # A wrong guess costs up to one replay.
        gain = self.saving / (self.plain_ms / 1000 - self.saving) if self.plain_ms else 1.0
        self.trust = min(self.trust + gain, _MOST_TRUST)
        return ran

    def run(self, inputs: list[Any], arguments: Arguments, may_capture: bool = True) -> Ran:
        """The first half of `replay`, which gives the device its work."""
        if not self.is_ready:
            return self._link(inputs, arguments)
        if self._joint is not None:
            hook_limits.require_known_order(self._joint.template, inputs)
        resident = self.recording.guards.resident if may_capture else None
        ran = self.runner.run(inputs, resident, key=())  # the guards have checked the addresses
        self._news.note(self.runner, ran)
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
            if self._news.last_pass is not None:
                self._news.last_pass.allocate_ahead()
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
        except guesses.WrongGuess:
            raise
        except Exception as error:
            raise internal(error) from None
        self.runner = Runner(linked.tape, len(linked.saved), self._owner, tunes=True)
        self._joint = attach.Joint(linked.template, len(inputs), len(linked.outputs), linked.read)
        self._visible = Visible(linked.tape, len(linked.outputs))
        self.is_ready = True
        if linked.tape.communicates:  # that run was only a rehearsal
            del linked
            return self.runner.run(inputs, None)._replace(is_steady=False)
        return Ran(linked.outputs, Kept(linked.saved), False, False)
