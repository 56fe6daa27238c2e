"""`paceline doctor` on whole commands: the same results, and the steps that they really took."""

import sys

import launching
import pytest
from launching import write
from observing import TRAINER, doctor, unchanged

DISTRIBUTED = """
import torch.distributed as dist
def main(rank, store):
    global model
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(model)
    if rank:
        sys.stdout = open(os.devnull, "w")
    try:
        train(int(sys.argv[1]))
    finally:
        dist.destroy_process_group()
        time.sleep(0.2)  # a Gloo thread that frees its last tensors while Python exits would abort
"""
SPAWNED = """
if __name__ == "__main__":
    store = f"file://{os.getcwd()}/store-{os.getpid()}"
    torch.multiprocessing.start_processes(main, (store,), 2, start_method=sys.argv[2])
"""
KERAS = """
import keras, numpy as np, sys, time
keras.utils.set_random_seed(0)
x, y = np.random.randn(320, 8).astype("float32"), np.random.randint(0, 3, 320)
class Slow(keras.utils.PyDataset):
    def __len__(self):
        return 10
    def __getitem__(self, at):
        time.sleep(0.1)
        return x[16 * at : 16 * at + 16], y[16 * at : 16 * at + 16]
model = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0.1), keras.layers.Dense(3)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
if sys.argv[1] == "slow":
    model.fit(Slow(), epochs=2, verbose=0)
else:
    model.fit(x, y, batch_size=16, epochs=3, validation_split=0.25, verbose=0)
print([weight.numpy().tolist() for weight in model.weights])
"""


def shape(visit):
    return [(phase["kind"], phase["steps"], phase["batch"]) for phase in visit.saved["phases"]]


@pytest.mark.parametrize("form", [["train.py"], ["-m", "train"]])
def test_a_script_or_module_gives_pythons_output(tmp_path, form):
    ending = "train(30); print(sys.argv[1:], sys.path, __name__, sys.getswitchinterval() > 0)"
    write(tmp_path, "train.py", TRAINER, ending)
    visit = unchanged(tmp_path, *form, "--steps", "3", "a b")
    assert shape(visit) == [("training", 30, 8)]
    assert visit.stderr.lstrip().startswith("paceline: ")
    assert visit.ranks[0]["phases"][0]["window"]["stretches"]


def test_a_shell_command_saves_no_secret(tmp_path):
    write(tmp_path, "train.py", TRAINER, "train(12)")
    command = f"KEY=hidden-1 {sys.executable} train.py && exit 7"
    env = {"MY_PASSWORD": "hidden-2", "OMP_NUM_THREADS": "1"}
    visit = doctor(tmp_path, "--html", "run.html", "--", "sh", "-c", command, env=env)
    assert (visit.status, visit.saved["steps"]) == (7, 12)
    assert visit.ranks[0]["facts"]["environment"]["OMP_NUM_THREADS"] == "1"
    assert not any("hidden-" in (tmp_path / name).read_text() for name in ("run.json", "run.html"))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_that_the_script_starts(tmp_path, method):
    write(tmp_path, "train.py", TRAINER, DISTRIBUTED, SPAWNED)
    visit = unchanged(tmp_path, "train.py", "25", method)
    assert shape(visit) == [("training", 25, 16)]
    assert [(rank["rank"], rank["ending"]) for rank in visit.ranks] == [
        (0, "finished"),
        (1, "finished"),
    ]


def test_torchrun_stops_every_rank_at_the_same_step(tmp_path):
    write(tmp_path, "train.py", TRAINER, DISTRIBUTED, "main(int(os.environ['RANK']), 'env://')")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    visit = doctor(tmp_path, "--steps", "10", "--", *torchrun, "train.py", "1000000")
    assert visit.status == 0, visit.stderr
    parts = ("warm_steps", "profiled_steps", "steady_steps")
    assert [rank["ending"] for rank in visit.ranks] == ["stopped"] * 2
    assert [sum(rank["phases"][0][part] for part in parts) for rank in visit.ranks] == [18, 18]


@pytest.mark.alone  # which steps count as warm-up depends on their times
def test_steps_ends_the_script_as_an_exit_would(tmp_path):
    ending = """
    import atexit
    atexit.register(print, "handler")
    try:
        train(10**9)
    except Exception:
        print("caught")
    finally:
        print("finally")
    """
    write(tmp_path, "train.py", TRAINER, ending)
    visit = doctor(tmp_path, "--steps", "15", "train.py")
    assert (visit.status, visit.stdout) == (0, "finally\nhandler\n")
    assert visit.saved["phases"][0]["steady_steps"] == 15


