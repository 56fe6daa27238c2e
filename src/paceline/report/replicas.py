"""The exit summary's lines on DataParallel."""

from collections.abc import Sequence

from rich import filesize
from rich.text import Text

from paceline.parallel.figures import Figures
from paceline.report.summary import milliseconds
from paceline.report.terminal import printable

_MOST_MODULES = 4
_WITH_BACKWARD = 3  # forward passes that a forward and a backward one are taken to cost


def summarize(measured: Sequence[Figures]) -> list[Text]:
    shown = [figures for figures in measured if len(figures.devices) > 1][:_MOST_MODULES]
    lines = [line for figures in shown for line in _lines(figures)]
    if memory := {gpu: size for figures in shown for gpu, size in figures.memory.items()}:
        sizes = ", ".join(f"{gpu} {size / 2**30:.2f} GiB" for gpu, size in sorted(memory.items()))
        lines.append(Text.assemble(("  Peak memory: ", "cyan"), f"{sizes} (measured)"))
    return lines


def _lines(figures: Figures) -> list[Text]:
    places = ", ".join(dict.fromkeys(figures.devices))
    is_even = len(set(figures.batch)) == 1
    batch = f"{figures.batch[0]} each" if is_even else ", ".join(map(str, figures.batch))
    facts = [f"batch {batch}"]
    if figures.samples_per_s is not None:
        facts.append(f"{figures.samples_per_s:,.0f} samples a second")
    moved = f"{filesize.decimal(round(figures.bytes_moved))} of weights and gradients moved a call"
    if figures.moving_ms is not None:
        what = "" if figures.replayed or not figures.trains else " for the weights"
        moved += f", in {milliseconds(figures.moving_ms)} ms{what}"
    text = f" x {len(figures.devices)} on {places}: {'; '.join([*facts, moved])} (measured)"
    lines = [Text.assemble(("  Replicas: ", "cyan"), (printable(figures.name), "bold"), text)]
    if (reason := why_one_is_faster(figures)) is not None:
        one = "One GPU" if len(set(figures.devices)) > 1 else "One replica"
        lines.append(Text.assemble((f"    {one} would be faster (predicted): ", "yellow"), reason))
    return lines


def why_one_is_faster(figures: Figures) -> str | None:
    if len(set(figures.devices)) == 1:
        return "these share one device"
    if not figures.replayed:
        return "these wait for Python, which runs one at a time" if figures.host_bound else None
    if figures.moving_ms is None or figures.replica_ms is None:
        return None
    # At best, each further replica takes as much work off the first as it does itself.
    passes = _WITH_BACKWARD if figures.trains else 1
    saved = (len(figures.devices) - 1) * passes * figures.replica_ms
    if figures.moving_ms <= saved:
        return None
    return f"moving takes longer than the {milliseconds(saved)} ms a call that the others can save"
