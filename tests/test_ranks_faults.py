"""Real ranks that die, hang or are interrupted, once their model is being replayed."""

import bdb
import contextlib
import os
import re
import signal
import types

import launching
import psutil
import pytest
import torch.distributed as dist
from jobs import BACKENDS, HANGING_LINE, PACED, TIMEOUTS

from paceline.parallel.ranks.board import Board
from paceline.parallel.ranks.stall import Stall


def hanging(rank):
    return rf"rank {rank} \(at \S*train\.py:{HANGING_LINE}\)"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_killed_rank_ends_a_spawned_job_and_is_named(job, backend):
    job.python(*PACED, "train.py", "2", backend=backend, FAULT_1="kill")
    assert job.finish() == [1]
    assert "process 1 terminated with signal SIGKILL" in job.output()


def test_a_job_restarted_after_a_kill_ends_with_the_weights_of_a_plain_one(job):
    job.python("train.py", "2")
    job.finish()
    (job.folder / "saved.pt").unlink()
    job.torchrun("--max-restarts=1", *PACED, "train.py", FAULT_1="kill")
    assert job.finish()[1] == 0, job.output()
    assert job.output().count("resumed at 10") == 2
    weights = re.findall(r"weights (\w{40})", job.output())
    assert weights == [weights[0]] * 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hung_rank_is_named_and_does_not_linger_on_its_own_node(job, backend):
    job.two_nodes("train.py", backend=backend, FAULT_1="hang", TIMEOUT="6")
    assert job.finish() == [1, 1]
    warning, ending = job.warnings()
    assert re.fullmatch(rf"rank 0 has waited \d+ s .* at 6 s\. Missing: {hanging(1)}", warning)
    assert re.match(f"ending {hanging(1)}", ending)


def test_one_of_the_waiting_ranks_names_a_hung_rank_and_a_frozen_one(job):
    job.python(*PACED, "train.py", "4", FAULT_0="hang", FAULT_2="freeze", TIMEOUT="6")
    job.wait_until(lambda: "via signal SIGTERM" in job.output())
    for process in job.processes():  # spawn would take 30 s to give up on SIGTERM
        with contextlib.suppress(psutil.Error):
            process.resume()
    assert job.finish() == [1]
    (warning,) = job.warnings()
    assert re.fullmatch(rf"rank [13] .* Missing: {hanging(0)}, rank 2 \(no answer\)", warning)


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_ctrl_c_ends_every_rank(job, launcher):
    faults = {"FAULT_0": "go_on", "FAULT_1": "go_on"}
    if launcher == "torchrun":
        started, status = job.torchrun(*PACED, "train.py", **faults), 1
    else:
        started, status = job.python(*PACED, "train.py", "2", **faults), -signal.SIGINT
    job.wait_until((job.folder / "going").exists)
    os.killpg(started.pid, signal.SIGINT)
    assert job.finish() == [status]
    assert "paceline: replayed" in job.output()
    assert job.warnings() == []


def test_a_late_rank_is_spared_if_those_that_gave_up_on_it_end_well(job):
    script = """
    dist.init_process_group("gloo", timeout=AT_FIRST)
    shorten_timeout(5)
    dist.barrier()
    if dist.get_rank() == 0:
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError:
            dist.destroy_process_group()
        time.sleep(7)  # alive without a group, for longer than it may be silent
        open("done", "w").close()
    else:
        while not os.path.exists("done"):
            time.sleep(0.1)
        time.sleep(7)
    """
    launching.write(job.folder, "late.py", TIMEOUTS, script)
    job.torchrun(*PACED, "late.py")
    assert job.finish() == [0], job.output()
    (warning,) = job.warnings()
    assert "Missing: rank 1" in warning


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_model_may_outlive_its_group_while_gloo_is_busy(job, in_cycle):
    """Plain PyTorch deadlocks here. The callback only makes sure that Gloo needs the GIL."""
    script = f"""
    import gc
    dist.init_process_group("gloo", timeout=AT_FIRST)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model.again = [model] if {in_cycle} else []
    for _ in range(8):
        model(torch.ones(2)).sum().backward()
    time.sleep(2 * dist.get_rank())
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(id)
    dist.destroy_process_group()
    del model
    gc.collect()
    assert not any("gloo" in name for name in threads()), threads()
    """
    threads = """
    import pathlib
    def threads():
        return [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]
    """
    launching.write(job.folder, "ending.py", "import torch._dynamo", TIMEOUTS, threads, script)
    for rank in "01":
        job.python(*PACED, "ending.py", RANK=rank, WORLD_SIZE="2")
    assert job.finish() == [0, 0], job.output()


def test_a_healthy_job_with_long_pauses_hears_nothing(job):
    script = """
    import socket
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", timeout=AT_FIRST)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()  # it is free
        open("closed", "w").close()
    while not os.path.exists("closed"):
        time.sleep(0.1)
    dist.init_process_group("gloo", timeout=AT_FIRST)
    patient = dist.new_group(timeout=datetime.timedelta(seconds=60))
    for work in [dist.all_reduce(torch.ones(n), async_op=True) for n in (10**6, 1)]:
        work.wait()  # these finish out of order
    shorten_timeout(2)
    if rank == 0:
        time.sleep(3)  # it validates alone
    list(torch.utils.data.DataLoader(range(4), num_workers=1))
    dist.barrier(patient)
    dist.distributed_c10d._set_pg_timeout(AT_FIRST)
    dist.barrier()
    if rank == 0:
        dist.destroy_process_group()
        del patient, work
        open("left", "w").close()
    else:
        while not os.path.exists("left"):
            time.sleep(0.1)
        shorten_timeout(2)
        time.sleep(2)  # it outlives rank 0, and the store
    """
    launching.write(job.folder, "healthy.py", TIMEOUTS, script)
    for rank in "01":
        job.python(*PACED, "healthy.py", RANK=rank, WORLD_SIZE="2")
    assert job.finish() == [0, 0], job.output()
    assert [line for line in job.output().splitlines() if not line.startswith("[Gloo]")] == []


@pytest.fixture
def board():
    return Board(types.SimpleNamespace(get_group_store=dist.HashStore))


def roll_call(board, begun):
    """Rank 0 waits in its fifth collective. The result is rank 1's stall."""
    waiting, late = Stall(board, 0, 2, 5), Stall(board, 1, 2, begun)
    for _ in range(2):
        waiting.take_part(True, 0)
        late.take_part(False, 0)
    return late


def test_a_rank_that_did_its_part_of_the_collective_is_not_abandoned(board):
    assert not roll_call(board, begun=5).is_abandoned(0, 0)
    assert roll_call(board, begun=4).is_abandoned(0, 0)


def test_a_rank_in_a_debugger_is_not_abandoned(board):
    late = roll_call(board, begun=4)
    answers = []

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            answers.append(late.is_abandoned(0, 0))

    Debugger().runcall(lambda: None)
    assert answers == [False]


def test_a_restarted_job_is_not_misled_by_what_the_store_still_holds(board, capsys):
    roll_call(board, begun=4)
    idle = Stall(board, 1, 2, 4)
    for _ in range(2):
        idle.take_part(False, 0)
    assert not idle.is_abandoned(0, 0)
    capsys.readouterr()
    Stall(board, 0, 2, 5).take_part(True, 0)
    assert "Missing: rank 1 (no answer)" in capsys.readouterr().err
