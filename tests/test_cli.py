"""Help, and mistakes on the command line."""

import os

import pytest
from launching import python, write

import paceline


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "nothing to run"),
        (["run", "-m"], "nothing to run"),
        (["run", "absent.py"], "cannot open script 'absent.py': No such file"),
        (["run", "two\nlines.py"], r"cannot open script 'two\nlines.py'"),
        (["run", ""], "cannot open script ''"),
        (["run", "out"], "it has no __main__.py"),
        (["run", "-m", "absent.part"], "no module named 'absent.part'"),
        (["run", "-m", "absent.py"], "to run a file, leave out -m"),
        (["run", "-m", "job.py"], "to run a file, leave out -m"),
        (["run", "-m", "pkg.absent"], "no module named 'pkg.absent'"),
        (["run", "-m", "pkg"], "cannot run package 'pkg': it has no __main__.py"),
        (["run", "-m", ".job"], "no module named '.job'"),
        (["run", "--replay", "often", "job.py"], "'often' is not one of"),
        (["run", "--replay"], "--replay"),
        (["run", "--repaly", "off", "job.py"], "--repaly"),
        (["run", "--report", "absent/r.json", "job.py"], "'absent/r.json': No such file"),
        (["run", "--report", "job.py/r.json", "job.py"], "Not a directory"),
        (["run", "--report", "r" * 300, "job.py"], "too long"),
        (["run", "--report", "out", "job.py"], "not a folder"),
        (["run", "--report", "", "job.py"], "not a folder"),
        (["run", "--report", "pipe", "job.py"], "regular file"),
        (["run", "--report", "job.py", "job.py"], "would overwrite a script"),
        (["demo", "--steps", "3"], "--steps"),
        (["job.py"], "paceline run job.py"),
        (["walk"], "No such command"),
    ],
    ids=lambda value: " ".join(value)[:50] if isinstance(value, list) else "",
)
def test_mistake_gets_one_line_and_status_2(tmp_path, arguments, message):
    write(tmp_path, "job.py", "print('started')\n")
    write(tmp_path, "pkg/__init__.py", "print('started')\n")
    (tmp_path / "out").mkdir()
    os.mkfifo(tmp_path / "pipe")
    outcome = python(tmp_path, "-m", "paceline", *arguments)
    assert (outcome.status, outcome.stdout) == (2, "")
    (line,) = outcome.stderr.splitlines()
    assert line.startswith("paceline: ")
    assert message in line


def test_package_that_extends_its_own_path_is_left_to_python(tmp_path):
    write(tmp_path, "pkg/__init__.py", "__path__.append('plugins')\n")
    write(tmp_path, "plugins/tool.py", "print('found')\n")
    assert python(tmp_path, "-m", "paceline", "run", "-m", "pkg.tool").stdout == "found\n"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--help"], "Usage: paceline [OPTIONS]"),
        (["run", "-h"], "Usage: paceline run [OPTIONS] (SCRIPT | -m MODULE) [ARG]..."),
        (["--version"], f"paceline {paceline.__version__}\n"),
    ],
)
def test_help_and_version_do_not_load_torch(tmp_path, arguments, text):
    outcome = python(tmp_path, "-X", "importtime", "-m", "paceline", *arguments)
    assert outcome.status == 0
    assert outcome.stdout.startswith(text)
    imported = {line.split("|")[-1].strip() for line in outcome.stderr.splitlines()}
    assert "click" in imported
    assert "torch" not in imported


def test_no_verb_shows_help(tmp_path):
    outcome = python(tmp_path, "-m", "paceline")
    assert outcome.status == 2
    assert "Commands:" in outcome.stderr
