"""Paceline in a real IPython kernel, where code changes under a living model."""

import os
from pathlib import Path

import pytest
from launching import write
from notebooks import started

SETUP = """
    import torch
    from torch import nn

    def squash(x):
        return x.tanh()

    class Net(nn.Linear):
        def forward(self, x):
            return squash(super().forward(x))

    def train(steps):
        torch.manual_seed(0)
        net = Net(4, 4)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        for _ in range(steps):
            optimizer.zero_grad()
            result = net(torch.randn(6, 4))
            result.square().mean().backward()
            optimizer.step()
        return net.weight.tolist()

    def settle(model):
        "Every answer that it gives to a 1, and whether its last call or so was replayed."
        results = [model(torch.ones(1, requires_grad=True)) for _ in range(12)]
        kinds = {type(each.grad_fn).__name__ for each in results[-3:]}
        is_replayed = not kinds.isdisjoint({"ReplayBackward", "ResultBackward"})
        return sorted({each.item() for each in results}), is_replayed
"""
SCALE = """
    class Scale(nn.Module):
        def forward(self, x):
            return x * {}
"""


@pytest.fixture(scope="module")
def shared():
    """A kernel, and what it trained before it had imported Paceline."""
    with started() as kernel:
        kernel.run(SETUP)
        assert not kernel.value("'paceline' in __import__('sys').modules")
        yield kernel, kernel.value("train(20)")


@pytest.fixture
def plain(shared):
    return shared[1]


@pytest.fixture
def kernel(shared):
    kernel = shared[0]
    kernel.run(SETUP)
    kernel.run("import paceline\nfrom paceline.replay import ledger\nledger.clear()")
    kernel.run("paceline.enable(replay='always')")
    yield kernel
    kernel.run("paceline.disable()")


def assert_replays(kernel, answer, model="model"):
    assert kernel.value(f"settle({model})") == ([answer], True)


def test_training_is_replayed_and_disable_shows_the_summary(kernel, plain):
    assert kernel.value("train(20)") == plain
    output = kernel.run("paceline.disable()")
    assert output.stdout == ""
    assert output.stderr.startswith("paceline: replayed 2 of 2 regions")
    assert "Replayed: Net, " in output.stderr and "Replayed: SGD, " in output.stderr
    assert kernel.value("settle(nn.ReLU())") == ([1], False)


def test_output_is_never_lost_and_the_summary_names_the_cell(kernel):
    cell = """
        import sys
        class Prints(nn.Module):
            def forward(self, x):
                print(end="p")
                return x * 2
        class Writes(nn.Module):
            def forward(self, x):
                sys.stdout.write("w")
                return x * 2
        settle(Prints()), settle(Writes())
        number = len(In) - 1
    """
    assert kernel.run(cell).stdout == "p" * 12 + "w" * 12
    summary = kernel.run("paceline.disable()").stderr
    assert f"Not replayed: Prints (In[{kernel.value('number')}]:4) prints" in summary


def test_a_redefined_class(kernel):
    kernel.run(SCALE.format(2) + "\n    old = Scale()")
    assert_replays(kernel, 2, "old")
    kernel.run(SCALE.format(3) + "\n    model = Scale()")
    assert_replays(kernel, 3)
    assert_replays(kernel, 2, "old")
    kernel.run("old.__class__ = Scale")
    assert_replays(kernel, 3, "old")


def test_a_class_that_is_looked_up_at_each_call(kernel):
    kernel.run("class Rule:\n    apply = staticmethod(lambda x: x * 2)")
    kernel.run(SCALE.format("1 + Rule.apply(x)") + "\n    model = Scale()")
    assert_replays(kernel, 3)
    kernel.run("class Rule:\n    apply = staticmethod(lambda x: x * 4)")
    assert_replays(kernel, 5)


def test_a_function_or_a_value_redefined_in_another_cell(kernel):
    kernel.run("factor = 2\ndef grow(x):\n    return x * factor")
    kernel.run(SCALE.format("grow(x)") + "\n    model = Scale()")
    assert_replays(kernel, 2)
    kernel.run("def grow(x):\n    return x + factor")
    assert_replays(kernel, 3)
    kernel.run("factor = 5")
    assert_replays(kernel, 6)
    kernel.run("del grow")
    assert kernel.attempt("settle(model)").error == "NameError"


