"""The flat copies of a module's tensors that stay on each device, and their gradients' way back.

They are filled at every call. A write through `.data` leaves no trace, so it is never certain that
a weight is unchanged.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.parallel import anywhere, devices, flat, transport
from paceline.parallel.job import Job
from paceline.parallel.packer import Packer
from paceline.replay import compat


class Contents(NamedTuple):
    """Indices among the module's tensors, each in order of first use."""

    trained: tuple[int, ...]
    frozen: tuple[int, ...]
    buffers: tuple[int, ...]


class Mailbox:
    def __init__(self, job: Job, contents: Contents) -> None:
        sources = job.blueprint.sources
        self._places = places = list(map(devices.device, job.ids))
        self.trained = flat.by_stretch(sources, contents.trained)
        self.pieces = [
            *self.trained,
            *flat.by_type(sources, contents.frozen, False),
            *flat.by_type(sources, contents.buffers, False),
        ]
        self.flats = [[piece.zeros(place) for place in places] for piece in self.pieces]
        self._sent = [index for piece in self.pieces for index in piece.sources]
        self._packer = Packer([self.views(piece, 0) for piece in range(len(self.pieces))])
        # As in PyTorch, a pass that reaches any weight gives them all a gradient.
        self._is_trained = [bool(self.trained) and t.requires_grad for t in sources]
        every = list(itertools.compress(itertools.count(), self._is_trained))
        used = set(contents.trained)
        self._unused = flat.by_type(sources, (index for index in every if index not in used), True)
        found = [index for piece in (*self.trained, *self._unused) for index in piece.sources]
        self._order = sorted(range(len(found)), key=found.__getitem__)

    def views(self, piece: int, replica: int) -> list[Tensor]:
        return self.pieces[piece].unpack(self.flats[piece][replica])

    def fill(self, job: Job) -> None:
        if id(self) in job.filled:
            return
        job.filled.add(id(self))
        with job.reading.moving(job.modes), compat.below_autograd():
            self._packer.run(list(map(job.blueprint.sources.__getitem__, self._sent)))
            for piece, flats in zip(self.pieces, self.flats, strict=True):
                transport.spread(flats)
                job.reading.note_bytes(piece.nbytes * (len(flats) - 1))

    def connect(self, job: Job) -> list[Sequence[Tensor]]:
        """By piece and replica, stand-ins for the trained flats that lead to the weights."""
        if not self.trained:
            return []
        weights = itertools.compress(job.blueprint.sources, self._is_trained)
        with torch.enable_grad():
            made, count = _send(self, job.reading, *weights), len(self._places)
        return [made[start : start + count] for start in range(0, len(made), count)]

    def gradients(self, grads: Sequence[Tensor | None], reading: Any) -> list[Tensor]:
        """Each trained weight's, from those of the flats."""
        count, home = len(self._places), self._places[0]
        rows = [grads[start : start + count] for start in range(0, len(grads), count)]
        given = [[grad for grad in row if grad is not None] for row in rows]
        for piece, row, present in zip(self.trained, rows, given, strict=True):
            if row[0] is None:
                present.insert(0, piece.zeros(home))
            reading.note_bytes(piece.nbytes * (len(present) - 1))
        is_plain = all(compat.is_ordinary(grad) for row in given for grad in row)
        if is_plain and not torch.is_grad_enabled() and compat.interference() is None:
            with reading.summing(home):
                totals = transport.sums(given)
            unpack = flat.Piece.unpack
        else:
            totals, unpack = list(map(anywhere.total, given)), flat.Piece.unpack_with_history
        found = list(itertools.chain.from_iterable(map(unpack, self.trained, totals)))
        for piece in self._unused:
            found += piece.unpack(piece.zeros(home))
        return list(map(found.__getitem__, self._order))


class Send(torch.autograd.Function):
    """The one node between a call's replicas and the module's weights."""

    @staticmethod
    def forward(ctx: Any, mailbox: Mailbox, reading: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.mailbox, ctx.reading = mailbox, reading
        return tuple(each.data for flats in mailbox.flats[: len(mailbox.trained)] for each in flats)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.mailbox.gradients(grads, ctx.reading)


_send = compat.bare_apply(Send)
