"""`paceline plan` on real scripts: what it measures, and that they notice none of it."""

import json
from dataclasses import dataclass

import launching
import pytest

# `train(n)` takes that many steps of `Net`, which calls `inside(x)` in its forward.
SCRIPT = """
import atexit, logging, os, sys
atexit.register(lambda: at_exit())
import torch
from torch import nn
torch.manual_seed(0)
torch.set_num_threads(1)
def inside(x): pass
def at_exit(): pass
class Net(nn.Sequential):
    def forward(self, x):
        inside(x)
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x)
model = Net(nn.Linear(20, 40), nn.BatchNorm1d(40), nn.Dropout(0.1), nn.Linear(40, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
def state():
    tensors = [*model.state_dict().values(), *(w.grad for w in model.parameters()), torch.rand(1)]
    return [model.calls, *(each.double().sum().item() for each in tensors)]
def train(steps):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 20)).square().mean().backward()
        optimizer.step()
    print(state())
"""


@dataclass(frozen=True)
class Planned(launching.Outcome):
    saved: dict

    @property
    def phase(self):
        return self.saved["phases"][0]

    @property
    def sizing(self):
        return self.saved["run"]["ranks"][0]["phases"][0]["sizing"]

    @property
    def trials(self):
        return {trial["scale"]: trial["ms"] for trial in self.sizing["trials"]}


def plan(folder, *arguments):
    file = folder.parent / f"{folder.name}.json"
    outcome = launching.python(folder, "-m", "paceline", "plan", "--json", str(file), *arguments)
    assert file.exists(), outcome.stderr
    saved = json.loads(file.read_text())
    assert saved["run"]["problems"] == []
    return Planned(**vars(outcome), saved=saved)


def unnoticed(tmp_path, *parts):
    """Assert that output, status and files are plain Python's."""
    plain, paced = tmp_path / "plain", tmp_path / "paced"
    for folder in (plain, paced):
        launching.write(folder, "train.py", *parts)
    expected, seen = launching.python(plain, "train.py"), plan(paced, "train.py")
    assert expected.status == 0 and expected.stdout, expected.stderr
    assert (seen.status, seen.stdout) == (0, expected.stdout), seen.stderr
    files = [{p.name: p.read_bytes() for p in folder.iterdir()} for folder in (plain, paced)]
    assert files[1] == files[0]
    return seen


def test_trials_leave_state_logs_and_output_alone(tmp_path):
    seen = unnoticed(
        tmp_path,
        SCRIPT,
        """
        log = open("forward.txt", "w")
        logging.basicConfig(filename="forward.log", level=logging.INFO)
        def inside(x):
            print("forward", len(x))
            log.write(f"{len(x)}\\n")
            logging.info("%d", len(x))
        def at_exit():
            torch.save(model.state_dict(), "last.pt")
            print(state())
        train(30)
        """,
    )
    assert len(seen.trials) == 8 and all(seen.trials.values())
    observed = seen.phase["observed"]
    assert (observed["batch"], observed["model_calls"], observed["exchanges"]) == (16, 1, 1)
    assert observed["gradient_bytes"] == 4 * (21 * 40 + 2 * 40 + 41)
    assert "Adam" in seen.phase["advice"]["learning_rate"]
    assert seen.stderr.count("paceline: for training, use") == 1


@pytest.mark.parametrize(
    "writing",
    ['open("seen.txt", "w").write(str(len(x)))', 'torch.save(len(x), "seen.pt")'],
    ids=["open", "torch.save"],
)
def test_a_model_that_writes_files_gets_no_trials(tmp_path, writing):
    seen = unnoticed(tmp_path, SCRIPT, f"def inside(x): {writing}\ntrain(30)\n")
    assert seen.trials == {}
    assert "the model writes a file" in " ".join(seen.phase["notes"])
    assert "extrapolated" in " ".join(seen.phase["notes"])


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (
            "import gzip\nlog = gzip.GzipFile('log.gz', 'w', mtime=0)\n"
            "def inside(x): log.write(b'.')\ntrain(30)\n",
            "a GzipFile is still open",
        ),
        (
            "import numpy\nbank = numpy.memmap('bank', 'int32', 'w+', shape=1)\n"
            "def inside(x): bank[0] += 1\ntrain(30)\n",
            "bank is mapped into memory",
        ),
        (
            "model.log = open('log', 'w')\ndef inside(x): model.log.write('.')\ntrain(30)\n"
            "del model\nprint(open('log').read())\n",
            "Net has an open file",
        ),
        (
            "def hook(log): return lambda *_: log.write('.') and None\n"
            "model.register_forward_hook(hook(open('log', 'w')))\ntrain(30)\n"
            "del model\nprint(open('log').read())\n",
            "Net has an open file",
        ),
        (
            "class Last:\n    def __del__(self): print(self.model.calls)\n"
            "last = Last()\nlast.model = model\ntrain(30)\n",
            "Last.__del__ has yet to run",
        ),
    ],
    ids=["compressed", "mapped", "closed with the model", "closed with a hook", "finalizer"],
)
def test_what_cannot_be_guarded_rules_trials_out(tmp_path, part, reason):
    seen = unnoticed(tmp_path, SCRIPT, part)
    assert seen.trials == {} and reason in " ".join(seen.phase["notes"])


