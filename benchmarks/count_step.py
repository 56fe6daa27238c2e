"""Count the work in one step of a workload, for floor.py."""

import argparse
import contextlib
import json
from pathlib import Path

import torch

from runner import stepping
from runner.work import Work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to write the counts, as JSON")
    parser.add_argument("step", type=int, help="counting from 0")
    parser.add_argument("workload")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the workload")
    options = parser.parse_args()
    work = Work("cuda" if torch.cuda.is_available() else "cpu")

    @contextlib.contextmanager
    def around(step, batch, loop):
        torch.backends.cudnn.benchmark = False  # its search is slow, and changes no count
        with work if step == options.step else contextlib.nullcontext():
            yield batch
        if step == options.step:
            raise stepping.Finished

    stepping.run(options.workload, options.arguments, around)
    options.file.write_text(json.dumps(work.figures()))


if __name__ == "__main__":
    main()
