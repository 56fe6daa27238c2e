"""The file of `paceline doctor --json`: a verdict for other programs, and the record behind it."""

import contextlib
import json
import os
from typing import Any, TypeVar

import msgspec

from paceline.diagnose.doctor import diagnose
from paceline.diagnose.verdict import Verdict
from paceline.hardware.record import Machine
from paceline.observe.merge import merge, same_job
from paceline.observe.record import Run
from paceline.report import lock, saved
from paceline.report.consistency import problems
from paceline.report.terminal import printable

KIND, PLAN_KIND = "doctor", "plan"
MOST_BYTES = 256 * 2**20
_FOREIGN = "it was not saved by `paceline doctor --json`"
Record = TypeVar("Record")


class RunFileError(Exception):
    """A file cannot be read as a run. The message is one line, for the user."""


class _Refused(Exception):
    """The reason alone, without the file's name."""


def save(path: str, run: Run, verdict: Verdict) -> None:
    main = verdict.phases[0] if verdict.phases else None
    conclusions = msgspec.to_builtins(verdict)
    content = {
        "kind": KIND,
        "steps": main.steps if main else 0,
        "step_ms": main.step_ms if main else None,
        "samples_per_s": main.samples_per_s if main else None,
        "findings": conclusions.pop("findings"),
        **conclusions,
        "run": msgspec.to_builtins(run),
    }
    saved.write(path, content, packed={"run"})


def add_to(path: str, run: Run) -> Run:
    """Save `run`, together with the ranks that other doctors of its job have saved there."""
    if all(rank.world <= len(run.ranks) for rank in run.ranks):  # no other doctor has a part
        save(path, run, diagnose(run))
        return run
    with lock.turn(path):
        with contextlib.suppress(RunFileError):
            if same_job(earlier := load(path), run):
                run = merge([earlier, run])
        save(path, run, diagnose(run))
    return run


def load(path: str) -> Run:
    """Only the record is read, so that a report has the diagnosis of this version."""
    try:
        return _record(_parse(_read(path)))
    except _Refused as reason:
        raise RunFileError(
            f"cannot read run {os.fspath(path)!r}: {printable(str(reason))}"
        ) from None


def load_machine(path: str) -> Machine:
    """From the file of `paceline hardware --json`."""
    foreign = "it was not saved by `paceline hardware --json`"
    try:
        content = _parse(_read(path), foreign)
        _check_kind(content, ("hardware",), foreign)
        machine = _converted(content, "machine", Machine)
        if problem := next(problems(Run([], 0, [], [machine])), None):
            raise _Refused(f"it is inconsistent: {problem.replace('run.machines[0]', 'machine')}")
    except _Refused as reason:
        raise RunFileError(f"cannot read hardware {path!r}: {printable(str(reason))}") from None
    return machine


def diagnose_loaded(run: Run) -> Verdict:
    """An edited file can pass `load` with figures that no machine gives, such as a clock of 0."""
    try:
        return diagnose(run)
    except ArithmeticError as error:
        raise RunFileError(f"cannot diagnose the run: it is inconsistent ({error})") from None


def _read(path: str) -> bytes:
    too_large = _Refused(f"it is larger than {MOST_BYTES // 2**20} MiB, the most that a run may be")
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MOST_BYTES:
                raise too_large
            content = file.read(MOST_BYTES + 1)  # a pipe does not tell its size
    except OSError as error:
        raise _Refused(error.strerror) from None
    if len(content) > MOST_BYTES:
        raise too_large
    return content


def _parse(content: bytes, foreign: str = _FOREIGN) -> object:
    if not content or content.isspace():
        raise _Refused("it is empty")
    try:
        # Not msgspec's decoder, which refuses the surrogates of a file name's stray bytes.
        return json.loads(content)
    except json.JSONDecodeError as error:
        if error.doc.lstrip().startswith("{") and '"schema"' in error.doc:
            where = f"line {error.lineno}, column {error.colno}"
            raise _Refused(f"it is truncated or damaged: the JSON breaks at {where}") from None
        raise _Refused(f"it is not JSON, or is truncated; {foreign}") from None
    except UnicodeDecodeError:
        raise _Refused(f"it is not JSON text; {foreign}") from None
    except ValueError:
        raise _Refused(f"it holds a number that is too long; {foreign}") from None
    except RecursionError:
        raise _Refused(f"it is nested too deeply; {foreign}") from None


def _record(content: Any) -> Run:
    if isinstance(content, dict) and "regions" in content and content.get("schema") == saved.SCHEMA:
        raise _Refused("it is from `paceline run --report`; save one with `paceline doctor --json`")
    _check_kind(content, (KIND, PLAN_KIND), _FOREIGN)
    run = _converted(content, "run", Run)
    if problem := next(problems(run), None):
        raise _Refused(f"it is inconsistent: {problem}")
    run.ranks.sort(key=lambda rank: rank.rank)
    return run


def _check_kind(content: Any, kinds: tuple[str, ...], foreign: str) -> None:
    if not isinstance(content, dict):
        raise _Refused(foreign)
    if type(content.get("schema")) is not int:
        damaged = 'it is damaged: its "schema" is not written as an integer'
        raise _Refused(damaged if content.get("kind") in kinds else foreign)
    if content["schema"] > saved.SCHEMA:
        raise _Refused(
            f"its schema, {content['schema']!s:.20}, is newer than this version's, {saved.SCHEMA};"
            " upgrade Paceline"
        )
    if content["schema"] != saved.SCHEMA or content.get("kind") not in kinds:
        raise _Refused(foreign)


def _converted(content: Any, key: str, kind: type[Record]) -> Record:
    if key not in content:
        raise _Refused(f'it is damaged: its record, "{key}", is missing')
    try:
        return msgspec.convert(content[key], kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _Refused(f"it is damaged: {str(error).replace('`$', f'`{key}'):.200}") from None
