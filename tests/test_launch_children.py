"""Ranks that a script starts are replayed and reported. Its other children notice nothing."""

import json
import os
import sys
import time

import pytest
from launching import ONE_REGION, ONE_REGION_SUMMARY, python, run, same, write

STEPS = 12
TRAINING = f"""
    import json, os, subprocess, sys
    import torch
    import torch.distributed as dist

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    class Head(torch.nn.Tanh):
        pass

    def train(rank, job="job"):
        store = dist.FileStore(os.path.abspath(job + ".store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        torch.manual_seed(0)
        net, head = Net(4, 4), Head()
        for step in range({STEPS}):
            hidden = net(torch.full((3, 4), rank + step / 8))
            result = head(hidden)
            (gradient,) = torch.autograd.grad(result.sum(), net.weight)
            dist.all_reduce(gradient)
            net.weight.data -= gradient / 16
        replayed = [each.grad_fn.name() != "TanhBackward0" for each in (hidden, result)]
        with open(f"rank{{rank}}.json", "w") as file:
            json.dump([replayed, net.weight.tolist()], file)
        dist.barrier()
        dist.destroy_process_group()

    def start(method, job="job"):
        torch.multiprocessing.start_processes(train, [job], 2, start_method=method)

    def start_itself():
        if sys.argv[1:]:
            return train(1)
        other = subprocess.Popen([sys.executable, __file__, "second"])
        train(0)
        other.wait()
"""

# Tells Paceline that this process has a rank, without the cost of importing torch.
JOIN = """
    def join(rank):
        from paceline.launch import gathering
        from paceline.replay import ledger
        gathering.joined(rank)
        entry = ledger.entry("Net", "module", False, "model.py", 7)
        entry.calls, entry.replayed, entry.backend = 10, 6, "loop"
"""

LOOK = """
    import ctypes, os, sys
    def look(*_):
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        hidden = [getenv(name) for name in (b"PYTHONPATH", b"_PACELINE_CHILD", b"UNLISTED")]
        command = [word for word in sys.orig_argv if "multiprocessing" not in word]
        print(sorted(os.environ.items()), hidden, sys.argv, command, sys.path, flush=True)
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """The jobs' temporary folder, in which Paceline may leave nothing."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    yield folder
    assert not list(folder.glob("*paceline*"))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    write_job(folder, "start('fork')")
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    assert python(folder, "job.py", env=env).status == 0
    replayed, plain = seen_by_ranks(folder)
    assert replayed == [False, False]
    return plain


def write_job(folder, main, top=""):
    write(folder, "job.py", top, TRAINING, f"if __name__ == '__main__':\n    {main}\n")


def seen_by_ranks(folder):
    """Whether `Net` and `Head` were replayed, and the weights. Both ranks must say the same."""
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return first


def reported(folder):
    regions = json.loads((folder / "r.json").read_text())["regions"]
    return [(each["name"], each["calls"], each["replayed"] > 0) for each in regions]


TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.mark.parametrize(
    ("launcher", "main"),
    [
        ("", "start('spawn')"),
        ("", "start('fork')"),
        ("", "start('forkserver')"),
        ("", "start_itself()"),
        (TORCHRUN, "train(int(os.environ['RANK']))"),
    ],
    ids=["spawn", "fork", "forkserver", "itself", "torchrun"],
)
def test_ranks_are_replayed_with_the_options_and_reported_once(tmp_path, weights, launcher, main):
    write_job(tmp_path, main)
    options = ["--replay", "always", "--skip", "Head", "--report", "r.json"]
    outcome = run(tmp_path, *options, *launcher.split(), "job.py")
    assert outcome.status == 0, outcome.stderr
    assert seen_by_ranks(tmp_path) == [[True, False], weights]
    assert [each for each in reported(tmp_path) if each[0] == "Net"] == [("Net", STEPS, True)]
    assert outcome.stderr.count("paceline:") == outcome.stderr.count("Replayed: Net, ") == 1


