"""Distributed jobs of real processes, under real launchers."""

import contextlib
import re
import signal
import socket
import subprocess
import sys
import time

import launching
import psutil
import pytest

PACED = ("-m", "paceline", "run", "--replay", "always")
PATIENCE = 90
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]

# A busy machine needs a longer timeout to start than a test should wait for.
TIMEOUTS = """
import datetime, os, time
import torch
import torch.distributed as dist

AT_FIRST = datetime.timedelta(seconds=20)

def shorten_timeout(seconds):
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds))
    time.sleep(1)  # for Paceline's next look at it
"""

TRAIN = (
    TIMEOUTS
    + """
import hashlib, signal, sys
from torch import nn

FAULTY_STEP = 12
BACKEND = os.environ["BACKEND"]
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"

def kill():
    os.kill(os.getpid(), signal.SIGKILL)

def hang():
    time.sleep(600)  # hangs here

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

def go_on():
    open("going", "w").close()
    return 10**9

def train(rank, size):
    os.environ["NCCL_HOSTID"] = f"host{rank}"  # so that two ranks may share a card
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    options = {}
    if restarts != "0":  # torchrun's store may still hold the dead ranks' addresses
        store, _, _ = next(dist.rendezvous("env://"))
        options["store"] = dist.PrefixStore(restarts, store)
    dist.init_process_group(BACKEND, rank=rank, world_size=size, timeout=AT_FIRST, **options)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    step, last = 0, 24
    if os.path.exists("saved.pt"):
        step, weights, state = torch.load("saved.pt")
        net.load_state_dict(weights)
        optimizer.load_state_dict(state)
        print(f"resumed at {step}\\n", end="", flush=True)
    model = nn.parallel.DistributedDataParallel(net)
    fault = os.environ.get(f"FAULT_{rank}") if restarts == "0" else None
    while step < last:
        if step == FAULTY_STEP - 1 and "TIMEOUT" in os.environ:
            shorten_timeout(int(os.environ["TIMEOUT"]))
        if step == FAULTY_STEP and fault:
            from paceline.replay import ledger
            assert any(entry.replayed for entry in ledger.entries())
            last = globals()[fault]() or last
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(step * size + rank))
        optimizer.zero_grad()
        loss = model(x.to(DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
        step += 1
        if step == 10 and rank == 0:
            torch.save((step, net.state_dict(), optimizer.state_dict()), "saved.pt")
    digest = hashlib.sha1(repr([p.tolist() for p in net.parameters()]).encode()).hexdigest()
    print(f"weights {digest}\\n", end="", flush=True)
    del model  # plain PyTorch can deadlock if it outlives its Gloo group
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        size = int(sys.argv[1])
        torch.multiprocessing.spawn(train, (size,), nprocs=size)
"""
)
HANGING_LINE = 1 + next(n for n, line in enumerate(TRAIN.split("\n")) if "hangs here" in line)


class Job:
    """Launchers in sessions of their own, and whatever they start, known by its TMPDIR."""

    def __init__(self, folder):
        self.folder, self.temporary = folder, folder / "tmp"
        self.temporary.mkdir()
        self.log = folder / "log"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = str(free.getsockname()[1])
        self.launchers = []
        launching.write(folder, "train.py", TRAIN)

    def python(self, *arguments, backend="gloo", **variables):
        variables |= {
            "BACKEND": backend,
            "TMPDIR": str(self.temporary),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self.port,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PACELINE_TRACEBACK": "full",
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",  # or its watchdog takes a minute more
        }
        with self.log.open("ab") as log:
            launcher = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.folder,
                env=launching.environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.launchers.append(launcher)
        return launcher

    def torchrun(self, *arguments, ranks=2, **variables):
        place = ("--master-addr=127.0.0.1", f"--master-port={self.port}")
        launcher = ("-m", "torch.distributed.run", *place, f"--nproc-per-node={ranks}")
        return self.python(*launcher, *arguments, **variables)

    def two_nodes(self, *arguments, **variables):
        for node in (0, 1):
            self.torchrun(
                "--nnodes=2", f"--node-rank={node}", *PACED, *arguments, ranks=1, **variables
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def warnings(self):
        return re.findall(r"paceline: WARNING: (.*)", self.output())

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.temporary):
                    found.append(process)
        return found

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.1)

    def finish(self):
        """The launchers' exit statuses, once nothing is left."""
        self.wait_until(lambda: all(each.poll() is not None for each in self.launchers))
        self.wait_until(lambda: not self.processes())
        assert not list(self.temporary.glob("paceline-ranks-*"))
        return [each.returncode for each in self.launchers]

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for launcher in self.launchers:
            launcher.wait()
