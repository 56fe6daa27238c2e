"""The benchmark workloads match their originals, and give the same results under Paceline."""

import re

import pytest
import torch
from benchmarking import BENCHMARKS
from replaying import on_each_device
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

WORKLOADS = ("resnet1001", "condensenet", "darts", "progan", "contragan", "faceswap")
TINY = ["--size", "tiny", "--steps", "20", "--float64", "--deterministic"]


def full_size(script, name, *arguments):
    with torch.device("meta"):
        return getattr(script, name)(script.SIZES["full"], *arguments)


def totals(tensors):
    tensors = list(tensors)
    return sum(tensor.numel() for tensor in tensors), len(tensors)


def layers(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation is torch.ops.aten._local_scalar_dense.default
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("workload", "name", "parameters", "tensors", "buffers"),
    [
        ("resnet1001", "PreActResNet", 10_328_602, 3_011, 3_009),
        ("condensenet", "CondenseNet", 1_451_594, 257, 381),
        ("darts", "SearchNetwork", 1_930_618, 1_399, 3 * 929),
        ("progan", "Generator", 27_211_538, 36, 0),
        ("progan", "Discriminator", 27_219_713, 38, 0),
        ("contragan", "Generator", 9_416_196, 42, 75),
        ("contragan", "Discriminator", 2_517_186, 30, 34),
        ("resnet50", "ResNet", 25_557_032, 161, 159),
    ],
)
def test_parameter_and_buffer_counts(load, workload, name, parameters, tensors, buffers):
    model = full_size(load(workload), name)
    assert totals(model.parameters()) == (parameters, tensors)
    assert len(list(model.buffers())) == buffers


def test_resnet1001_layers(load):
    model = full_size(load("resnet1001"), "PreActResNet")
    assert (layers(model, nn.Conv2d), layers(model, nn.BatchNorm2d)) == (1_003, 1_003)


def test_darts_layers_and_alphas(load):
    model = full_size(load("darts"), "SearchController", [0])
    assert (layers(model, nn.Conv2d), layers(model, nn.BatchNorm2d)) == (1_395, 929)
    assert totals(model.alphas()) == (224, 8)
    assert totals(model.parameters()) == (1_930_842, 1_407)


@pytest.mark.parametrize(("name", "expected"), [("Generator", 27), ("Discriminator", 17)])
def test_contragan_spectral_norms(load, name, expected):
    model = full_size(load("contragan"), name)
    assert sum(hasattr(module, "weight_orig") for module in model.modules()) == expected


def test_faceswap_parameter_counts(load):
    faceswap = load("faceswap")
    with faceswap.keras.device("meta"):
        model = faceswap.build_model(faceswap.SIZES["full"])
    assert totals(model.parameters()) == (82_062_470, 30)
    assert totals(model.get_layer("encoder").parameters()) == (69_662_976, 14)
    assert totals(model.get_layer("decoder_b").parameters()) == (6_199_747, 8)


@pytest.mark.parametrize(("depth", "used"), [(0, [6, 8]), (3, [20, 22]), (5, [28, 30])])
def test_progan_uses_only_the_layers_of_its_depth(load, depth, used):
    models = [full_size(load("progan"), name) for name in ("Generator", "Discriminator")]
    generator, discriminator = models
    images = generator(torch.empty(4, 512, device="meta"), depth, 0.5)
    discriminator(images, depth, 0.5).sum().backward()
    assert [sum(p.grad is not None for p in model.parameters()) for model in models] == used


def test_condensenet_host_reads_and_pruning(load, monkeypatch):
    condensenet = load("condensenet")
    monkeypatch.setattr(condensenet.LearnedGroupConv, "progress", 0.0)
    model = condensenet.CondenseNet(condensenet.SIZES["full"]).eval()

    def host_reads(progress):
        with torch.no_grad(), HostReads() as reads:
            model(torch.zeros(1, 3, 32, 32), progress)
        return reads.count

    assert [host_reads(progress) for progress in (0.1, 0.2, None)] == [42, 12_460, 42]
    masks = [buffer for name, buffer in model.named_buffers() if name.endswith("mask")]
    assert {mask.mean().item() for mask in masks} == {0.75}


