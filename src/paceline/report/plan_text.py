"""A plan in a terminal: the main phase in full, and the advice for each of the others."""

from rich.text import Text

from paceline.plan.record import PhasePlan, Plan
from paceline.report import plan_words
from paceline.report.plan_words import IN_WORDS, Table
from paceline.report.rows import text, wrap

_MOST_ROWS = 8  # of one fact or note


def describe(plan: Plan) -> list[Text]:
    main, *others = plan.phases
    lines = _advice(plan, main)
    lines.append(text((f"Measured, over {main.observed.steady_steps:,} steady steps", "bold")))
    lines += _facts(plan_words.observed(main.observed))
    lines += wrap(("Predicted. ", "bold"), plan_words.machines(plan), hang=2, most=_MOST_ROWS)
    for title, rows in plan_words.scalings(main):
        lines += _table(title, plan_words.scaling_table(rows))
    lines += _table("One GPU, as written", plan_words.batch_table(main))
    lines += _notes(main.notes)
    for phase in others:
        lines += [*_advice(plan, phase), *_notes([n for n in phase.notes if n not in main.notes])]
    return lines + _notes(plan.notes)


def _advice(plan: Plan, phase: PhasePlan) -> list[Text]:
    headline = f"paceline: for {phase.name}, use {plan_words.headline(phase.advice)}"
    # Not wrapped, so that it can be pasted.
    command = text("  ", ("Run: ", "cyan"), (phase.advice.command, "bold"))
    return [text((headline, "bold")), *_facts(plan_words.advised(plan, phase)), command]


def _facts(facts: list[tuple[str, str]]) -> list[Text]:
    wrapped = (wrap((f"{k}: ", "cyan"), v, indent=2, hang=2, most=_MOST_ROWS) for k, v in facts)
    return [row for rows in wrapped for row in rows]


def _notes(notes: list[str]) -> list[Text]:
    return [
        row for note in notes for row in wrap(("Note: ", "cyan"), note, hang=2, most=_MOST_ROWS)
    ]


def _table(title: str, table: Table) -> list[Text]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [text("  ", (title, "cyan"))]
    for cells in table:
        columns = zip(cells, widths, table[0], strict=True)
        padded = [
            c.ljust(width) if name in IN_WORDS else c.rjust(width) for c, width, name in columns
        ]
        lines.append(text("    ", ("  ".join(padded).rstrip(), "dim" if cells is table[0] else "")))
    return lines