@pytest.mark.parametrize("how", ["run", "enable", "step", "replicas"])
def test_replay_goes_on_under_the_doctor(tmp_path, how):
    whole_step = """
    import paceline
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    @paceline.replay
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    for _ in range(60):
        step(torch.randn(8, 16))
    print(model[0].weight.sum().item())
    """
    body = {
        "run": "train(60)",
        "enable": "import paceline; paceline.enable(replay='always'); train(60)",
        "step": whole_step,
        "replicas": "model = nn.DataParallel(model); train(60)",
    }[how]
    write(tmp_path, "train.py", TRAINER, body)
    launcher = ["-m", "paceline", "run", "--replay", "always"]
    launcher += ["--replicas", "2"] * (how == "replicas")
    arguments = ["train.py"] if how == "enable" else [*launcher, "train.py"]
    alone = launching.python(tmp_path, *arguments)
    visit = doctor(tmp_path, "--", sys.executable, *arguments)
    assert (visit.status, visit.stdout) == (0, alone.stdout), visit.stderr
    assert shape(visit) == [("training", 60, 8)]

    def replayed(text):
        return [line.partition(" calls")[0] for line in text.splitlines() if "Replayed:" in line]

    assert replayed(visit.stderr) == replayed(alone.stderr) != []


def test_a_compiled_model_is_not_broken_up_or_compiled_again(tmp_path):
    ending = """
    graphs = []
    model = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    train(20)
    print(len(graphs))
    """
    write(tmp_path, "train.py", TRAINER, ending)
    visit = unchanged(tmp_path, "train.py")
    assert shape(visit) == [("training", 20, 8)]
    assert visit.ranks[0]["facts"]["compiled"]


def test_keras_own_loop_is_not_blamed(tmp_path):
    write(tmp_path, "train.py", KERAS)
    visit = unchanged(tmp_path, "train.py", "arrays")
    # Keras also calls the model once to build it.
    assert shape(visit) == [("training", 45, 16), ("inference", 15 + 1, 16)]
    assert "host-work" not in visit.ids


def test_a_keras_dataset_is_named_with_keras_own_remedy(tmp_path):
    write(tmp_path, "train.py", KERAS)
    finding = doctor(tmp_path, "train.py", "slow").saved["findings"][0]
    assert (finding["id"], finding["line"]) == ("slow-storage", 14)
    assert "`Slow` (train.py:8)" in finding["evidence"]
    assert "use_multiprocessing=True" in finding["remedy"]


def test_a_command_without_torch_says_so(tmp_path):
    write(tmp_path, "train.py", "import sys; print('torch' in sys.modules)")
    visit = unchanged(tmp_path, "train.py")
    assert (visit.stdout, visit.saved["steps"], visit.ids) == ("False\n", 0, [])
    assert "No process called a torch module" in visit.stderr


def test_fail_on_sets_the_status(tmp_path):
    write(tmp_path, "train.py", TRAINER, "train(15, lambda _: time.sleep(0.05))")
    assert doctor(tmp_path, "--fail-on", "host-work", "train.py").status == 1
    assert doctor(tmp_path, "--fail-on", "input-bound", "train.py").status == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to observe"),
        (["absent.py"], "absent.py"),
        (["-m", "absent"], "absent"),
        (["--", "absent"], "was not found"),
        (["--steps", "0", "train.py"], "--steps"),
        (["--fail-on", "input-bond", "train.py"], "input-bound"),
        (["--json", "absent/run.json", "train.py"], "absent"),
        (["--html", "train.py", "train.py"], "train.py"),
    ],
)
def test_a_mistake_gets_one_line_before_the_script_starts(tmp_path, arguments, cause):
    write(tmp_path, "train.py", "print('started')")
    outcome = launching.python(tmp_path, "-m", "paceline", "doctor", *arguments)
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert cause in outcome.stderr


@pytest.mark.parametrize(
    "call",
    [
        "nn.parallel.data_parallel(model, x, [0, 1])",
        "torch.cat(nn.parallel.parallel_apply(nn.parallel.replicate(model, [0, 1]), x.chunk(2)))",
    ],
)
def test_replicas_that_the_script_drives_itself_are_its_forward(tmp_path, call):
    loop = f"""
    import time, torch
    from torch import nn
    model = nn.Linear(16, 1)
    model.register_forward_hook(lambda *_: time.sleep(0.02))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.utils.data.DataLoader(torch.randn(160, 16), 8):
        {call}.sum().backward()
        optimizer.step()
    """
    write(tmp_path, "train.py", loop)
    visit = doctor(tmp_path, "-m", "paceline", "run", "--replicas", "2", "train.py")
    assert visit.status == 0, visit.stderr
    assert visit.ranks[0]["facts"]["replicas"] == 2
    assert visit.saved["phases"][0]["ranks"][0]["breakdown"]["forward"] >= 15
