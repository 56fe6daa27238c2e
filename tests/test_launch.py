"""The script starts exactly as it does under `python`."""

import os
import py_compile
import subprocess
import sys
import zipfile

import pytest
from launching import ONE_REGION, ONE_REGION_SUMMARY, SOURCE, environment, python, run, same, write

from paceline.launch.booting import interpreter_options

WHO_AM_I = """
    import os, sys, traceback, zlib
    import __main__
    print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.warnoptions, sys._xoptions)
    print(__name__, __package__, globals().get("__file__"), type(__loader__), type(__builtins__))
    print(__spec__ and __spec__.name, sorted(globals()), vars(__main__) is globals())
    print([(name, zlib.crc32(value)) for name, value in sorted(os.environb.items())])
    print(sys.stdout.write_through, sys.stdout.errors)
    print(sys.excepthook is sys.__excepthook__, "sitecustomize" in sys.modules)
    traceback.print_stack()
"""


@pytest.fixture
def project(tmp_path):
    for name in ["job.py", "-odd.py", "two words/é.py", "app/__main__.py", "pkg/__main__.py"]:
        write(tmp_path, name, WHO_AM_I)
    write(tmp_path, "pkg/__init__.py", "import sys\nprint('package', sys.argv)\n")
    write(tmp_path, "pkg/tool.py", WHO_AM_I)
    (tmp_path / "link.py").symlink_to(tmp_path / "pkg/tool.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.write(tmp_path / "job.py", "__main__.py")
    py_compile.compile(str(tmp_path / "job.py"), str(tmp_path / "compiled.pyc"))
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        ["job.py"],
        ["./pkg/../job.py", "", "a b"],
        ["job.py", "--replay", "off", "--help", "-m", "--", "-mx"],
        ["--", "-odd.py"],
        ["two words/é.py"],
        ["link.py"],
        ["app"],
        ["app.zip", "x"],
        ["compiled.pyc"],
        ["-m", "job", "--report", "x", "-h"],
        ["-m", "pkg"],
        ["-m", "pkg.tool", "--", "x"],
    ],
    ids=" ".join,
)
def test_script_sees_what_python_shows_it(project, command):
    assert "__main__" in same(project, *command).stdout


def test_module_name_may_be_joined_to_the_option(project):
    joined = run(project, "--skip", "-mX", "-mjob", "--lr", "3")
    assert joined == python(project, "-m", "job", "--lr", "3")


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_script_from_standard_input(tmp_path, name):
    outcome = same(tmp_path, name, "x", stdin="import sys\nprint(sys.argv, __file__)\n1 / 0\n")
    assert "ZeroDivisionError" in outcome.stderr


def test_standard_input_is_the_scripts(tmp_path):
    write(tmp_path, "job.py", "import sys\nprint(input('? '), sys.stdin.read())\n")
    assert same(tmp_path, "job.py", stdin="one\ntwo").stdout == "? one two\n"


@pytest.mark.parametrize("flags", ["-u", "-O", "-B -s", "-Werror::UserWarning -Xutf8", "-P"])
def test_interpreter_options_carry_over(project, flags):
    if flags == "-P" and sys.version_info < (3, 11):
        pytest.skip("-P is new in Python 3.11")
    assert same(project, "job.py", flags=flags.split(), env={"PYTHONUNBUFFERED": None}).status == 0


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("python /bin/paceline run -u x.py", []),
        ("python -um paceline run x.py", ["-u"]),
        ("python -uX dev -W error -mpaceline -O", ["-u", "-Xdev", "-Werror"]),
        ("python --check-hash-based-pycs never -- x", ["--check-hash-based-pycs", "never"]),
    ],
)
def test_interpreter_options_are_told_from_the_rest(command, options):
    assert interpreter_options(command.split()) == options


@pytest.mark.parametrize("flag", ["-E", "-I"])
def test_ignored_environment_stays_ignored(tmp_path, flag):
    if flag == "-I" and sys.version_info < (3, 11):
        pytest.skip("-I is refused on Python 3.10")
    if python(tmp_path, flag, "-c", "import paceline").status:
        pytest.skip("Paceline is importable only through PYTHONPATH")
    body = "import os\nprint(sys.path, __debug__, sorted(os.environ), os.environ['PYTHONPATH'])\n"
    write(tmp_path, "job.py", ONE_REGION, body)
    same(tmp_path, "job.py", flags=[flag], env={"PYTHONOPTIMIZE": "1"}, summary=ONE_REGION_SUMMARY)


@pytest.mark.parametrize(
    "env",
    [
        {"PYTHONSAFEPATH": "1"},
        {"PYTHONPATH": SOURCE + os.pathsep + os.pathsep + "pkg"},
        {"LANG": None, "LC_ALL": None, "LC_CTYPE": None},
        {"LANG": None, "LC_ALL": None, "LC_CTYPE": "C.UTF-8"},
    ],
    ids=["safe path", "relative path", "C locale", "UTF-8 locale"],
)
def test_environment_is_unchanged(project, env):
    assert same(project, "job.py", env=env).status == 0


def test_installations_own_sitecustomize_still_runs(tmp_path):
    write(tmp_path, "site/sitecustomize.py", "import builtins\nbuiltins.MARK = 'customized'\n")
    write(tmp_path, "job.py", ONE_REGION, "print(MARK, sys.modules['sitecustomize'].__file__)\n")
    env = {"PYTHONPATH": f"site{os.pathsep}{SOURCE}"}
    assert "customized" in same(tmp_path, "job.py", env=env, summary=ONE_REGION_SUMMARY).stdout


def test_script_keeps_the_launchers_process(tmp_path):
    write(tmp_path, "job.py", "import os\nprint(os.getpid())\n")
    command = [sys.executable, "-m", "paceline", "run", "job.py"]
    process = subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE)
    assert int(process.communicate()[0]) == process.pid


@pytest.mark.parametrize(
    ("source", "status"),
    [
        (b"\xef\xbb\xbfprint(ascii('\xc3\xa9'))\r\nraise ValueError\r\n", 1),
        (b"# coding: latin-1\nprint(ascii('\xe9'))", 0),
        (b"print('\xe9')\n", 1),
        ("print(1)\n".encode("utf-16"), 1),
        (b"def broken(:\n", 1),
        (b"", 0),
    ],
    ids=["BOM and CRLF", "latin-1", "undeclared", "UTF-16", "syntax error", "empty"],
)
def test_source_is_read_as_python_reads_it(tmp_path, source, status):
    (tmp_path / "job.py").write_bytes(source)
    assert same(tmp_path, "job.py").status == status


def test_classes_of_main_can_be_pickled(tmp_path):
    script = """
        import pickle
        class Config: pass
        data = pickle.dumps(Config())
        print(data, type(pickle.loads(data)) is Config)
    """
    write(tmp_path, "job.py", script)
    assert same(tmp_path, "job.py").stdout.endswith("True\n")
