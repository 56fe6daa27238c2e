"""Causes on the script's own lines, between the model's calls."""

import dataclasses
import re

from paceline.diagnose.verdict import Finding
from paceline.diagnose.views import Spend, View, costliest, ms, spell, total
from paceline.observe.record import COMPUTE, Site, Stretch

_LEAST_SHARE = 0.01  # of the step, for a line to be named
_LEAST_MS = 0.25  # the probes' own time falls on the lines beside them
_TENSOR_WORK_SHARE = 0.25  # below which, on a CPU, operations are taken for the job's own work
_FEWEST_RUNS = 8
_LEFT_BY_FOREACH = 0.1  # assumed, of the cost of the calls
_MOST_ROUNDS = 4  # over the weights, by one line in a step
_PYTHON_MS_AN_OPERATION = 1.0  # beyond which a line's time is not in preparing its operations
_ABOUT_WEIGHTS = re.compile(
    r"param|(?<!zero_)(?<!no_)grad|state_dict|weights|variables|(?<![a-z])ema|shadow", re.IGNORECASE
)
_SAVES = re.compile(r"\._?save\w*$|^(pickle|joblib\S*)\.dump")
_FRAMEWORK = re.compile(r"(keras|lightning\w*|pytorch_lightning|accelerate|transformers)\.")
_ADD_ON = re.compile(r"\.(callbacks|loggers)\.")


def is_saving(spend: Spend) -> bool:
    return spend.activity == "checkpoint" or bool(_SAVES.search(spend.detail))


def is_stopping_workers(spend: Spend) -> bool:
    """A loader's iterator was dropped before its end."""
    return spend.detail == "torch.utils.data.dataloader.__del__"


def loop_lines(view: View) -> set[Site | None]:
    """Lines that run once for each weight."""
    window = view.phase.window
    found: set[Site | None] = set()
    for site, line in view.lines.items() if window else ():
        runs = line.runs / window.steps if window else 0
        if runs < _FEWEST_RUNS or not line.ops or line.differentiable:
            continue
        by_weight = any(_makes_rounds(runs, count) for count in view.rank.facts.tensor_counts)
        by_weight &= not _makes_rounds(runs, view.phase.batch)
        by_name = _names_weights(view, site) and "_foreach_" not in view.source(site)
        if (by_weight or by_name) and not _is_in_another_library(view, site):
            found.add(site)
    for site, line in view.lines.items():  # the `for` above, and statements without operations
        near = any(site and each and _is_near(site, each) for each in found)
        if window and near and not line.ops and line.runs >= _FEWEST_RUNS * window.steps:
            found = found | {site}
    return found


def _makes_rounds(runs: float, count: int) -> bool:
    """A comprehension is one line that runs once or twice more than it has items."""
    rounds = range(1, _MOST_ROUNDS + 1)
    return count >= _FEWEST_RUNS and any(0 <= runs - n * count <= 2 * n for n in rounds)


def _names_weights(view: View, site: Site | None) -> bool:
    """In the line itself, or in the loop around it."""
    *above, line = view.source(site, above=3).split("\n")
    depth, inside = _indent(line), [line]
    for text in reversed(above):
        inside.append(text)
        if _indent(text) < depth and text.lstrip().startswith(("for ", "while ")):
            return bool(_ABOUT_WEIGHTS.search("\n".join(inside)))
    is_a_loop = re.search(r"\bfor\b", line)  # or else the loop begins further up
    return bool(_ABOUT_WEIGHTS.search(line if is_a_loop else "\n".join(inside)))


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _is_in_another_library(view: View, site: Site | None) -> bool:
    """Such as NumPy, which `torch._foreach_*` cannot replace."""
    spends = [spend for spend in view.of("script") if spend.site == site]
    foreign = [s for s in spends if s.detail and not s.detail.startswith(("torch.", "keras."))]
    return total(foreign) > total(spends) / 2


