"""Replay every replica from one thread: a launch each, on devices or streams of their own."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.parallel import check, workers, written
from paceline.parallel.job import Job, Shares
from paceline.parallel.lineup import Lineup
from paceline.replay import compat, signature
from paceline.replay.backends import loop
from paceline.replay.backends.runner import Ran
from paceline.replay.refusal import Refusal
from paceline.replay.signature import Arguments
from paceline.replay.timing import Sample
from paceline.replay.variant import Variant


@functools.cache
def _side_stream(device: int, replica: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Launcher(Variant):
    """The variant of a lineup. Each replica has one of its own, which this drives."""

    def __init__(
        self,
        stable: written.Stable,
        lineup: Lineup,
        changing: frozenset[Hashable],
        owner: int,
        is_timed: bool,
        cost: float,
    ) -> None:
        super().__init__(lineup, changing, owner, is_timed, cost)
        self._stable, self._lineup = stable, lineup
        self._members = [Variant(made, changing, owner, False, 0.0) for made in lineup.members]
        for member in self._members:
            member.share_news(self)
        self.is_ready = False
        # Graphs that draw take turns on a GPU, so streams of their own would gain nothing.
        self._overlaps = not any(made.tape.generators for made in lineup.members)

    def replay(
        self, inputs: list[Any], arguments: Arguments, sample: Sample | None
    ) -> tuple[Any, Ran]:
        assert isinstance(arguments, Shares)
        if not self.is_ready and check.is_needed(arguments.job):
            check.against_pytorch(arguments, self._lineup, self._launch)
        return self._launch(inputs, arguments)

    def gradient_bytes(self, inputs: list[Any]) -> int:
        return super().gradient_bytes(inputs[0])

    def free_graphs(self) -> None:
        for member in self._members:
            member.free_graphs()

    def _launch(self, inputs: list[Any], shares: Shares) -> tuple[list[Any], Ran]:
        job = shares.job
        streams = self._fork(job, shares)
        try:
            ran = self._run(inputs, shares, streams)
            # The devices are busy by now, so autograd's work for each weight costs no time.
            flats = self._lineup.mailbox.connect(job)
            outputs = []
            for replica, done in enumerate(ran):
                own, member = inputs[replica].copy(), self._members[replica]
                pieces = self._lineup.pieces[replica]
                for position, piece in enumerate(pieces, len(own) - len(pieces)):
                    own[position] = flats[piece][replica] if piece < len(flats) else own[position]
                with _on(streams[replica], job.modes.streams[replica]):
                    outputs.append(member.finish(own, done, shares.each[replica], None))
        finally:
            self._join(job, streams)
        for output, stream, main in zip(outputs, streams, job.modes.streams, strict=False):
            if stream is not main:
                _note_use(signature.tensors_in(output), main)
        if len(ran) < len(self._members):
            outputs += self._stable.run_from(len(ran), job, self._copies_as_sent(job))
        self.is_ready = True
        is_steady = all(done.is_steady for done in ran) and len(ran) == len(self._members)
        return outputs, ran[0]._replace(is_steady=is_steady)

    def _run(self, inputs: list[Any], shares: Shares, streams: list[Any]) -> list[Ran]:
        """Those that ran. Once one has, it is too late to refuse the call."""
        job = shares.job
        ran: list[Ran] = []
        for replica, member in enumerate(self._members):
            # A first run is not captured: cuDNN may have yet to choose kernels on this thread.
            options = (member, inputs[replica], shares.each[replica], self.is_ready)
            stream = streams[replica]
            with _on(stream, job.modes.streams[replica]), job.reading.computing(replica, stream):
                done = workers.attempt(job.modes, replica, functools.partial(_tried, *options))
            workers.results([done])
            if isinstance(done, Refusal):
                if not ran:
                    raise _without_traceback(done)
                if not isinstance(done, loop.Untouched):  # which is the data's fault
                    self.faults.append(done)
                break
            assert isinstance(done, Ran)
            ran.append(done)
        return ran

    def _fork(self, job: Job, shares: Shares) -> list[Any]:
        """Each replica's stream. The first on a device has the script's, as in PyTorch."""
        streams = list(job.modes.streams)
        for replica, (device, main) in enumerate(zip(job.ids, job.modes.streams, strict=True)):
            if main is not None and self._overlaps and device in job.ids[:replica]:
                side = streams[replica] = _side_stream(device, replica)
                side.wait_stream(main)
                _note_use(shares.each[replica].tensors, side)
        return streams

    def _join(self, job: Job, streams: list[Any]) -> None:
        for stream, main in zip(streams, job.modes.streams, strict=True):
            if stream is not main and main is not None:
                main.wait_stream(stream)

    def _copies_as_sent(self, job: Job) -> list[list[Tensor]]:
        """For replicas that run as written after all. The first has changed its buffers by now."""
        tensors = written.copies(job.blueprint, job.ids, job.copying, one_by_one=True)
        mailbox = self._lineup.mailbox
        for number, piece in enumerate(mailbox.pieces):
            for replica in () if piece.has_grad else range(1, len(tensors)):
                for index, view in zip(piece.sources, mailbox.views(number, replica), strict=True):
                    tensors[replica][index] = view.clone()
        return tensors


def _tried(member: Variant, inputs: list[Any], arguments: Arguments, captures: bool) -> Any:
    try:
        return member.run(inputs, arguments, captures)
    except Refusal as refusal:
        return _without_traceback(refusal)


def _without_traceback(refusal: Refusal) -> Refusal:
    return type(refusal)(refusal.reason, refusal.where)


@contextlib.contextmanager
def _on(stream: Any, main: Any) -> Iterator[None]:
    if stream is None:
        yield
        return
    with compat.on_device(stream.device_index):
        torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(main)


def _note_use(tensors: list[Tensor], stream: Any) -> None:
    for tensor in tensors:
        if tensor.device == stream.device:
            tensor.record_stream(stream)
