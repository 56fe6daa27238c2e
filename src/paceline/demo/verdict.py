"""Compare the demo's two trials: their speeds and their results."""

import math
import statistics

from rich.text import Text

from paceline.demo.trial import Trial

WARM_UP_STEPS = 30
# Replay may change a last bit of float32, and training lets that grow a little.
TOLERANCE = 1e-5


def results_match(plain: Trial, paced: Trial) -> bool:
    return _largest_difference(plain, paced) <= TOLERANCE


def describe(plain: Trial, paced: Trial) -> list[Text]:
    plain_ms = statistics.median(plain.step_ms[WARM_UP_STEPS:])
    paced_ms = statistics.median(paced.step_ms[WARM_UP_STEPS:])
    steps = f"steps {WARM_UP_STEPS + 1} to {len(plain.step_ms)}"
    lines = [
        Text(),
        Text(f"Measured on {plain.device}, median of {steps}:", "bold"),
        Text(f"  python train.py        {plain_ms:7.2f} ms a step"),
        Text.assemble(
            f"  paceline run train.py  {paced_ms:7.2f} ms a step, ",
            (f"{plain_ms / paced_ms:.2f}x", "bold"),
        ),
        _replay_line(paced),
        _results_line(plain, paced),
    ]
    if plain.device == "CPU":
        lines.append(Text("No GPU was found. Most of replay's gain comes from CUDA graphs.", "dim"))
    return lines


def _replay_line(paced: Trial) -> Text:
    if paced.replayed:
        return Text(f"Replay was kept for {', '.join(dict.fromkeys(paced.replayed))}.")
    return Text("Replay was not kept, so the difference in speed is not a gain from it.", "yellow")


def _results_line(plain: Trial, paced: Trial) -> Text:
    what = f"{len(plain.losses)} losses and {len(plain.weights):,} weights"
    difference = _largest_difference(plain, paced)
    if difference == 0:
        return Text(f"Results match: all {what} are identical.", "green")
    if difference <= TOLERANCE:
        return Text(f"Results match: {what} differ by at most {difference:.1e}.", "green")
    return Text(f"Results DIFFER: {what} differ by up to {difference:.1e}.", "bold red")


def _largest_difference(plain: Trial, paced: Trial) -> float:
    ours, theirs = plain.losses + plain.weights, paced.losses + paced.weights
    if len(ours) != len(theirs) or not all(map(math.isfinite, ours + theirs)):
        return math.inf
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
