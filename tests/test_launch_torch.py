"""The launcher with the real torch and the real engine."""

import json
import sys

import pytest
from launching import python, run, write

TRAINING = """
    import os, sys
    print("torch" in sys.modules)
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 48
        def __getitem__(self, index):
            return torch.full((4,), index / 48)

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    class Peek(torch.nn.Module):
        def forward(self, x):
            return x * len(x.nonzero())

    if __name__ == "__main__":
        print(torch.get_num_threads(), type(torch.__loader__), type(torch.__spec__.loader))
        torch.manual_seed(0)
        net, peek = Net(4, 4), Peek()
        torch.multiprocessing.set_start_method("spawn")
        for x in torch.utils.data.DataLoader(Data(), batch_size=4, num_workers=1):
            print(net(x).sum().item(), peek(x).sum().item())
"""

FAILING = """
    import sys, traceback, torch
    if sys.argv[1] == "own hook":
        sys.excepthook = traceback.print_exception
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    for width in [4] * 6 + [5]:
        net(torch.ones(2, width))
"""


def test_training_script_with_a_spawned_loader(tmp_path):
    script = write(tmp_path, "train.py", TRAINING)
    plain = python(tmp_path, "train.py")
    paced = run(tmp_path, "--replay", "always", "--report", "r.json", "train.py")
    assert (paced.status, paced.stdout) == (0, plain.stdout)
    assert plain.stdout.startswith("False\n1 ")

    regions = {r["name"]: r for r in json.loads((tmp_path / "r.json").read_text())["regions"]}
    assert regions["Net"]["calls"] == 12
    assert regions["Net"]["replayed"] > 0
    line = script.read_text().splitlines().index("        return x * len(x.nonzero())") + 1
    assert (regions["Peek"]["file"], regions["Peek"]["line"]) == (str(script), line)
    assert paced.stderr.count("paceline:") == 1
    assert "Replayed: Net, " in paced.stderr
    assert f"Not replayed: Peek (train.py:{line}) " in paced.stderr


@pytest.mark.parametrize("hook", ["default hook", "own hook"])
def test_error_inside_a_module_has_pythons_traceback(tmp_path, hook):
    if hook == "own hook" and sys.version_info < (3, 11):
        pytest.skip("Python 3.10 cannot drop a frame from a traceback while it is being raised")
    write(tmp_path, "train.py", FAILING)
    plain = python(tmp_path, "train.py", hook)
    paced = run(tmp_path, "--replay", "always", "train.py", hook)
    traceback, _, summary = paced.stderr.partition("paceline: ")
    assert "shapes cannot be multiplied" in plain.stderr
    assert (paced.status, traceback) == (1, plain.stderr)
    assert "Sequential" in summary