@pytest.mark.parametrize(
    ("top", "main"),
    [
        ("", "import paceline; paceline.enable(replay='always'); start('spawn')"),
        ("import paceline\npaceline.enable(replay='always')\n", "start_itself()"),
    ],
    ids=["in the parent alone", "in every process"],
)
def test_enable_reaches_the_ranks(tmp_path, weights, top, main):
    write_job(tmp_path, main, top)
    outcome = python(tmp_path, "job.py")
    assert seen_by_ranks(tmp_path) == [[True, True], weights]
    assert outcome.stderr.count("paceline:") == outcome.stderr.count("Replayed: Net, ") == 1
    assert f" of {STEPS} calls" in outcome.stderr


def test_replay_off_reaches_a_grandchild_through_a_child_that_calls_enable(tmp_path, weights):
    main = "subprocess.run([sys.executable, 'ranks.py'])"
    write_job(tmp_path, "start('fork')", "import paceline\npaceline.enable()\n")
    (tmp_path / "job.py").rename(tmp_path / "ranks.py")
    write(tmp_path, "job.py", f"import subprocess, sys\n{main}\n")
    outcome = run(tmp_path, "--replay", "off", "--report", "r.json", "job.py")
    assert seen_by_ranks(tmp_path) == [[False, False], weights]
    assert (reported(tmp_path), "paceline" in outcome.stderr) == ([], False)


def test_the_parents_calls_and_two_jobs_share_an_entry(tmp_path):
    main = "Net(4, 4)(torch.ones(4)); start('fork', 'first'); start('fork', 'second')"
    write_job(tmp_path, main)
    run(tmp_path, "--replay", "always", "--report", "r.json", "job.py")
    assert reported(tmp_path) == [("Net", 2 * STEPS + 1, True), ("Head", 2 * STEPS, True)]


def test_enable_in_forked_ranks_alone_leaves_no_folder(tmp_path, weights):
    main = (
        "own = train; train = lambda *a: (paceline.enable(replay='always'), own(*a)); start('fork')"
    )
    write_job(tmp_path, main, "import paceline\n")
    python(tmp_path, "job.py")
    assert seen_by_ranks(tmp_path) == [[True, True], weights]


def start_children(*commands):
    """A script that runs each line of Python in a child, in turn."""
    lines = [f"subprocess.run([sys.executable, __file__, {each!r}])\n" for each in commands]
    return JOIN, "import subprocess, sys\nif sys.argv[1:]: sys.exit(exec(sys.argv[1]))\n", *lines


@pytest.mark.parametrize(("rank", "node"), [(0, "1"), (2, "0")])
def test_the_machine_that_has_rank_zero_speaks(tmp_path, rank, node):
    write(tmp_path, "job.py", *start_children(f"join({rank})", f"join({rank + 1})"))
    env = {"SLURM_PROCID": node, "SLURM_NTASKS": "2"}
    outcome = run(tmp_path, "--report", "r.json", "job.py", env=env)
    assert outcome.stderr == ONE_REGION_SUMMARY * (rank == 0)
    assert (tmp_path / "r.json").exists() == (rank == 0)


def test_a_rank_counts_by_its_last_group(tmp_path):
    write(tmp_path, "job.py", *start_children("join(1); join(0)", "join(0); join(1)"))
    assert run(tmp_path, "job.py").stderr == ONE_REGION_SUMMARY


def test_another_child_does_not_take_the_ranks_figures(tmp_path):
    write(tmp_path, "job.py", *start_children("join(0)", "import paceline; paceline.enable()"))
    assert run(tmp_path, "--report", "r.json", "job.py").stderr == ONE_REGION_SUMMARY
    assert reported(tmp_path) == [("Net", 10, True)]


def test_a_missing_temporary_folder_loses_nothing(tmp_path, temporary):
    write(tmp_path, "job.py", *start_children("join(0)"))
    env = {"TMPDIR": str(tmp_path / "missing"), "TEMP": str(temporary)}
    assert run(tmp_path, "job.py", env=env).stderr == ONE_REGION_SUMMARY