def test_a_cell_run_again_unchanged(kernel):
    """The file's name and the code are equal, and only what the code closes over is new."""
    cell = SCALE.format("grow(x)") + "\n    def grow(x, by=next(factors)): return x * by"
    kernel.run("factors = iter([2, 3, 4])")
    kernel.run(cell)
    kernel.run("model = Scale()")
    assert_replays(kernel, 2)
    for factor in (3, 4):
        kernel.run(cell)
        assert_replays(kernel, factor)
        assert_replays(kernel, factor, "Scale()")


def test_a_cell_edited_more_often_than_a_region_keeps_recordings(kernel):
    kernel.run(SCALE.format("grow(x)") + "\n    model = Scale()")
    for factor in range(2, 14):
        kernel.run(f"def grow(x):\n    return x * {factor}")
        assert kernel.value("settle(model)")[0] == [factor]
    assert kernel.value("[settle(model) for _ in range(30)][-1]") == ([factor], True)


def test_a_decorated_function_edited(kernel):
    for factor in (2, 3, 2):
        kernel.run(f"@paceline.replay\ndef model(x):\n    return x * {factor}")
        assert_replays(kernel, factor)


def test_monkeypatched_methods(kernel):
    kernel.run(
        SCALE.format("self.gain()") + "        def gain(self): return 2\n    model = Scale()"
    )
    assert_replays(kernel, 2)
    kernel.run("Scale.gain = lambda self: 3")
    assert_replays(kernel, 3)
    kernel.run("model.gain = lambda: 4")
    assert_replays(kernel, 4)
    kernel.run("Scale.forward = lambda self, x: x * 5")
    assert_replays(kernel, 5)
    kernel.run("model.forward = lambda x: x * 6")
    assert_replays(kernel, 6)


def test_autoreload(kernel):
    def save(version, inner, outer, extra=""):
        source = f"from torch import nn\ndef grow(x):\n    return x * {inner}\n"
        path = write(Path(kernel.folder), "layers.py", source, SCALE.format(outer), extra)
        os.utime(path, (path.stat().st_mtime + 10 * version,) * 2)  # edits within one second

    save(0, 2, "grow(x)")
    kernel.run("%load_ext autoreload\n%autoreload 2")
    try:
        kernel.run("from layers import Scale, grow\nmodel = Scale()\nstep = paceline.replay(grow)")
        assert_replays(kernel, 2)
        assert_replays(kernel, 2, "step")
        save(1, 3, "grow(x)")
        assert_replays(kernel, 3)
        assert_replays(kernel, 3, "step")
        save(2, 3, "grow(x) * 2")
        assert_replays(kernel, 6)
        save(3, 3, "grow(x) * MORE", "MORE = 4\n")  # more than a function's body has changed
        assert_replays(kernel, 12)
    finally:
        kernel.run("%autoreload 0")


def test_an_interrupt_leaves_the_kernel_usable(kernel, plain):
    cell = """
        net = Net(4, 4)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(10**9):
            net(torch.randn(6, 4)).sum().backward()
            optimizer.step()
            if step == {}:
                print("now", flush=True)
    """
    for step in (0, 1, 2, 30, 31, 32):  # while it records, and while it replays
        assert kernel.attempt(cell.format(step), interrupt_at="now").error == "KeyboardInterrupt"
        kernel.run("model = nn.ReLU()")
        assert_replays(kernel, 1)
        assert kernel.value("train(20)") == plain


def test_watch(kernel, plain):
    output = kernel.run("""
        import time
        with paceline.watch() as watch:
            weights, began = train(20), time.monotonic()
            while time.monotonic() < began + 3:
                train(200)
    """)
    assert kernel.value("weights") == plain
    assert (output.stdout, output.stderr.count("samples a second")) == ("", 1)
    assert output.displays[-1] == ""  # the live line is gone
    assert kernel.value("watch.run.problems") == []
    kernel.run("model = nn.ReLU()")
    assert_replays(kernel, 1)


def test_watch_stops_a_cells_loop_without_an_error(kernel):
    output = kernel.run("with paceline.watch(steps=10):\n    train(10**9)\nprint('next')")
    assert (output.stdout, "samples a second" in output.stderr) == ("next\n", True)
