"""Fit the scaling model to a table of published multi-GPU speeds, and judge it on unseen sources.

Usage: scaling.py TABLE.csv. docs/scaling.md lists the columns. The exit status is 1 if a target is
missed, or if the constants in the package are not those of the fit to all rows.
"""

import argparse
import csv
import dataclasses
import math
import statistics
import sys

from paceline.plan import model, prediction
from paceline.plan.constants import FITTED, Constants

# Where each fit starts, and towards which it is drawn. docs/scaling.md gives their sources.
PRIOR = Constants(
    hook_ms=0.02,
    bucket_gb_s=200.0,
    straggling=0.01,
    overlap=0.5,
    replicate_ms=0.05,
    launch_ms=0.05,
    contention=1.5,
    pcie4_host_gb_s=8.0,
    board_share=0.5,
    doubt=1.5,
    step_doubt=0.01,
)
RANGE = ("doubt", "step_doubt")
LIMITS = {"overlap": (0, 1), "contention": (1, math.inf), "doubt": (1, math.inf)}
PULL = 0.1  # what a factor of e from the prior costs, in rows that are off by as much
TAIL = 0.1  # of the true values, on each side of the range
TARGETS = {"median": (0, 0.06), "90th": (0, 0.22), "under 80%": (0, 0.12), "in range": (0.7, 0.92)}
# For the baseline of a ring all-reduce added to the step; any other link without peer access has 4.
RING_GB_S = {"pcie3": 10, "pcie4": 24.58, "nvlink2": 120, "nvlink3": 234.89, "nvlink4": 473.1}
RING_GB_S |= {"tcp10": 1.25, "ib100": 12.2, "ib400": 48.8, "": math.inf}


class Row:
    def __init__(self, cells):
        self.source, self.link, self.network = cells["source"], cells["link"], cells["network"]
        self.strategy = "dp" if cells["strategy"] == "dp" else "ddp"
        self.per_node, self.nodes = int(cells["gpus_per_node"]), int(cells["nodes"])
        self.gpus, batch = self.per_node * self.nodes, float(cells["batch_per_gpu"])
        self.alone_ms = 1000 * batch / float(cells["rate_1gpu"])
        self.true_ms = 1000 * batch * self.gpus / float(cells["rate_n"])
        self.work = prediction.work_of(
            self.alone_ms,
            1e6 * float(cells["params_millions"]),
            int(cells["param_tensors"]),
            float(cells["grad_bytes_per_param"]),
        )

    def estimate(self, constants):
        cluster = prediction.cluster_of(
            self.link, self.per_node, self.nodes, self.network, constants
        )
        return model.estimate(self.work, self.strategy, cluster, constants)

    def ring_ms(self):
        gb_s = min(RING_GB_S.get(name, 4.0) for name in (self.link, self.network))
        return self.alone_ms + 2 * (1 - 1 / self.gpus) * self.work.weight_bytes / gb_s / 1e6


def point_loss(row, estimate):
    return abs(math.log(estimate.ms / row.true_ms))


def range_loss(row, estimate):
    """The interval score, which is least for the true 80% range."""
    low, true, high = map(math.log, (estimate.least_ms, row.true_ms, estimate.most_ms))
    return high - low + (max(0, low - true) + max(0, true - high)) / TAIL


def descend(rows, constants, names, loss):
    def cost(candidate):
        pulls = (math.log(getattr(candidate, name) / getattr(PRIOR, name)) ** 2 for name in names)
        return sum(loss(row, row.estimate(candidate)) for row in rows) + PULL * sum(pulls)

    best = cost(constants)
    for factor in (2, 1.4, 1.2, 1.1, 1.05, 1.02):
        improved = True
        while improved:
            improved = False
            for name, change in ((name, by) for name in names for by in (factor, 1 / factor)):
                least, most = LIMITS.get(name, (0, math.inf))
                value = min(max(float(f"{getattr(constants, name) * change:.3g}"), least), most)
                candidate = dataclasses.replace(constants, **{name: value})
                if (new := cost(candidate)) < best:
                    constants, best, improved = candidate, new, True
    return constants


def fit(rows):
    names = [name for name in vars(PRIOR) if name not in RANGE]
    return descend(rows, descend(rows, PRIOR, names, point_loss), RANGE, range_loss)


def scores(results):
    """Each result is a row, its predicted step, and whether the range held the true one."""
    errors = [abs(row.true_ms / ms - 1) for row, ms, _ in results]
    poor = [abs(r.true_ms / ms - 1) for r, ms, _ in results if r.alone_ms / r.true_ms < 0.8]
    held = [is_held for _, _, is_held in results if is_held is not None]
    return {
        "median": statistics.median(errors),
        "90th": statistics.quantiles(errors, n=10, method="inclusive")[-1],
        "under 80%": statistics.median(poor) if poor else None,
        "in range": statistics.fmean(held) if held else None,
    }


def judged(rows, constants):
    estimates = [(row, row.estimate(constants)) for row in rows]
    return [(row, e.ms, e.least_ms <= row.true_ms <= e.most_ms) for row, e in estimates]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=argparse.FileType(encoding="utf-8"))
    rows = list(map(Row, csv.DictReader(parser.parse_args().table)))
    by_source = {}
    for source in dict.fromkeys(row.source for row in rows):
        constants = fit([row for row in rows if row.source != source])
        by_source[source] = judged([row for row in rows if row.source == source], constants)
    left_out = [result for results in by_source.values() for result in results]
    lines = {
        "each source left out": left_out,
        **{f"  {source}": results for source, results in by_source.items()},
        "fitted to all rows": judged(rows, FITTED),
        "perfect scaling": [(row, row.alone_ms, None) for row in rows],
        "ring, no overlap": [(row, row.ring_ms(), None) for row in rows],
    }
    print(f"{'':22}{'rows':>6}", *(f"{name:>10}" for name in TARGETS))
    for name, results in lines.items():
        cells = ("-" if value is None else f"{value:.1%}" for value in scores(results).values())
        print(f"{name:22}{len(results):6}", *(f"{cell:>10}" for cell in cells))
    figures = scores(left_out)
    problems = [
        f"MISSED: {name} is {figures[name]:.1%}, not {least:.0%} to {most:.0%}"
        for name, (least, most) in TARGETS.items()
        if figures[name] is not None and not least <= figures[name] <= most
    ]
    if (fitted := fit(rows)) != FITTED:
        problems.append(f"The package's constants differ from the fit, {fitted}")
    print(*problems, sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
