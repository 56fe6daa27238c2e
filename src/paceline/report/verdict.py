"""The verdict on a run, on one screen of a terminal."""

import os

from rich.text import Text

from paceline.diagnose.verdict import Finding, PhaseSummary, Verdict
from paceline.observe.record import Run
from paceline.report import words
from paceline.report.rows import WIDTH, Part, clip, listing, text, wrap

HEIGHT = 24
_NOTE_ROWS = 3  # that findings cannot take from the notes
_LONGEST_PLACE = 78
_LEAST_SHARE = 0.03  # of the step, for an activity to be named
_MOST_ACTIVITIES = 5
_ELSEWHERE = "--html shows them all"


def describe(run: Run, verdict: Verdict) -> list[Text]:
    """At most `HEIGHT` rows of `WIDTH` columns, whatever the run holds."""
    head = _measurements(verdict.phases)
    ruled_out = _ruled_out(verdict)
    room = HEIGHT - len(head) - len(ruled_out)
    findings = _findings(run, verdict, room - len(_notes(verdict.notes, _NOTE_ROWS + 1)))
    return [*head, *findings, *ruled_out, *_notes(verdict.notes, room - len(findings))]


def _measurements(phases: list[PhaseSummary]) -> list[Text]:
    if not phases:
        return [text(("paceline:", "bold"), " no steady step was seen, so nothing was measured")]
    main, *others = phases
    steps = words.count(main.steady_steps, "steady step")
    rows = wrap(
        ("paceline: " + _speed(main), "bold"),
        f" ({main.name}; measured over {steps})",
        hang=2,
        most=2,
    )
    facts = [f"Batch {words.batch(main)}"]
    if main.epoch_s is not None:
        facts.append(f"{words.duration(main.epoch_s)} an epoch")
    if (busy := words.gpu_share(main.ranks)) is not None:
        facts.append(f"GPU busy for {words.percent(busy)} of the step")
    rows.append(clip("; ".join(facts), indent=2))
    rows += _breakdown(main)
    speeds = [f"{phase.name}, {_speed(phase)}" for phase in others]
    return rows + listing(("Also measured: ", "cyan"), speeds, indent=2, most=1)


def _speed(phase: PhaseSummary) -> str:
    step = f"{words.figure(phase.step_ms)} ms a step"
    if phase.samples_per_s is None:
        return step
    return f"{step}, {words.figure(phase.samples_per_s)} samples a second"


def _breakdown(phase: PhaseSummary) -> list[Text]:
    means = words.mean_breakdown(phase)
    total = sum(means.values())
    named = [
        f"{words.ACTIVITIES[activity]} {words.percent(ms / total)}"
        for activity, ms in list(means.items())[:_MOST_ACTIVITIES]
        if ms >= _LEAST_SHARE * total
    ]
    label = "The step goes to: " if len(phase.ranks) == 1 else "The mean rank's step goes to: "
    return listing((label, "cyan"), named, by=",", indent=2, most=2)


def _findings(run: Run, verdict: Verdict, room: int) -> list[Text]:
    """In full from the top while there is room, then a row each, then a count."""
    if not verdict.findings:
        if not verdict.phases:
            return []
        colour = "yellow" if verdict.unprofiled else "green"
        return [text(("Verdict: ", "bold"), (words.without_findings(run, verdict), colour))]
    rows = [text(("Findings", "bold"), " (savings are predicted; evidence is measured)")]
    left = list(verdict.findings)
    while left:
        block = _in_full(run, verdict, left[0])
        # The costliest is always given in full: the screen's other parts leave room for it.
        if len(rows) > 1 and len(rows) + len(block) + min(len(left) - 1, 2) > room:
            break
        rows += block
        del left[0]
    while left and len(rows) + min(len(left), 2) <= room:
        rows.append(_in_brief(run, verdict, left.pop(0)))
    if left:
        ids = ", ".join(finding.id for finding in left)
        rows.append(clip((f"... and {len(left):,} more ({_ELSEWHERE}): {ids}", "dim"), indent=2))
    return rows


def _in_full(run: Run, verdict: Verdict, finding: Finding) -> list[Text]:
    saving = _saving(verdict, finding)
    name: Part = (finding.id, "bold yellow")
    rows = [clip(name, ": ", (saving, "bold"), f"; {finding.title}", indent=2)]
    where = _where(run, finding)
    source = run.sources.get(finding.file or "", {}).get(finding.line or 0, "")
    source = source.expandtabs(1).strip()
    if source and len(where) + min(len(source), WIDTH // 2) + 6 > WIDTH:
        rows += [clip((where, "cyan"), indent=4), clip((source, "italic"), indent=6)]
    elif where:
        rows.append(clip((where, "cyan"), "  " if source else "", (source, "italic"), indent=4))
    if finding.evidence:
        rows += wrap(finding.evidence, indent=4, most=3)
    return rows + wrap(("Remedy: ", "green"), finding.remedy, indent=4, most=4)


def _in_brief(run: Run, verdict: Verdict, finding: Finding) -> Text:
    saving = _saving(verdict, finding)
    free = WIDTH - len(f"  {finding.id}: {saving}; , rank {finding.rank}")
    where = _where(run, finding, max(free, 20))
    rest: Part = (where, "cyan") if where else finding.title
    return clip((finding.id, "bold yellow"), ": ", (saving, "bold"), "; ", rest, indent=2)


def _saving(verdict: Verdict, finding: Finding) -> str:
    if not finding.ms_per_step:
        return "saves no time" if finding.only_time else "not a matter of step time"
    is_main = not verdict.phases or finding.phase in ("", verdict.phases[0].name)
    step = "a step" if is_main else f"a step of {finding.phase}"
    return f"saves {words.figure(finding.ms_per_step)} ms {step} ({words.percent(finding.share)})"


def _where(run: Run, finding: Finding, longest: int = _LONGEST_PLACE) -> str:
    rank = f"rank {finding.rank}" if words.has_several_ranks(run) else ""
    return ", ".join(filter(None, [_place(finding, longest), rank]))


def _place(finding: Finding, longest: int) -> str:
    """A long path loses its start, which says least."""
    place = words.place(finding.file, finding.line)
    if len(place) > longest >= len(name := os.path.basename(place)) + 4:
        return f".../{name}"
    return place if len(place) <= longest else "..." + place[3 - longest :]


def _ruled_out(verdict: Verdict) -> list[Text]:
    main = ("", *(phase.name for phase in verdict.phases[:1]))
    items = [
        f"{each.id}{' at ' if each.file else ''}{_place(each, 28)}: {words.percent(each.share)}"
        + ("" if each.phase in main else f" of {each.phase}")
        for each in verdict.ruled_out
    ]
    if items:
        items[0] += ", not the main cause" if verdict.findings else ", too little to matter"
    return listing(("Ruled out (predicted): ", "bold"), items, most=2)


def _notes(notes: list[str], room: int) -> list[Text]:
    rows: list[Text] = []
    for at, note in enumerate(notes):
        free = room - len(rows) - (at + 1 < len(notes))
        block = wrap(("Note: ", "bold"), note, hang=2, most=max(1, free) if at == 0 else room)
        if at and len(block) > free:
            rest = words.count(len(notes) - at, "more note")
            return [*rows, text((f"... and {rest} ({_ELSEWHERE})", "dim"))]
        rows += block
    return rows
