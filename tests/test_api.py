"""`enable`, `disable`, `replay` and `skip`, as a script or notebook calls them."""

import pytest
from launching import ONE_REGION, ONE_REGION_SUMMARY, SPY, python, run, write, write_stand_ins

import paceline


def test_importing_changes_nothing(tmp_path):
    script = """
        import atexit, os, sys
        def state():
            return *sys.meta_path, *sys.path, sys.excepthook, dict(os.environ), atexit._ncallbacks()
        before, modules = state(), set(sys.modules)
        import paceline
        print(state() == before, {"torch", "click", "rich"} & set(sys.modules))
        import paceline.replay.settings
        print(callable(paceline.replay))
    """
    write(tmp_path, "job.py", script)
    assert python(tmp_path, "job.py").stdout == "True set()\nTrue\n"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("paceline.enable(); print('-'); import torch", "-, torch runs, install auto [] True"),
        (
            "import torch; paceline.enable(replay='always', skip='Net')",
            "torch runs, install always ['Net'] True",
        ),
        ("paceline.enable(); paceline.disable(); import torch", "uninstall, torch runs"),
        (
            "import keras; paceline.enable(); paceline.disable(); paceline.enable(skip=['A'])",
            "torch runs, keras runs, install auto [] True, install_keras True, uninstall, "
            "install auto ['A'] True, install_keras True",
        ),
    ],
)
def test_enable_and_disable(tmp_path, script, expected):
    write_stand_ins(tmp_path)
    write(tmp_path, "job.py", SPY, script)
    assert ", ".join(python(tmp_path, "job.py").stdout.splitlines()) == expected


def test_enable_starts_from_the_command_line(tmp_path):
    write_stand_ins(tmp_path)
    script = """
        paceline.enable()
        import torch
        paceline.enable(skip=["B"])
        paceline.enable(replay="auto")
    """
    write(tmp_path, "job.py", SPY, script)
    assert run(tmp_path, "--replay", "off", "--skip", "A", "job.py").stdout.splitlines()[1:] == [
        "install off ['A'] True",
        "install off ['A', 'B'] True",
        "install auto ['A'] True",
    ]


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="auto, always, off"):
        paceline.enable(replay="often")
    with pytest.raises(TypeError, match=r"paceline\.skip\(\)"):
        paceline.enable(skip=[dict])


@pytest.mark.parametrize(
    ("launch", "ending", "expected"),
    [
        (python, "paceline.enable()", "end\n" + ONE_REGION_SUMMARY),
        (python, "paceline.disable(); paceline.disable()", ONE_REGION_SUMMARY + "end\n"),
        (run, "paceline.disable()", "end\n" + ONE_REGION_SUMMARY),
    ],
)
def test_summary_is_printed_once(tmp_path, launch, ending, expected):
    start = "import paceline\npaceline.enable()\n"
    write(tmp_path, "job.py", start, ONE_REGION, ending, "\nprint('end', file=sys.stderr)\n")
    assert launch(tmp_path, "job.py").stderr == expected


def test_spawned_worker_that_enables_prints_no_summary(tmp_path):
    script = """
        import multiprocessing
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=print, args=["worked"])
            worker.start()
            worker.join()
    """
    write(tmp_path, "job.py", "import paceline\npaceline.enable()\n", ONE_REGION, script)
    outcome = python(tmp_path, "job.py")
    assert (outcome.stdout, outcome.stderr) == ("worked\n", ONE_REGION_SUMMARY)


def test_decorators_reach_the_engine(tmp_path):
    script = """
        import paceline, torch

        @paceline.replay
        def smooth(x):
            return (x * 2).tanh()

        skipped = paceline.skip(torch.nn.Tanh())
        for step in range(12):
            x = torch.full((3,), step / 12)
            assert torch.equal(smooth(x), skipped(x * 2))
    """
    write(tmp_path, "job.py", script)
    outcome = run(tmp_path, "--replay", "always", "job.py")
    assert outcome.status == 0, outcome.stderr
    assert "Replayed: smooth, " in outcome.stderr
    assert "Replayed: Tanh" not in outcome.stderr
