"""Compare the demo's two trials: their speeds and their results."""

import math
import statistics

from rich.text import Text

from paceline.demo.trial import Trial

WARM_UP_STEPS = 30
STRETCH = 20  # steps
# Replay may change a last bit of float32, and training lets that grow a little.
TOLERANCE = 1e-5


def results_match(plain: Trial, paced: Trial) -> bool:
    return _largest_difference(plain, paced) <= TOLERANCE


def describe(plain: Trial, paced: Trial) -> list[Text]:
    plain_ms, paced_ms = _steady_ms(plain), _steady_ms(paced)
    method = f"mean of each run's fastest {STRETCH} steps in a row"
    lines = [
        Text(),
        Text(f"Measured on {plain.device}, {method}:", "bold"),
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


def _steady_ms(trial: Trial) -> float:
    """The fastest stretch, because other work can halve a host's speed for seconds at a time."""
    starts = range(WARM_UP_STEPS, len(trial.step_ms) - STRETCH + 1)
    return min(statistics.fmean(trial.step_ms[start : start + STRETCH]) for start in starts)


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
