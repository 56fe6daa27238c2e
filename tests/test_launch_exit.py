"""The script ends exactly as it does under `python`, and the summary comes last, once."""

import json
import os
import signal
import subprocess
import sys

import pytest
from launching import ONE_REGION, ONE_REGION_SUMMARY, environment, run, same, write


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("sys.exit()", 0),
        ("sys.exit(3)", 3),
        ("sys.exit('bad config')", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("raise ValueError('a') from KeyError('b')", 1),
        ("sys.excepthook = lambda *e: print('hook', e[2].tb_frame.f_back, e[2].tb_next); 1/0", 1),
        ("sys.stderr = open('log', 'w'); sys.stderr.close()", 0),
        ("sys.stdout.close(); sys.stderr.close()", 0),
    ],
)
def test_ending(tmp_path, ending, status):
    write(tmp_path, "job.py", ONE_REGION, ending)
    outcome = same(tmp_path, "job.py", options=["--report", "r.json"], summary=ONE_REGION_SUMMARY)
    assert outcome.status == status
    assert json.loads((tmp_path / "r.json").read_text())["regions"][0]["name"] == "Net"


def test_a_model_that_outlives_pacelines_modules_dies_quietly(tmp_path):
    script = """
        import sys, torch
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2))
        sys.kept = list(sys.modules.values())  # as dill does; Python then empties each module
        """
    write(tmp_path, "job.py", script)
    outcome = run(tmp_path, "job.py")
    assert outcome.status == 0 and "Exception" not in outcome.stderr


def test_ctrl_c_kills_by_sigint_after_the_summary(tmp_path):
    write(tmp_path, "job.py", ONE_REGION, "print('ready', flush=True)\nwhile True: pass\n")
    process = subprocess.Popen(
        [sys.executable, "-m", "paceline", "run", "job.py"],
        cwd=tmp_path,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore SIGINT, and so would their children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("KeyboardInterrupt\n" + ONE_REGION_SUMMARY)
    assert process.returncode == -signal.SIGINT


def test_closed_pipe_on_stderr_leaves_the_status_alone(tmp_path):
    write(tmp_path, "job.py", ONE_REGION)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "paceline", "run", "job.py"]
    env = environment({"PYTHONUNBUFFERED": None})
    status = subprocess.call(command, cwd=tmp_path, env=env, stderr=writer)
    os.close(writer)
    assert status == 0


def test_threads_and_exit_handlers_finish_before_the_summary(tmp_path):
    script = """
        import atexit, threading
        def late():
            threading.main_thread().join()
            print("thread", file=sys.stderr)
        threading.Thread(target=late).start()
        atexit.register(print, "first", file=sys.stderr)
        atexit.register(print, "second", file=sys.stderr)
    """
    write(tmp_path, "job.py", ONE_REGION, script)
    outcome = same(tmp_path, "job.py", summary=ONE_REGION_SUMMARY)
    assert outcome.stderr == "thread\nsecond\nfirst\n"


def test_summary_stays_out_of_the_scripts_own_log(tmp_path):
    write(tmp_path, "job.py", ONE_REGION, "sys.stderr = open('log', 'w')\n")
    assert run(tmp_path, "job.py").stderr == ONE_REGION_SUMMARY
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_workers_run_as_usual_and_say_nothing(tmp_path, method):
    script = """
        import multiprocessing, os
        class Job:
            def run(self):
                print(__name__, sys.argv, sys.path[0])
        if __name__ == "__main__":
            worker = multiprocessing.get_context(sys.argv[1]).Process(target=Job().run)
            worker.start()
            worker.join()
            print(worker.exitcode, os.path.exists("r.json"))
    """
    write(tmp_path, "job.py", ONE_REGION, script)
    options = ["--report", "r.json"]
    outcome = same(tmp_path, "job.py", method, options=options, summary=ONE_REGION_SUMMARY)
    assert outcome.stdout.endswith("0 False\n")


def test_forked_and_executed_children_say_nothing(tmp_path):
    script = """
        import os, subprocess
        if sys.argv[1:] or os.fork() == 0:
            sys.exit()
        os.wait()
        subprocess.run([sys.executable, __file__, "child"], check=True)
        print(os.path.exists("r.json"))
    """
    write(tmp_path, "job.py", ONE_REGION, script)
    outcome = same(tmp_path, "job.py", options=["--report", "r.json"], summary=ONE_REGION_SUMMARY)
    assert outcome.stdout == "False\n"


def test_report_lands_where_it_was_asked_for_after_chdir(tmp_path):
    write(tmp_path, "job.py", ONE_REGION, "import os\nos.mkdir('away')\nos.chdir('away')\n")
    write(tmp_path, "r.json", "old")
    assert run(tmp_path, "--report", "r.json", "job.py").status == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["away", "job.py", "r.json"]
    report = json.loads((tmp_path / "r.json").read_text())
    expected = dict(name="Net", calls=10, replayed=6, reason=None, file="model.py", line=7)
    assert report["schema"] == 1
    assert report["regions"][0].items() >= expected.items()


def test_no_regions_means_no_summary_and_an_empty_report(tmp_path):
    write(tmp_path, "job.py", "")
    same(tmp_path, "job.py", options=["--report", "r.json"])
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved == {"schema": 1, "regions": [], "replicas": []}


def test_report_folder_removed_by_the_script(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path, "job.py", ONE_REGION, "import os\nos.rmdir('out')\nsys.exit(4)\n")
    outcome = run(tmp_path, "--report", "out/r.json", "job.py")
    complaint, rest = outcome.stderr.split("\n", 1)
    assert complaint.startswith("paceline: cannot write report")
    assert (rest, outcome.status) == (ONE_REGION_SUMMARY, 4)


@pytest.mark.parametrize(
    ("env", "speaks"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, True),
        ({"RANK": "1", "WORLD_SIZE": "2"}, False),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, False),
        ({"RANK": "16"}, True),
    ],
)
def test_only_rank_zero_speaks(tmp_path, env, speaks):
    write(tmp_path, "job.py", ONE_REGION)
    summary = ONE_REGION_SUMMARY if speaks else ""
    same(tmp_path, "job.py", options=["--report", "r.json"], env=env, summary=summary)
    assert (tmp_path / "r.json").exists() == speaks