def test_a_sparse_gradient_counts_only_its_rows(tmp_path):
    seen = unnoticed(
        tmp_path,
        """
        import torch
        torch.manual_seed(0)
        table = torch.nn.Embedding(10_000, 8, sparse=True)
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        for step in range(20):
            optimizer.zero_grad()
            table(torch.randint(10_000, (16,))).square().sum().backward()
            optimizer.step()
        print(table.weight.sum().item())
        """,
    )
    assert seen.phase["observed"]["gradient_bytes"] == 16 * (8 * 4 + 8)


def test_running_out_of_memory_ends_only_the_larger_trials(tmp_path):
    greedy = "def inside(x): len(x) > 32 and torch.empty(2**60, dtype=torch.uint8)\n"
    seen = unnoticed(tmp_path, SCRIPT, greedy, "train(30)\n")
    assert [scale for scale, ms in seen.trials.items() if ms is None] == [4]
    assert sorted(seen.trials) == [1 / 8, 1 / 4, 1 / 2, 1, 2, 4]


def test_a_trial_that_kills_the_process_costs_neither_plan_nor_status(tmp_path):
    fatal = "def inside(x): len(x) > 32 and os.kill(os.getpid(), 9)\n"
    seen = unnoticed(tmp_path, SCRIPT, fatal, "train(30)\n")
    assert sorted(seen.trials) == [1, 2]
    assert "ended during a trial at 4 times" in " ".join(seen.phase["notes"])


def test_a_gan_with_accumulation_and_validation(tmp_path):
    seen = unnoticed(
        tmp_path,
        """
        import torch
        from torch import nn
        from torch.utils.data import DataLoader
        torch.manual_seed(0)
        g, d = nn.Linear(5, 30), nn.Sequential(nn.Linear(30, 7), nn.SyncBatchNorm(7))
        for_g, for_d = torch.optim.SGD(g.parameters(), 0.1), torch.optim.Adam(d.parameters())
        for reals in DataLoader(torch.randn(24 * 20, 30), 24):
            for_d.zero_grad()
            for half in reals.chunk(2):
                (d(half) - d(g(torch.randn(12, 5)).detach())).square().mean().backward()
            for_d.step()
            for_g.zero_grad()
            d(g(torch.randn(12, 5))).square().mean().backward(inputs=list(g.parameters()))
            for_g.step()
        d.eval()
        with torch.inference_mode():
            print([d(x).sum().item() for x in DataLoader(torch.randn(50 * 20, 30), 50)])
        """,
    )
    phases = {phase["kind"]: phase for phase in seen.saved["phases"]}
    training, inference = phases["training"]["observed"], phases["inference"]["observed"]
    assert (training["batch"], training["model_calls"], training["exchanges"]) == (24, 8, 2)
    assert training["gradient_bytes"] == 4 * (6 * 30 + 31 * 7 + 2 * 7)
    assert training["collectives"] == 2 * 5
    assert (inference["batch"], inference["exchanges"], inference["collectives"]) == (50, 0, 0)
    assert inference["memory_bytes"] > 4 * 50 * 30


def test_a_short_last_batch_is_not_taken_for_the_usual_one(tmp_path):
    def sizing(name, batches):
        loop = f"""
            for size in {batches}:
                optimizer.zero_grad()
                model(torch.randn(size, 20)).square().mean().backward()
                optimizer.step()
            """
        launching.write(tmp_path / name, "train.py", SCRIPT, loop)
        return plan(tmp_path / name, "train.py").sizing

    even, ragged = sizing("even", [64] * 40), sizing("ragged", [64] * 7 + [5, 5, 5] + [64] * 30)
    assert ragged["calls"] == even["calls"] and ragged["footprints"] == even["footprints"]


def test_a_long_script_is_stopped_and_sees_one_gpu(tmp_path):
    script = 'print(os.environ["CUDA_VISIBLE_DEVICES"].count(","))\ntrain(10**9)\n'
    launching.write(tmp_path, "train.py", SCRIPT, script)
    seen = plan(tmp_path, "--steps", "5", "--memory", "11GB", "train.py")
    assert (seen.status, seen.stdout) == (0, "0\n")
    assert seen.sizing["footprints"] and seen.phase["advice"]["largest_batch"] > 10**6


def test_a_failing_script_keeps_its_status_and_gets_no_trials(tmp_path):
    launching.write(tmp_path, "train.py", SCRIPT, "train(30)\nraise KeyError('mine')\n")
    seen = plan(tmp_path, "train.py")
    assert seen.status == 1 and "KeyError: 'mine'" in seen.stderr and seen.trials == {}


@pytest.mark.gpu
def test_on_a_gpu_kernels_are_timed_and_the_largest_batch_is_the_cards(tmp_path):
    script = """
        import sys, torch
        from torch import nn
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(3.5 * 2**30 / total)
        torch.manual_seed(0)
        layers = [m for _ in range(12) for m in (nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU())]
        model = nn.Sequential(*layers).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(int(sys.argv[2])):
            optimizer.zero_grad()
            loss = model(torch.randn(int(sys.argv[1]), 64, 512, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
        print(loss.item())
        """
    launching.write(tmp_path, "train.py", script)
    seen = plan(tmp_path, "--memory", "4GB", "train.py", "128", "30")
    assert seen.stdout == launching.python(tmp_path, "train.py", "128", "30").stdout
    assert all(seen.trials[scale] for scale in (1, 2, 4)) and seen.trials[8] is None
    largest = seen.phase["advice"]["largest_batch"]
    assert launching.python(tmp_path, "train.py", str(largest), "3").status == 0
    assert (
        "out of memory" in launching.python(tmp_path, "train.py", str(largest * 5 // 4), "3").stderr
    )
