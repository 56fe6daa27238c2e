"""Check that a workload gives the same losses, weights and buffers under Paceline.

By default: full-size resnet1001, deterministic, equal to the last bit over 50 steps that include
a short batch, a validation pass and a learning-rate change. Any other options go to the script.
The exit status is 1 if anything differs, or if the main model was never replayed.
"""

import argparse
import sys

from runner import process, table
from runner.cases import MAIN_MODELS
from runner.sameness import RunFailed, compare

SCHEDULE = ["--warmup", "0", "--steps", "50", "--after", "0", "--epoch-steps", "30"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--workload", choices=MAIN_MODELS, default="resnet1001")
    add("--tolerance", type=float, default=0.0, help="the largest absolute difference allowed (0)")
    add("--noise", action="store_true", help="allow twice the effect of the script's --nudge")
    add("--replay", choices=("auto", "always"), default="always")
    add("--replicas", type=int, metavar="N", help="on one device, against nn.DataParallel")
    add("--sequential", action="store_true", help="against sequential.py instead; a CPU needs it")
    add("--jobs", type=int, choices=(1, 2, 3), default=2, help="runs at once (2)")
    add("--time-limit", type=float, default=500, metavar="S", help="for each run (500)")
    options, script_options = parser.parse_known_args()
    process.exit_on_sigterm()
    try:
        comparison = compare(
            options.workload,
            ["--deterministic", *SCHEDULE, *script_options],
            replay=options.replay,
            time_limit=options.time_limit,
            jobs=options.jobs,
            replicas=options.replicas,
            sequential=options.sequential,
            noise=options.noise,
        )
    except RunFailed as error:
        return str(error)

    if options.noise:
        print(f"In plain Python, rounding gradients to half precision gives {comparison.noise:.3g}")
        options.tolerance = 2 * comparison.noise
    gaps, different = comparison.differences, comparison.beyond(options.tolerance)
    print(f"Replayed {table.replayed(comparison.regions)}")
    print(
        f"{len(different)} of {len(gaps)} tensors differ by more than {options.tolerance:g}; "
        f"the largest difference is {max(gaps.values()):.3g}"
    )
    for name in list(different)[:10]:
        print(f"  {name}: {different[name]:.3g}")
    if comparison.not_replayed:
        print(f"Never replayed, so nothing is shown: {', '.join(comparison.not_replayed)}")
        for region in comparison.regions:
            if region["reason"]:
                print(f"  {region['name']}: {region['reason']}")
    return int(bool(different or comparison.not_replayed))


if __name__ == "__main__":
    sys.exit(main())
