"""What a replica takes over from the thread that calls it, as in PyTorch's `parallel_apply`."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from paceline.parallel.devices import CPU
from paceline.replay import compat


@dataclass(frozen=True)
class Modes:
    """A replica starts without any other mode."""

    ids: tuple[int, ...]
    streams: tuple[torch.cuda.Stream | None, ...]
    grad: bool
    gpu_autocast: bool  # PyTorch hands on the switch but not the type, so a replica uses float16
    cpu_autocast: torch.dtype | None
    threads: int

    @staticmethod
    def now(ids: tuple[int, ...]) -> "Modes":
        streams = {each: torch.cuda.current_stream(each) for each in set(ids) - {CPU}}
        return Modes(
            ids,
            tuple(map(streams.get, ids)),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cuda"),
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            torch.get_num_threads(),
        )

    def take_streams(self) -> None:
        """For the rest of this thread's life, or until the next call."""
        for stream in filter(None, reversed(self.streams)):
            torch.cuda.set_stream(stream)

    @contextlib.contextmanager
    def of(self, replica: int) -> Iterator[None]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if (stream := self.streams[replica]) is not None:
                stack.enter_context(compat.on_device(self.ids[replica]))
                torch.cuda.set_stream(stream)
                stream.query()  # gives a new thread its CUDA context, or cuBLAS would warn
                if self.gpu_autocast:
                    stack.enter_context(torch.autocast("cuda"))
            else:
                if self.cpu_autocast is not None:
                    stack.enter_context(torch.autocast("cpu", self.cpu_autocast))
                if any(self.streams) and (keras := sys.modules.get("keras")) is not None:
                    stack.enter_context(keras.device("cpu"))
            yield
