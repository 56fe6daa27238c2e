"""The least time that one step of each case could take on this device.

A floor is the larger of two times: the floating-point operations of convolutions and matrix
products over the measured rates, and bytes over the measured bandwidth. For the same kernels, the
bytes are every operation's inputs and outputs. For perfect fusion, they are those of convolutions
and matrix products alone. Tensors that stay in the device's cache can beat either.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from runner import ceilings, process, table
from runner.cases import CASES

HEADINGS = "case,main unit,operations,GFLOP,ms,GB,ms,fused GB,ms,floor,fused floor".split(",")


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (all)")
    add("--size", choices=("full", "tiny"), default="full")
    add("--jobs", type=int, default=1, help="cases counted at once, after the ceilings")
    add("--json", type=Path, metavar="FILE")
    add("--time-limit", type=float, default=180, metavar="S", help="for each case (180)")
    options = parser.parse_intermixed_args()
    options.cases = list(dict.fromkeys(options.cases or CASES))
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no case named {unknown[0]!r}; choose from {', '.join(CASES)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"no folder {options.json.parent} to write {options.json.name} in")
    return options


def floors(work, limits):
    """The times, in milliseconds, that the counts in `work` take at the ceilings."""
    rates = limits["flops_per_s"]
    arithmetic = 1000 * sum(flops / rates[unit] for unit, flops in work["flops"].items())
    moving, fused = (1000 * work[n] / limits["bytes_per_s"] for n in ("bytes", "product_bytes"))
    return {
        "flops_ms": arithmetic,
        "bytes_ms": moving,
        "product_bytes_ms": fused,
        "floor_ms": max(arithmetic, moving),
        "fused_floor_ms": max(arithmetic, fused),
    }


def count(case, options, limits):
    record = {"case": case.name}
    if reason := case.not_applicable.get("floor"):
        return record | {"status": "not applicable", "cause": reason}
    step = case.first_steady_step
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "work.json")
        command = [*process.plain_command("count_step"), file, step, case.workload]
        command += case.ordinary_steps(step + 1, options.size)
        outcome = process.execute(command, options.time_limit)
        record |= {"status": outcome.status, "cause": outcome.cause}
        if outcome.status != "ok":
            print(outcome.stderr_tail, file=sys.stderr)
            return record
        work = json.loads(file.read_text())
    return record | work | floors(work, limits)


def row(record):
    flops = record["flops"]
    figures = (
        *(sum(flops.values()) / 1e9, record["flops_ms"]),
        *(record["bytes"] / 1e9, record["bytes_ms"]),
        *(record["product_bytes"] / 1e9, record["product_bytes_ms"]),
    )
    return (
        record["case"],
        max(flops, key=flops.get),
        str(record["operations"]),
        *(f"{figure:.2f}" for figure in figures),
        *(f"{record[name]:.2f} ms" for name in ("floor_ms", "fused_floor_ms")),
    )


def main():
    options = parse()
    process.exit_on_sigterm()
    limits = ceilings.measure()
    rates = [f"{rate / 1e12:.3g} TFLOP/s in {unit}" for unit, rate in limits["flops_per_s"].items()]
    print(f"Measured on {limits['device']}, torch {limits['torch']}:")
    print(f"{limits['bytes_per_s'] / 1e9:.0f} GB/s, {', '.join(rates)}\n", flush=True)

    with process.pool(options.jobs) as pool:
        records = list(pool.map(lambda name: count(CASES[name], options, limits), options.cases))
    if options.json:
        document = {"schema": 1, "size": options.size, "ceilings": limits, "cases": records}
        options.json.write_text(json.dumps(document, indent=1))

    print(table.aligned([HEADINGS, *(row(r) for r in records if r["status"] == "ok")]))
    for record in (r for r in records if r["status"] != "ok"):
        print(f"{record['case']}: {record['status']}: {record['cause']}")
    return int(any(r["status"] not in ("ok", "not applicable") for r in records))


if __name__ == "__main__":
    sys.exit(main())
