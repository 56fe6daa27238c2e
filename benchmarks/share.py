"""Run a workload as one of several that take turns on a card, for `run.py --windows`.

Usage: share.py SCRIPT [ARGUMENT ...]
"""

import faulthandler
import json
import os
import runpy
import sys
from pathlib import Path

from runner.card import Card

_NOTICE_S = 5  # before the time limit, at which the runner reports the end of standard error


def main():
    seat = json.loads(os.environ.pop("BENCHMARK_SEAT"))
    faulthandler.dump_traceback_later(max(1, seat["time_limit"] - _NOTICE_S))
    home = Path(seat["home"])
    card = Card(home, seat["name"])
    from runner.windows import Windows  # which imports torch, and so must wait for others' windows

    windows = Windows(card, home, seat["name"], seat["order"], seat["windows"])
    windows.replace_clock()
    if "paceline" in sys.modules:
        windows.shelter_paceline()
    del sys.argv[0]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        card.release()


if __name__ == "__main__":
    main()
