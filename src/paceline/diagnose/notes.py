"""What a reader must know beside the findings: how the run ended, and what was not seen."""

import signal
from collections.abc import Iterable, Iterator, Sequence

from paceline.diagnose.views import Group, ms, recurring_ms, spell, total
from paceline.observe.record import Rank, Run

_FEW_STEPS = 5
_LONG_PAUSE = 0.2  # of a phase's time
_MUCH_INFERENCE = 0.3  # of all steps' time, in a job that trains
_MUCH_PYTHON = 0.1  # of the step


def about(run: Run, groups: list[Group], unprofiled: list[str]) -> list[str]:
    hints = [*_inference(groups), *_python_in_forward(groups), *_hints(run, groups)]
    return about_seeing(run, groups, unprofiled) + sentences(hints)


def about_seeing(run: Run, groups: list[Group], unprofiled: Sequence[str] = ()) -> list[str]:
    gaps = [gap for rank in run.ranks for gap in rank.gaps]
    return sentences([*_endings(run), *run.problems, *_unseen(run, groups, unprofiled), *gaps])


def sentences(notes: Iterable[str]) -> list[str]:
    return [note[0].upper() + note[1:] + "." for note in dict.fromkeys(notes) if note]


def _endings(run: Run) -> Iterator[str]:
    ways: dict[str, list[Rank]] = {}
    for rank in run.ranks:
        if way := _ending(rank, run.status):
            ways.setdefault(way, []).append(rank)
    for way, ranks in ways.items():
        numbers = ", ".join(str(rank.rank) for rank in ranks[:8]) + ", ..." * (len(ranks) > 8)
        who = "the script" if ranks[0].world == 1 else f"rank{'s' * (len(ranks) > 1)} {numbers}"
        yield f"{who} {way}"
    if run.status and not any(rank.ending in ("failed", "interrupted") for rank in run.ranks):
        yield f"the command ended {_status(run.status)}"


def _ending(rank: Rank, status: int | None) -> str | None:
    if rank.ending == "failed":
        what = "ran out of memory" if "MemoryError" in (rank.error or "") else "failed"
        where = f" at {spell(rank.error_at)}" if rank.error_at else ""
        return f"{what} ({rank.error}{where}); this is what was seen until then"
    if rank.ending == "running":
        left = not status or (rank.world == 1 and 0 < status < 128)  # as by `os._exit`
        how = "ended without exit handlers" if left else "was killed"
        return f"{how}; this is what was seen until shortly before"
    if rank.ending in ("interrupted", "terminated"):
        return f"was {rank.ending}; this is what was seen until then"
    return None


def _status(status: int) -> str:
    if status > 0:
        return f"with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    hint = ", as when memory runs out" if status == -9 else ""
    return f"by {names.get(-status, f'signal {-status}')}{hint}"


def _unseen(run: Run, groups: list[Group], unprofiled: Sequence[str]) -> Iterator[str]:
    if not run.ranks and run.problems:  # they say why
        return
    if not run.ranks:
        yield (
            "no process called a torch module, took a backward pass or read a DataLoader. "
            "Python's -I, -E and -S, and a command that replaces PYTHONPATH, hide a process"
        )
        return
    if not groups:
        steps = max(sum(phase.steps for phase in rank.phases) for rank in run.ranks)
        yield f"{steps} step{'s' * (steps != 1)} ended, and a phase's first is always warm-up"
        return
    if missing := run.ranks[0].world - len(run.ranks):
        yield (
            f"{missing} of {run.ranks[0].world} ranks are not in this report, so waiting for them "
            "counts as communication. `paceline report A.json B.json` merges machines"
        )
    view = groups[0].views[0]
    if view.phase.steady_steps < _FEW_STEPS:
        yield f"only {view.phase.steady_steps} steady steps were timed, so the figures are rough"
    if unprofiled:
        where = f" in {' or '.join(unprofiled[:3])}" * (len(groups) > 1)
        yield (
            f"no kernels were profiled{where}, so causes on the GPU were not looked for, and "
            "savings count the host's time alone"
        )


def _inference(groups: list[Group]) -> Iterator[str]:
    others = [group for group in groups if group.views[0].phase.kind == "inference"]
    share = sum(each.seconds for each in others) / (sum(each.seconds for each in groups) or 1)
    if len(others) < len(groups) and share >= _MUCH_INFERENCE:
        yield (
            f"inference takes {share:.0%} of all steps' time, which training's figures leave out. "
            "If that is validation, run it less often or on fewer samples"
        )


def _python_in_forward(groups: list[Group]) -> Iterator[str]:
    """No finding, since it may be the model's own mathematics."""
    for view in groups[0].views[:1] if groups else ():
        window = view.phase.window
        if window is None or (line := window.python_in_forward) is None:
            continue
        if view.rank.facts.replicas > 1:  # the profiler sees no operation on their threads
            continue
        whole = sum(each.host_ms for each in window.stretches if each.activity == "forward")
        # Following lines slows Python most, so the line gets only what the rest cannot explain.
        left_ms = total(view.of("forward")) - (whole - line.host_ms) / window.steps
        spent_ms = min(left_ms, (line.host_ms - line.op_ms) / window.steps)
        if spent_ms >= _MUCH_PYTHON * view.step_ms:
            yield (
                f"inside forward, {spell(line.site)} takes about {ms(spent_ms)} a step outside "
                "torch's operations. If it only logs or checks, do that less often"
            )


def _hints(run: Run, groups: list[Group]) -> Iterator[str]:
    for view in groups[0].views[:1] if groups else ():
        for cost in view.phase.costs:
            once_ms = cost.ms - recurring_ms(cost)
            if once_ms > max(1000, _LONG_PAUSE * view.phase.steady_ms):
                yield f"one pause of {once_ms / 1000:.1f} s at {spell(cost.site)} is left out"
        if (
            view.phase.kind == "training"
            and view.rank.facts.ddp_at
            and not view.phase.synced_passes
        ):
            yield (
                f"the DDP made at {spell(view.rank.facts.ddp_at)} exchanged no gradients. If the "
                "script calls its `.module`, the replicas are drifting apart"
            )
    if any(rank.facts.finds_unused for rank in run.ranks):
        yield "`find_unused_parameters=True` walks the graph at every step; drop it if all are used"
