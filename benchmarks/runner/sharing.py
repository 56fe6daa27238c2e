"""Measurements that warm up side by side, and take turns on the card for their windows."""

import contextlib
import copy
import json
import tempfile
from pathlib import Path

from runner import card, process
from runner.measure import LONG, TUNE, TUNED, measure, time_limit, untuned

# These take so long to reach a window, or to end, that the others do not wait for them.
_APART = (TUNE, LONG, "compile")


@contextlib.contextmanager
def home():
    with tempfile.TemporaryDirectory() as folder:
        card.prepare(Path(folder))
        yield Path(folder)


def submit(folder, pool, case, options, has_gpu, caches):
    """A future record for each column. The pool must have room for all of a case's."""
    runs = {}

    def run(variant):
        name = f"{case.name} {variant}"
        try:
            if variant not in _APART and TUNE in runs:
                first = runs[TUNE].result()  # all wait, or they would hold memory in vain
                if variant == TUNED and first["status"] != "ok":
                    return untuned(case)
            together = [each for each in options.columns if each not in _APART]
            order = [f"{case.name} {each}" for each in together] if variant in together else [name]
            windows = 1 if variant in (TUNE, LONG) else options.windows
            own = copy.copy(options)
            own.steps = windows * (options.steps or case.steps)
            seat = {"home": str(folder), "name": name, "order": order, "windows": windows}
            seat["time_limit"] = time_limit(variant, options)
            threads = "2" if has_gpu else "1"  # with more than the cores, they spin for each other
            environment = {"BENCHMARK_SEAT": json.dumps(seat), "OMP_NUM_THREADS": threads}
            environment |= caches if variant in (TUNE, TUNED) else {}
            return measure(
                case, variant, own, has_gpu, environment, process.BENCHMARKS / "share.py"
            )
        finally:
            card.dismiss(folder, name)

    for variant in sorted(options.columns, key=lambda each: each != TUNE):
        runs[variant] = pool.submit(run, variant)
    return list(runs.values())
