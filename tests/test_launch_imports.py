"""Torch is patched when the script imports it, and no import of Paceline's disturbs the script."""

import os
import sys

import pytest
from launching import SOURCE, SPY, python, run, same, write, write_stand_ins

SHADOWS = ["attr", "click", "colorsys", "fractions", "json", "org", "pygments", "random", "rich"]


def write_shadows(folder):
    for name in SHADOWS:
        write(folder, f"{name}.py", f"print('own {name} runs')\nMINE = True\n")


def test_only_paceline_is_loaded_before_the_script(tmp_path):
    script = """
        import sys
        harmless = {"paceline", "__future__", *sys.builtin_module_names}
        print(sorted({name.split(".")[0] for name in sys.modules} - harmless))
    """
    write(tmp_path, "job.py", script)
    assert "'os'" in same(tmp_path, "job.py").stdout


def test_script_gets_its_own_modules_of_standard_names(tmp_path):
    names = [*SHADOWS, "copy", "dataclasses", "enum", "inspect", "token", "types", "typing"]
    for name in names:
        write(tmp_path, f"code/{name}.py", "MINE = True\n")
    script = f"print([hasattr(__import__(name), 'MINE') for name in {names}])"
    write(tmp_path, "code/job.py", script)
    assert same(tmp_path, "code/job.py", options=["--report", "r.json"]).stdout.startswith("[True")
    assert '"schema": 1' in (tmp_path / "r.json").read_text()


@pytest.mark.parametrize("imported", [[], SHADOWS], ids=["unused", "imported"])
@pytest.mark.parametrize("path", [SOURCE, f".{os.pathsep}{SOURCE}"], ids=["cwd", "PYTHONPATH"])
def test_scripts_files_are_never_run_by_accident(tmp_path, imported, path):
    write_shadows(tmp_path)
    region = """
        import sys
        if "paceline" in sys.modules:
            from paceline.launch.shadowing import OwnImports
            with OwnImports():
                from paceline.replay import ledger
            ledger.entry("Net", "module", False, None, None).calls = 1
    """
    write(tmp_path, "job.py", f"for name in {imported}: __import__(name)\n", region)
    summary = "paceline: replayed 0 of 1 region\n  Not replayed: Net: too few calls\n"
    options = ["--report", "r.json"]
    same(tmp_path, "job.py", options=options, env={"PYTHONPATH": path}, summary=summary)
    assert '"Net"' in (tmp_path / "r.json").read_text()


def test_own_imports_leave_the_scripts_modules_in_place(tmp_path):
    write_shadows(tmp_path)
    script = """
        import random
        from paceline.launch.shadowing import OwnImports
        with OwnImports():
            import json as real_json, random as real_random
        import json, random as again
        print(real_json.dumps([]), real_random.randrange(1), json.MINE, again is random)
    """
    write(tmp_path, "job.py", script)
    expected = "own random runs\nown json runs\n[] 0 True True\n"
    assert python(tmp_path, "job.py").stdout == expected


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        ("pass", []),
        ("import importlib.util; importlib.util.find_spec('torch').loader.get_filename()", []),
        ("import torch; import torch", ["torch runs", "install off ['A', 'B'] True"]),
        (
            "import keras",
            ["torch runs", "install off ['A', 'B'] True", "keras runs", "install_keras True"],
        ),
    ],
)
def test_patches_follow_the_scripts_imports(tmp_path, imports, expected):
    write_stand_ins(tmp_path)
    write(tmp_path, "job.py", SPY, imports, "\nprint('next line')\n")
    outcome = run(tmp_path, "--replay", "off", "--skip", "B", "--skip=A", "job.py")
    assert outcome.stdout.splitlines() == [*expected, "next line"]


def test_keras_imported_before_torch(tmp_path):
    write_stand_ins(tmp_path)
    write(tmp_path, "keras.py", "COMPLETE = True\n")
    write(tmp_path, "job.py", SPY, "import keras\nimport torch\n")
    assert (
        run(tmp_path, "job.py").stdout == "torch runs\ninstall auto [] True\ninstall_keras True\n"
    )


@pytest.mark.parametrize("error", ["ImportError('libcudart.so')", "OSError('libcudart.so')"])
def test_failed_import_of_torch_looks_as_usual(tmp_path, error):
    write(tmp_path, "torch.py", f"raise {error}\n")
    write(tmp_path, "job.py", "import torch\n")
    assert "libcudart" in same(tmp_path, "job.py").stderr


def test_script_goes_on_if_replay_cannot_start(tmp_path):
    write_stand_ins(tmp_path)
    write(tmp_path, "job.py", SPY, "spy.install = lambda s: 1 / 0\nimport torch\nprint('on')\n")
    outcome = run(tmp_path, "job.py")
    assert (outcome.status, outcome.stdout) == (0, "torch runs\nuninstall\non\n")
    assert outcome.stderr.startswith("paceline: replay is off, since it could not start: Zero")


# A frame that looks like one of Paceline's stands between the script and its error.
THROUGH_PACELINE = f"""
    import sys, threading
    def fail():
        raise ValueError("shapes")
    call = fail
    if "paceline" in sys.modules:
        call = eval(compile("lambda: fail()", {os.path.join(SOURCE, "paceline", "x.py")!r}, "eval"))
    def caught():
        try:
            call()
        except ValueError as error:
            return error
"""


@pytest.mark.parametrize(
    "ending",
    [
        "call()",
        "raise KeyError('later') from caught()",
        "raise ExceptionGroup('both', [caught(), caught()])",
        "sys.excepthook = lambda *error: sys.__excepthook__(*error)\ncall()",
        "import traceback\nsys.excepthook = traceback.print_exception\nimport torch\ncall()",
        "import torch\nthreading.Thread(target=call, name='loader').start()",
    ],
)
def test_tracebacks_hold_no_frame_of_pacelines(tmp_path, ending):
    if "ExceptionGroup" in ending and sys.version_info < (3, 11):
        pytest.skip("exception groups are new in Python 3.11")
    write_stand_ins(tmp_path)
    write(tmp_path, "job.py", THROUGH_PACELINE, SPY, "spy.install = id\n", ending)
    assert "ValueError: shapes" in same(tmp_path, "job.py").stderr


def test_pacelines_frames_can_be_asked_for(tmp_path):
    write(tmp_path, "job.py", THROUGH_PACELINE, "call()")
    assert "x.py" in run(tmp_path, "job.py", env={"PACELINE_TRACEBACK": "full"}).stderr
