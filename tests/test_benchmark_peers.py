"""A peer's time means something only if it trains the same model as plain Python."""

import pytest
from benchmarking import BENCHMARKS
from replaying import on_each_device

TINY = ["--size", "tiny", "--steps", "9", "--float64", "--deterministic"]  # past a short batch
GRAPHED = ("resnet1001", "darts", "faceswap", "resnet50")

# Makes the warm-up call of make_graphed_callables, and then keeps to its one set of shapes.
WITHOUT_A_GPU = """
import sys, torch
from torch.utils._pytree import tree_leaves
sys.path.insert(0, sys.argv.pop(1))
import peer

calls = []

def make_graphed_callables(module, samples):
    outputs = tree_leaves(module(*samples))
    inputs = [t for t in (*tree_leaves(samples), *module.parameters()) if t.requires_grad]
    torch.autograd.grad(outputs, inputs, [torch.ones_like(output) for output in outputs])

    def graph(*arguments):
        assert [t.shape for t in tree_leaves(arguments)] == [t.shape for t in tree_leaves(samples)]
        assert module.model.training
        calls.append(module)
        return module(*arguments)

    return graph

torch.cuda.make_graphed_callables = make_graphed_callables
peer.main()
assert len(calls) >= 8
"""


def test_every_peer_that_applies_is_set_up(load):
    cases = load("runner.cases").CASES.values()
    assert {case.workload for case in cases} == set(load("peer").FORWARDS)
    assert {c.workload for c in cases if "graphs" not in c.not_applicable} == set(GRAPHED)


@on_each_device
@pytest.mark.parametrize("workload", GRAPHED)
def test_hand_captured_graphs_give_the_same_results(load, monkeypatch, tmp_path, workload, device):
    process = load("runner.process")
    plain, graphs = process.plain_command(workload), process.peer_command(workload, "graphs")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        graphs[1:2] = ["-c", WITHOUT_A_GPU, BENCHMARKS]
    files = [tmp_path / "plain.pt", tmp_path / "graphs.pt"]
    with process.pool(2) as pool:
        runs = [
            pool.submit(process.execute, [*command, *TINY, "--save", file], 300)
            for command, file in zip((plain, graphs), files, strict=True)
        ]
    for outcome in (run.result() for run in runs):
        assert outcome.status == "ok", outcome.stderr_tail
    differences = load("common.results").differences(*files)
    assert any(name.startswith("loss/") for name in differences)
    assert {name: gap for name, gap in differences.items() if gap > 1e-9} == {}
