"""The counts behind a step's floor, against sizes worked out by hand."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from benchmarking import BENCHMARKS


@pytest.fixture
def work(load):
    return load("runner.work").Work("cpu")


def test_views_are_free_and_only_products_remain_after_fusion(work):
    left, right = torch.ones(2, 3), torch.ones(5, 3)
    with work:
        (left @ right.t()).view(-1).relu()
    assert work.flops == {"float32": 2 * 2 * 3 * 5}
    assert (work.operations, work.product_bytes) == (2, 4 * (6 + 15 + 10))
    assert work.bytes == work.product_bytes + 4 * (10 + 10)


@pytest.mark.parametrize(
    ("operation", "elements"),
    [
        (lambda a, b: a.add_(b), 30),
        (lambda a, b: torch._foreach_add_([a], [b]), 30),
        (lambda a, b: a.copy_(b), 20),
        (lambda a, b: a * a, 20),
        (lambda a, b: a + b[:1].expand(10), 21),
        (lambda a, b: torch.zeros_like(a), 10),
        (lambda a, b: torch.empty_like(a), 0),
    ],
)
def test_each_element_is_read_once_and_written_once(work, operation, elements):
    operands = torch.ones(10), torch.ones(10)
    with work:
        operation(*operands)
    assert work.bytes == 4 * elements


@pytest.mark.parametrize(("input_needs_gradient", "passes"), [(False, 2), (True, 3)])
def test_each_gradient_of_a_grouped_conv_costs_a_forward_pass(work, input_needs_gradient, passes):
    images = torch.ones(2, 4, 5, 5, requires_grad=input_needs_gradient)
    weight = torch.ones(4, 1, 3, 3, requires_grad=True)
    with work:
        F.conv2d(images, weight, padding=1, groups=4).sum().backward()
    assert work.flops == {"float32": passes * 2 * images.numel() * 9}


def test_a_floor_is_the_larger_of_arithmetic_and_moving(load):
    counts = {"flops": {"half": 8e9, "float32": 1e9}, "bytes": 5e9, "product_bytes": 1e9}
    limits = {"flops_per_s": {"half": 4e12, "float32": 1e12}, "bytes_per_s": 1e12}
    times = load("floor").floors(counts, limits)
    assert (times["floor_ms"], times["fused_floor_ms"]) == pytest.approx((5, 3))


def test_a_tiny_run_counts_a_step(tmp_path):
    file = tmp_path / "floor.json"
    arguments = ["resnet1001", "transformer", "--size", "tiny", "--jobs", "2", "--json", file]
    command = [sys.executable, BENCHMARKS / "floor.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    resnet, transformer = json.loads(file.read_text())["cases"]
    assert 0 < resnet["product_bytes"] < resnet["bytes"]
    assert 0 < resnet["fused_floor_ms"] <= resnet["floor_ms"]
    assert transformer["status"] == "not applicable"
