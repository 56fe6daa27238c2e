"""`paceline.predict`: the scaling model, from numbers alone."""

import math

import launching
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline

RESNET50 = {"step_ms": 250, "batch": 64, "params": 25.6e6, "tensors": 161}
BERT_LARGE = {"step_ms": 160, "batch": 8, "params": 336e6, "tensors": 398}
KINDS = [*(f"nvlink{n}" for n in range(1, 6)), "pcie3", "pcie4", "pcie5"]
KINDS += ["tcp1", "tcp2.5", "tcp10", "tcp25", "tcp100", "ib100", "ib400", "ib800"]


def predict(job=RESNET50, **changes):
    return paceline.predict(**{**job, "link": "pcie4", "gpus_per_node": 4, **changes})


def test_it_does_not_import_torch(tmp_path):
    call = "paceline.predict(step_ms=9, batch=8, params=1e6, link='pcie4', gpus_per_node=2)"
    code = f"import sys, paceline; print({call}.samples_per_s > 0, 'torch' in sys.modules)"
    assert launching.python(tmp_path, "-c", code).stdout == "True False\n"


@pytest.mark.parametrize("strategy", ["dp", "ddp", "paceline"])
def test_one_gpu_is_the_given_speed(strategy):
    one = predict(strategy=strategy, gpus_per_node=1)
    assert (one.low, one.samples_per_s, one.high, one.efficiency) == (256, 256, 256, 1)


@pytest.mark.parametrize(("batch", "alone"), [(32, 1418), (64, 2640)])
def test_a_progressive_gan_on_four_gpus_loses_to_one(batch, alone):
    """As reported on Titan Xp cards: six calls an update, of networks with 23M parameters."""
    job = {"step_ms": 1000 * batch / alone, "batch": batch, "params": 23e6, "tensors": 37}
    four = predict(job, strategy="dp", link="pcie3", calls=6)
    assert four.high < alone
    assert predict(job, strategy="dp", link="pcie3").samples_per_s > alone  # with only one call


def test_a_slow_link_costs_what_a_ring_must_send():
    """Two ranks each send half of 40 MB twice. At 0.01 GB/s all else is lost in that."""
    slow = predict(step_ms=10, params=10e6, link=0.01, gpus_per_node=2)
    assert slow.step_ms == pytest.approx(4000, rel=0.01) and slow.bottleneck == "link"
    halved = predict(step_ms=10, params=10e6, grad_bytes=2, link="0.01 GB/s", gpus_per_node=2)
    assert halved.step_ms == pytest.approx(2000, rel=0.01)


@pytest.mark.parametrize(
    ("job", "changes", "bottleneck"),
    [
        (RESNET50, {"link": "nvlink3"}, "gpu"),
        (BERT_LARGE, {"link": "pcie3-nop2p"}, "link"),
        (BERT_LARGE, {"nodes": 2, "network": "tcp10"}, "network"),
        (BERT_LARGE, {"link": "pcie3-nop2p", "nodes": 2, "network": "ib400"}, "link"),
        ({**RESNET50, "params": 10e6, "tensors": 3011}, {"strategy": "dp"}, "replication"),
    ],
)
def test_it_names_the_bottleneck(job, changes, bottleneck):
    assert predict(job, **changes).bottleneck == bottleneck


def test_resident_replicas_beat_data_parallel_on_a_deep_model():
    deep = {**RESNET50, "params": 10e6, "tensors": 3011}
    plain, paced = (predict(deep, strategy=each) for each in ("dp", "paceline"))
    assert plain.efficiency < 0.25 and paced.efficiency > 0.75


def test_one_gpu_a_machine_does_not_use_the_link():
    apart = {"gpus_per_node": 1, "nodes": 4, "network": "ib400"}
    assert predict(link="pcie3-nop2p", **apart) == predict(link="nvlink5", **apart)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_known_and_no_faster_without_peer_access(kind):
    for ask in (lambda name: {"link": name}, lambda name: {"nodes": 2, "network": name}):
        peers, host = (predict(BERT_LARGE, **ask(each)) for each in (kind, f"{kind}-nop2p"))
        assert 0 < host.samples_per_s <= peers.samples_per_s


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"link": "nvlink9"}, "unknown link 'nvlink9'; valid are nvlink1 to nvlink5, pcie3"),
        ({"link": "pcie4.5"}, "unknown link"),
        ({"link": "tcp0"}, "unknown link"),
        ({"link": -3}, "unknown link"),
        ({"link": math.inf}, "unknown link"),
        ({"link": None}, "unknown link"),
        ({"link": True}, "unknown link"),
        ({"network": "wifi"}, "unknown network 'wifi'; valid are"),
        ({"nodes": 2}, "2 nodes need a network; valid are"),
        ({"strategy": "fsdp"}, "valid are dp, ddp, paceline"),
        ({"strategy": "dp", "nodes": 2, "network": "ib100"}, "one machine"),
        ({"step_ms": 0}, "step_ms is 0; valid is a positive number"),
        ({"step_ms": math.nan}, "step_ms is nan"),
        ({"batch": "64"}, "batch is '64'"),
        ({"batch": -1}, "batch is -1"),
        ({"params": 25.6}, "not millions"),
        ({"grad_bytes": 0}, "grad_bytes is 0"),
        ({"tensors": 0}, "tensors is 0"),
        ({"gpus_per_node": 2.5}, "a whole number from 1 to 1,024"),
        ({"gpus_per_node": True}, "gpus_per_node is True"),
        ({"nodes": 257, "network": "ib100"}, "1,028 GPUs; valid are 1 to 1,024"),
    ],
)
def test_a_mistake_is_named_with_what_is_valid(changes, words):
    with pytest.raises(ValueError) as caught:
        predict(**changes)
    assert words in str(caught.value)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    step_ms=st.floats(0.01, 1e5),
    params=st.floats(1e3, 1e12),
    strategy=st.sampled_from(["dp", "ddp", "paceline"]),
    gb_s=st.floats(0.001, 1000),
    gpus=st.integers(2, 8),
    nodes=st.integers(1, 128),
)
def test_any_job_has_an_ordered_range_and_gains_from_a_faster_link(
    step_ms, params, strategy, gb_s, gpus, nodes
):
    nodes = 1 if strategy == "dp" else nodes
    job = {"step_ms": step_ms, "batch": 8, "params": params, "strategy": strategy, "nodes": nodes}
    slow, fast = (predict(job, gpus_per_node=gpus, link=s, network=s) for s in (gb_s, 2 * gb_s))
    assert 0 < slow.low < slow.samples_per_s < slow.high < math.inf
    assert slow.samples_per_s <= fast.samples_per_s < 8000 * gpus * nodes / step_ms
