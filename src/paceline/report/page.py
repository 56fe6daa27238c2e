"""What the HTML page shows, in the shapes that its templates lay out."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from paceline.diagnose.verdict import Finding, PhaseSummary, Verdict
from paceline.diagnose.views import groups, phase_names
from paceline.observe.record import Activity, Rank, Run, Site
from paceline.report import words

_CONTEXT = 3  # lines on either side of a blamed one
_MOST_LINES = 8
_LEAST_SHARE = 0.01  # of the step, for a line to be listed
_PHASE_COLOURS = 6  # in the style sheet
_WALL_PARTS = ("start-up", "warm-up", "profiler", "pauses", "exit")
_ENDINGS = {
    "running": "killed, or still running",
    "finished": "finished",
    "stopped": "stopped by --steps",
    "interrupted": "interrupted",
    "terminated": "terminated",
    "failed": "failed",
}


@dataclass(frozen=True)
class Segment:
    """One part of a stacked bar."""

    label: str
    colour: str  # a class of the style sheet
    amount: str
    share: float  # of the bar's whole length


@dataclass(frozen=True)
class Line:
    """What one line of the script spends on one activity, as the mean of the ranks."""

    place: str
    source: str
    activity: Activity
    ms: float
    share: float


def headline(run: Run, verdict: Verdict) -> str:
    if verdict.findings:
        title = verdict.findings[0].title
        first = title.split(" ")[0]
        return title[0].upper() + title[1:] if first.replace("-", "").isalpha() else title
    if not verdict.phases:
        return "No steady step was seen"
    return words.without_findings(run, verdict).capitalize()


def excerpt(run: Run, finding: Finding) -> list[tuple[int, str]]:
    """The blamed line and its neighbours, without the indentation that they share."""
    source = run.sources.get(finding.file or "", {})
    if finding.line is None or finding.line not in source:
        return []
    near = [n for n in range(finding.line - _CONTEXT, finding.line + _CONTEXT + 1) if n in source]
    lines = [source[n].expandtabs(4).rstrip().replace("\n", r"\n") for n in near]
    return list(zip(near, textwrap.dedent("\n".join(lines)).split("\n"), strict=True))


def step_bar(breakdown: Mapping[Activity, float], whole_ms: float) -> list[Segment]:
    """Always in the order of a step, so that the bars of several ranks line up."""
    return [
        Segment(label, activity, f"{words.figure(ms)} ms", ms / whole_ms)
        for activity, label in words.ACTIVITIES.items()
        if (ms := breakdown.get(activity, 0.0)) > 0 and whole_ms > 0
    ]


def mean_bar(phase: PhaseSummary) -> list[Segment]:
    means = words.mean_breakdown(phase)
    return step_bar(means, sum(means.values()))


def costliest_lines(run: Run) -> dict[str, list[Line]]:
    """By the name of the phase."""
    found = {}
    for group in groups(run):
        spent: dict[tuple[Site, Activity], float] = {}
        for spend in (spend for view in group.views for spend in view.spends):
            if spend.site is not None:
                key = (spend.site, spend.activity)
                spent[key] = spent.get(key, 0.0) + spend.ms / len(group.views)
        found[group.name] = [
            Line(
                words.place(site.file, site.line),
                group.views[0].source(site).expandtabs(1).strip(),
                activity,
                ms,
                ms / group.step_ms,
            )
            for (site, activity), ms in sorted(spent.items(), key=lambda item: -item[1])
            if ms >= _LEAST_SHARE * group.step_ms
        ][:_MOST_LINES]
    return found


def phase_colours(run: Run, verdict: Verdict) -> dict[str, str]:
    names = [phase.name for phase in verdict.phases]
    names += [name for wall in verdict.walls for name in wall.seconds if name not in _WALL_PARTS]
    names += [name for rank in run.ranks for name in phase_names(rank)]
    return {name: f"phase{at % _PHASE_COLOURS}" for at, name in enumerate(dict.fromkeys(names))}


def wall_bar(
    seconds: Mapping[str, float], whole_s: float, colours: Mapping[str, str]
) -> list[Segment]:
    return [
        Segment(name, colours.get(name, name), words.duration(spent), spent / whole_s)
        for name, spent in seconds.items()
        if spent > 0 and whole_s > 0
    ]


def mean_wall(verdict: Verdict) -> dict[str, float]:
    means: dict[str, float] = {}
    for wall in verdict.walls:
        for name, spent in wall.seconds.items():
            means[name] = means.get(name, 0.0) + spent / len(verdict.walls)
    return means


def longest_wall(verdict: Verdict) -> float:
    return max(sum(wall.seconds.values()) for wall in verdict.walls)


def endings(run: Run) -> str:
    counts = Counter(rank.ending for rank in run.ranks)
    return "; ".join(f"{number} {_ENDINGS[ending]}" for ending, number in counts.items())


def ending(rank: Rank) -> str:
    text = _ENDINGS[rank.ending]
    if rank.error:
        text += f" with {rank.error}"
    if rank.error_at:
        text += f" at {words.place(rank.error_at.file, rank.error_at.line)}"
    return text


def setup(run: Run) -> list[tuple[str, str]]:
    """What a reader of a bug report asks first. It is the first rank's."""
    if not run.ranks:
        return []
    rank = run.ranks[0]
    facts = rank.facts
    rows = [
        ("PyTorch", facts.torch_version),
        ("Framework", facts.framework or ""),
        ("Parameters", f"{facts.parameters:,}" if facts.parameters else ""),
        ("Gradients", words.size(facts.gradient_bytes) if facts.gradient_bytes else ""),
        ("Backend", facts.backend or ""),
        ("DataParallel", f"{facts.replicas} replicas" if facts.replicas > 1 else ""),
        ("torch.compile", "in use" if facts.compiled else ""),
        ("Paceline's replay", "on" if facts.replaying else ""),
    ]
    if rank.cores is not None:
        threads = words.count(rank.cores.threads, "torch thread")
        rows.append(("Cores", f"{words.figure(rank.cores.allowed)} allowed, {threads}"))
    for loader in rank.loaders:
        traits = [words.count(loader.workers, "worker")]
        traits += ["persistent"] * loader.persistent + ["pinned"] * loader.pinned
        at = f" at {words.place(loader.site.file, loader.site.line)}" if loader.site else ""
        rows.append(("Loader", f"{loader.dataset}{at}: {', '.join(traits)}"))
    rows += [("Environment", f"{name}={value}") for name, value in facts.environment.items()]
    return [(name, value) for name, value in rows if value]
