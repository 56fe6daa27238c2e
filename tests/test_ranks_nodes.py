"""Two torchrun nodes on this machine."""

import json
import re

import pytest
from jobs import BACKENDS


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_nodes_end_with_the_weights_of_a_plain_job(job, backend):
    job.python("train.py", "2", backend=backend)
    job.finish()
    (job.folder / "saved.pt").unlink()
    job.two_nodes("--report", "report.json", "train.py", backend=backend)
    assert job.finish()[1:] == [0, 0], job.output()
    weights = re.findall(r"weights (\w{40})", job.output())
    assert weights == [weights[0]] * 4
    model, optimizer = json.loads((job.folder / "report.json").read_text())["regions"]
    assert (model["name"], optimizer["name"]) == ("Sequential", "SGD")
    assert min(model["replayed"], optimizer["replayed"]) > model["calls"] / 2
    assert job.output().count("paceline: replayed") == 1
