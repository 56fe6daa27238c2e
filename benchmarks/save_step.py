"""Save the gradients of one step of a workload, for accuracy.py.

lead     Under Paceline. Takes the first replayed step from STEP on, and saves what it began with.
follow   Puts that beginning in place at STEP. The workload may have --float64.
"""

import argparse
import contextlib
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from runner import snapshot, stepping
from runner.exactness import START, TRIES, not_replayed
from runner.gradients import Collector


def leading(options, collector):
    @contextlib.contextmanager
    def around(step, batch, loop):
        if step < options.step:
            yield batch
            return
        start, (written_before, replayed_before) = snapshot.take(loop, batch), calls_so_far()
        collector.start()
        yield batch
        written, replayed = calls_so_far()
        written, replayed = written - written_before, replayed - replayed_before
        missing = not_replayed(options.workload, written, replayed)
        # An audit runs as written, and so would give plain Python's error.
        lapses = [name for kind, name in written if replayed_before[kind, name]]
        has_overflowed = snapshot.scales(loop) != start["scales"]
        if (missing or lapses or has_overflowed) and step + 1 < options.step + TRIES:
            return
        torch.save(start, options.file.with_name(START))
        finish(options, collector, step=step, not_replayed=missing, lapses=lapses)

    return around


def following(options, collector):
    @contextlib.contextmanager
    def around(step, batch, loop):
        if torch.get_default_dtype() == torch.float64:
            torch.backends.cudnn.benchmark = False  # a reference needs no search for speed
        if step < options.step:
            yield batch
            return
        batch = snapshot.restore(loop, torch.load(options.file.with_name(START)))
        collector.start()
        with drawn_in_float32("rand"), drawn_in_float32("randn"):
            yield batch
        finish(options, collector)

    return around


def calls_so_far():
    """Those run as written and those replayed, by kind and name. Optimizers make no gradients."""
    written, replayed = Counter(), Counter()
    ledger = sys.modules.get("paceline.replay.ledger")
    for entry in ledger.entries() if ledger else ():
        if entry.kind != "optimizer":
            written[entry.kind, entry.name] += entry.calls - entry.replayed
            replayed[entry.kind, entry.name] += entry.replayed
    return written, replayed


def drawn_in_float32(name):
    """From the same generator state, torch draws other numbers in float64."""
    draw = getattr(torch, name)

    def widened(*args, dtype=None, **kwargs):
        narrow = draw(*args, dtype=dtype or torch.float32, **kwargs)
        return narrow.to(dtype or torch.get_default_dtype())

    return mock.patch.object(torch, name, widened)


def finish(options, collector, **facts):
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    draws = [torch.rand(4, dtype=torch.float32, device=device).tolist() for device in devices]
    torch.save({"updates": collector.updates, "next_draws": draws, **facts}, options.file)
    raise stepping.Finished


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=("lead", "follow"))
    parser.add_argument("file", type=Path, help=f"for the gradients; {START} lies beside it")
    parser.add_argument("step", type=int, metavar="STEP", help="counting from 0")
    parser.add_argument("workload")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the workload")
    options = parser.parse_args()
    collector = Collector()
    register_optimizer_step_pre_hook(collector)
    role = leading if options.role == "lead" else following
    stepping.run(options.workload, options.arguments, role(options, collector))


if __name__ == "__main__":
    main()