def test_a_rank_that_outlives_the_script_clears_up(tmp_path, temporary):
    script = """
        import os, subprocess, sys, time
        if sys.argv[1:]:
            while not os.path.exists("ended"):
                time.sleep(0.02)
            join(0)
            os.rename("ended", "joined")
        else:
            quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            subprocess.Popen([sys.executable, __file__, "child"], **quiet)
    """
    write(tmp_path, "job.py", JOIN, script)
    run(tmp_path, "job.py")
    (tmp_path / "ended").touch()
    deadline = time.monotonic() + 60
    while not (tmp_path / "joined").exists() or os.listdir(temporary):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("path", [None, "", "lib"])
def test_subprocesses_see_what_they_would_under_python(tmp_path, path):
    script = """
        import subprocess
        from pathlib import Path
        if sys.argv[1:]:
            sys.exit(look())
        os.putenv("UNLISTED", "as a C library sets it")
        folder, name = os.path.split(sys.executable)
        mine = [sys.executable, "job.py", "child"]
        print(subprocess.run(mine).args, flush=True)
        subprocess.run(mine, env={"ONLY": Path("this")})
        subprocess.run(mine, env=os.environb)
        subprocess.run([name, *mine[1:]], env={"PATH": folder})
        subprocess.run([sys.executable, "-I", *mine[1:]])
        subprocess.run(["./" + name, "-c", "import os; print(sorted(os.environ))"], cwd=folder)
        subprocess.run(" ".join(mine), shell=True)
        subprocess.run(["env"])
    """
    write(tmp_path, "job.py", LOOK, script)
    write(
        tmp_path, "lib/sitecustomize.py", "import sys\n'job.py' in sys.argv[:1] and print('site')"
    )
    outcome = same(tmp_path, "job.py", env={"PYTHONPATH": path})
    assert (outcome.status, outcome.stderr) == (0, "")
    assert outcome.stdout.count("b'as a C library sets it'") == 3


@pytest.mark.parametrize(
    "arguments", ["['/no/such/program']", "[sys.executable, 5]", "[sys.executable], env=5", "[]"]
)
def test_popens_errors_are_pythons(tmp_path, arguments):
    write(tmp_path, "job.py", f"import subprocess, sys\nsubprocess.Popen({arguments})\n")
    assert same(tmp_path, "job.py").status == 1


def test_loader_workers_see_what_they_would_under_python(tmp_path):
    script = """
        import torch
        def make(samples):
            net = torch.nn.Linear(2, 2)
            return [net(torch.ones(2)).grad_fn.name() for _ in range(8)]
        if __name__ == "__main__":
            for method in ("spawn", "fork"):
                loader = torch.utils.data.DataLoader(
                    [0], num_workers=1, collate_fn=make, worker_init_fn=look,
                    multiprocessing_context=method,
                )
                print(list(loader), flush=True)
    """
    write(tmp_path, "job.py", LOOK, script, ONE_REGION)
    outcome = same(tmp_path, "job.py", options=["--replay", "always"], summary=ONE_REGION_SUMMARY)
    assert (outcome.status, outcome.stdout.count("Backward0")) == (0, 16)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_disable_lets_go_of_later_children(tmp_path, method):
    script = """
        import multiprocessing, subprocess, sys
        CHECK = "import sys; print('paceline' in sys.modules, flush=True)"
        def start():
            subprocess.run([sys.executable, "-c", CHECK])
            worker = multiprocessing.get_context(sys.argv[1]).Process(target=exec, args=[CHECK])
            worker.start()
            worker.join()
        if __name__ == "__main__":
            import paceline
            paceline.enable()
            start()
            paceline.disable()
            start()
    """
    write(tmp_path, "job.py", script)
    assert python(tmp_path, "job.py", method).stdout.split() == ["True", "True", "False", "False"]