def parameter_loop(view: View) -> Finding | None:
    sites, window = loop_lines(view), view.phase.window
    spends = [spend for spend in view.of("script") if spend.site in sites]
    if window is None or not sites:
        return None
    whole = Stretch("script", None)
    for site in sites:
        whole.add(view.lines[site])
    site = max(sites, key=lambda each: view.lines[each].host_ms * bool(view.lines[each].ops))
    text = view.source(site, above=3).lower()
    checks = whole.syncs or re.search(r"isnan|isinf|isfinite|norm|clip|clamp", text)
    averages = not checks and re.search(r"ema|decay|lerp|avg|average|shadow|beta|tau", text)
    if view.pace is None:
        # On a CPU the arithmetic stays, though `lerp` does an average's in one pass.
        bulk_ms = min(total(spends), whole.bulk_ms / window.steps)
        saved = (1 - _LEFT_BY_FOREACH) * (total(spends) - bulk_ms)
        saved += bulk_ms / 2 if averages else 0.0
    else:

        def fused(stretch: Stretch) -> Stretch:
            if stretch.activity != "script" or stretch.site not in sites:
                return stretch
            # A multi-tensor kernel takes dozens of tensors, and no tensor waits for a launch.
            return dataclasses.replace(
                stretch,
                host_ms=_LEFT_BY_FOREACH * stretch.host_ms,
                gpu_ms=max(0.0, stretch.gpu_ms - 0.001 * stretch.kernels),
                kernels=stretch.kernels // 32,
                syncs=min(1, stretch.syncs),
            )

        saved = min(view.pace.saving(fused), max(total(spends), whole.gpu_ms / window.steps))
    if checks:
        how = "`clip_grad_norm_` or `torch.nn.utils.get_total_norm`, and read one value a step"
    elif averages:
        how = "`torch._foreach_lerp_` or `swa_utils.get_ema_multi_avg_fn`, or update less often"
    else:
        how = "the `torch._foreach_*` form of its operations"
    reads = f", {whole.syncs // window.steps} of them waiting for the GPU" if whole.syncs else ""
    return Finding(
        "parameter-loop",
        "a Python loop over the weights",
        saved,
        f"It runs {view.lines[site].runs // window.steps:,} times a step and issues "
        f"{whole.ops // window.steps:,} small operations{reads}, in {ms(total(spends))}.",
        f"Treat all the tensors at once with {how}.",
    ).at(site)


def host_work(view: View) -> Finding | None:
    if view.on_gpu and view.pace is None:
        return None  # any line may only be waiting for the GPU
    spends = chores(view)
    by_site: dict[Site | None, list[Spend]] = {}
    for spend in spends:
        by_site.setdefault(spend.site, []).append(spend)
    named = [
        s
        for group in by_site.values()
        if total(group) >= max(_LEAST_MS, _LEAST_SHARE * view.step_ms)
        for s in group
    ]
    if not named:
        return None
    site = costliest(named)
    worst = by_site[site][0]
    calling = f", in `{worst.detail}`" if worst.detail else ""
    often = "" if worst.frequency > 0.7 else f", once in about {1 / worst.frequency:.0f} steps"
    others = [spell(each) for each in dict.fromkeys(s.site for s in named) if each != site][:3]
    rest = f" Other lines add {ms(total(named) - total(by_site[site]))}: {', '.join(others)}."
    remedy = "Do it less often, or hand it to a background thread or process."
    if "prog" in worst.detail and _ADD_ON.search(worst.detail):
        quieter = "`verbose=2`" if worst.detail.startswith("keras") else "a higher `refresh_rate`"
        remedy = f"Draw the progress bar less often, with {quieter}."
    return Finding(
        "host-work",
        "Python work between the model's calls",
        view.saving(named),
        f"This line takes {ms(total(by_site[site]))} a step{calling}{often}.{rest * bool(others)}",
        remedy,
    ).at(site)


def chores(view: View) -> list[Spend]:
    """The script's time that is neither the model's mathematics nor another cause's."""
    loops = loop_lines(view)
    return [
        spend
        for spend in view.of("script")
        if spend.site not in loops and not _is_needed(view, spend)
        if not is_saving(spend) and not is_stopping_workers(spend)
    ]


def _is_needed(view: View, spend: Spend) -> bool:
    if view.rank.world > 1 and ".wait()" in view.source(spend.site):
        return True
    if spend.detail.startswith("torch.optim.optimizer."):
        return True  # the way into `step`, with our probe on it
    if _is_framework_loop(view, spend):
        return not _ADD_ON.search(spend.detail)
    line = view.lines.get(spend.site)
    if line is None:  # it did not run in the window, or there was none
        is_tensor_work = spend.detail.startswith("torch.") and spend.frequency > 0.5
        return is_tensor_work or (
            view.phase.window is None and spend.frequency > 0.5 and _computes(view, spend)
        )
    if line.waits or line.upload_bytes:
        return True
    if line.differentiable and (window := view.phase.window):
        usual_ms = (line.op_ms + _PYTHON_MS_AN_OPERATION * line.ops) / window.steps
        return spend.ms < 2 * usual_ms
    is_mostly_operations = line.op_ms > 0.5 * line.host_ms
    if view.on_gpu:
        return is_mostly_operations and line.kernels > 0
    return is_mostly_operations and spend.ms < _TENSOR_WORK_SHARE * view.step_ms


def _is_framework_loop(view: View, spend: Spend) -> bool:
    """A line such as `fit(...)` holds the whole loop, whose bookkeeping is not the script's."""
    there = {each.activity for each in view.spends if each.site == spend.site}
    if not spend.detail:  # too brief for a stack sample
        return not there.isdisjoint(COMPUTE) and not there.isdisjoint(("input", "optimizer"))
    return bool(_FRAMEWORK.match(spend.detail) and there & {*COMPUTE, "input", "restart"})


def _computes(view: View, spend: Spend) -> bool:
    """Without a window, only the source can tell."""
    return bool(re.search(r"loss|torch\.|\bF\.|@", view.source(spend.site)))


def _is_near(one: Site, other: Site) -> bool:
    return one.file == other.file and abs(one.line - other.line) <= 4
