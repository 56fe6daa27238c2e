"""The sentences and tables of a plan, which the terminal and the page share."""

from paceline.plan.instructions import LIMITS
from paceline.plan.links import Link
from paceline.plan.model import Strategy
from paceline.plan.record import Advice, Fixed, Observed, PhasePlan, Plan, Row
from paceline.report import words

STRATEGIES: dict[Strategy, str] = {
    "dp": "nn.DataParallel",
    "ddp": "DDP",
    "paceline": "paceline run",
}
IN_WORDS = ("With", "Limit")  # the columns that hold no figures
_FIGURES = ("Samples/s", "80% range", "Epoch", "Memory")
Table = list[list[str]]  # the header first


def headline(advice: Advice) -> str:
    if advice.largest_batch == 0:
        return "a card with more memory"
    row = advice.prediction
    batch = f"batch {row.total_batch:,}" + f" ({row.batch_per_gpu:,} each)" * (row.gpus > 1)
    machines = f" in {row.nodes:,} machines" * (row.nodes > 1)
    return f"{words.count(row.gpus, 'GPU')}{machines}, {batch}, with {_how(row)}"


def advised(plan: Plan, phase: PhasePlan) -> list[tuple[str, str]]:
    advice, row = phase.advice, phase.advice.prediction
    if advice.largest_batch == 0:
        needs = f"the script's needs {words.size(row.memory_bytes or 0)}"
        return [("Why", f"Not even the smallest batch fits this card, and {needs}.")]
    gain = row.samples_per_s / phase.observed.samples_per_s
    speed = f"{words.figure(row.samples_per_s)} samples a second ({_range(row)})"
    speed += f", {gain:.1f} times the measured; the limit is {LIMITS[row.bottleneck]}"
    facts = [
        ("Predicted" + ", with the changes" * bool(advice.changes), speed),
        ("Why", advice.reason),
    ]
    if advice.largest_batch is not None and plan.memory_bytes is not None:
        fits = f"{advice.largest_batch:,} on one GPU with {words.size(plan.memory_bytes)}"
        facts.append(("Largest batch", f"{fits} (predicted)"))
    elif plan.memory_bytes is None and row.memory_bytes is not None:
        facts.append(("Largest batch", "give a card's size, as in `--memory 11GB`"))
    if advice.workers is not None:
        facts.append(("Loader workers", f"{advice.workers}" + " a process" * (row.gpus > 1)))
    if phase.kind == "training":
        facts.append(("Learning rate", advice.learning_rate))
    facts += [("Change", each) for each in advice.changes]
    return facts + [("Beware", each) for each in advice.warnings]


def observed(seen: Observed) -> list[tuple[str, str]]:
    step = f"{words.figure(seen.step_ms)} ms at batch {seen.batch or 'unknown'}"
    step += f" on {seen.devices} devices" * (seen.devices > 1)
    step += f", {words.figure(seen.samples_per_s)} samples a second; the host works for"
    step += f" {words.figure(seen.host_ms)} ms"
    if seen.gpu_ms is not None:
        step += f", and the GPU for {words.figure(seen.gpu_ms)}"
    needs = [words.count(round(seen.model_calls), "model call")]
    if seen.memory_bytes is not None:
        needs.append(f"{words.size(seen.memory_bytes)} of tensors at the peak")
    if seen.collectives:
        needs.append(words.count(round(seen.collectives), "small collective"))
    facts = [("A step", step), ("It has", ", ".join(needs))]
    if seen.exchanges:
        exchanges = words.count(seen.exchanges, "exchange")
        sent = f"{words.size(seen.gradient_bytes)} a step, in {exchanges}"
        if seen.early_share is not None:
            sent += f"; {words.percent(seen.early_share)} is ready in time to overlap with backward"
        facts.append(("Gradients", sent))
    if seen.loader_samples_per_s is not None:
        made = f"one worker makes {words.figure(seen.loader_samples_per_s)} samples a second"
        facts.append(("Loader", f"{made}; the script has {seen.workers}"))
    return facts


def machines(plan: Plan) -> str:
    network = [f"network {_link(plan.network)}"] if plan.network else []
    return "; ".join([f"Link {_link(plan.link)}", *network, f"{plan.cores:g} cores a machine"])


def scalings(phase: PhasePlan) -> list[tuple[str, list[Row]]]:
    """Each way of adding GPUs: its title and its rows."""
    titles: dict[Fixed, str] = {
        "total": "GPUs split a total batch of {0.total_batch:,}",
        "per_gpu": "Each GPU gets a batch of {0.batch_per_gpu:,}",
    }
    rows = {fixed: [row for row in phase.rows if row.fixed == fixed] for fixed in titles}
    return [(titles[fixed].format(own[0]), own) for fixed, own in rows.items() if len(own) > 3]


def scaling_table(rows: list[Row]) -> Table:
    is_split = rows[0].fixed == "total"
    header = ["GPUs", "With", "Each" if is_split else "Total", *_FIGURES, "Eff.", "Limit"]
    lines = [
        [
            f"{row.gpus:,}",
            _how(row),
            f"{row.batch_per_gpu if is_split else row.total_batch:,}",
            *_figures(row),
            words.percent(row.efficiency),
            row.bottleneck,
        ]
        for row in rows
        if row.gpus > 1 or row.strategy != "dp"  # on one GPU it is plain Python
    ]
    return [header, *lines]


def batch_table(phase: PhasePlan) -> Table:
    lines = [
        [f"{row.total_batch:,}", words.figure(row.step_ms), *_figures(row), row.bottleneck]
        for row in phase.batches
    ]
    return [["Batch", "ms a step", *_FIGURES, "Limit"], *lines]


def _figures(row: Row) -> list[str]:
    memory = "-" if row.memory_bytes is None else words.size(row.memory_bytes)
    epoch = "-" if row.epoch_s is None else words.duration(row.epoch_s)
    too_much = "too much: " * (row.fits is False)
    return [words.figure(row.samples_per_s), _range(row), epoch, too_much + memory]


def _how(row: Row) -> str:
    is_plain = row.gpus == 1 and row.strategy != "paceline"
    return "plain Python" if is_plain else STRATEGIES[row.strategy]


def _range(row: Row) -> str:
    return f"{words.figure(row.low)} to {words.figure(row.high)}"


def _link(link: Link) -> str:
    speed = "" if link.name.endswith("GB/s") else f"{link.gb_s:.3g} GB/s, "
    return f"{link.name} ({speed}{link.origin})"