@pytest.mark.parametrize("workload", [*WORKLOADS, "resnet50", "transformer"])
def test_scripts_never_import_paceline(workload):
    for file in (BENCHMARKS / f"{workload}.py", *BENCHMARKS.glob("common/*.py")):
        assert not re.search(r"(import|from) paceline", file.read_text())


@on_each_device
@pytest.mark.parametrize("workload", WORKLOADS)
def test_same_results_under_paceline(load, monkeypatch, workload, device):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    comparison = load("runner.sameness").compare(workload, TINY, jobs=2)
    assert any(name.startswith("loss/") for name in comparison.differences)
    assert comparison.beyond(1e-9) == {}
    assert comparison.not_replayed == [], comparison.regions


def assert_same_on_four_replicas(load, case, sequential):
    workload, *options = case.split()
    comparison = load("runner.sameness").compare(
        workload, [*TINY, *options], jobs=2, time_limit=900, replicas=4, sequential=sequential
    )
    assert any(name.startswith("loss/") for name in comparison.differences)
    assert comparison.beyond(1e-9) == {}
    assert comparison.not_replayed == [], comparison.regions


@pytest.mark.parametrize("case", ["resnet1001 --full-depth", *WORKLOADS])
def test_four_cpu_replicas_match_the_reference(load, monkeypatch, case):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_same_on_four_replicas(load, case, sequential=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "reference"),
    [
        ("resnet1001 --full-depth", "pytorch"),
        ("resnet1001", "pytorch"),
        ("faceswap", "pytorch"),
        # One channel makes weights of odd sizes, which PyTorch's replicas hold unaligned. They then
        # get other kernels than its first replica, and that last bit grows to 3e-5.
        ("darts --full-width", "pytorch"),
        ("darts", "sequential"),
        # The order in which PyTorch adds three calls' gradients is an accident of autograd's queue.
        # With two samples a replica, that bit grows to 0.1; at the real batches, to 2e-11.
        ("progan --full-batches", "pytorch"),
        # On one card PyTorch's replicas share the buffers that these two read and write.
        ("condensenet", "sequential"),
        ("contragan", "sequential"),
    ],
)
def test_four_replicas_on_a_gpu_match(load, monkeypatch, case, reference):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_same_on_four_replicas(load, case, sequential=reference == "sequential")


def on_two_ranks(load, monkeypatch, workload, *arguments, **options):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    arguments = [*arguments, "--ddp", "--device-ids", "0,0"]
    comparison = load("runner.sameness").compare(workload, arguments, jobs=3, **options)
    assert any(name.startswith("loss/") for name in comparison.differences)
    assert comparison.not_replayed == [], comparison.regions
    return comparison


@on_each_device
@pytest.mark.parametrize("workload", ["resnet1001", "contragan"])
def test_two_ranks_match(load, monkeypatch, workload, device):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert on_two_ranks(load, monkeypatch, workload, *TINY, "--steps", "12").beyond(1e-9) == {}


MIXED = ["--size", "tiny", "--steps", "8", "--deterministic"]


@pytest.mark.gpu
def test_contragan_in_mixed_precision_differs_no_more_than_a_rounding_does(load, monkeypatch):
    comparison = on_two_ranks(load, monkeypatch, "contragan", *MIXED, noise=True)
    assert comparison.beyond(2 * comparison.noise) == {}


@pytest.mark.gpu
def test_contragan_in_mixed_precision_differs_only_in_the_order_of_sums(load, monkeypatch):
    assert on_two_ranks(load, monkeypatch, "contragan", *MIXED, "--exact-sums").beyond(0) == {}
