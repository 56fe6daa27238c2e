"""A step at another batch size, against the simulated GPU that the doctor's tests use."""

import pytest
from test_doctor_traces import observed, steady

from paceline.diagnose.pace import Pace
from paceline.diagnose.views import groups
from paceline.observe.record import Stretch
from paceline.observe.sizing.record import Footprint, Sizing, Trial
from paceline.plan.job import Job


def narrowing(scale):
    """A network whose first layers have the most work, so that backward ends with them."""

    def step(machine):
        def layers(*kernels_us):
            for us in kernels_us:
                machine.launch(100, 3 + scale * us, host_us=20)

        machine.at("forward", 43)
        layers(12, 2, 1)
        machine.at("backward", 44)
        layers(1, 1, 2, 2, 16, 16)
        machine.at("script", 47).read()

    return step


def gpu_ms(scale):
    return (3 * 900 + 5300 * scale) / 1000


@pytest.mark.parametrize("scale", [0.5, 1, 3, 6, 20])
@pytest.mark.parametrize("has_trials", [True, False])
def test_the_gpu_falls_behind_where_the_work_is(tmp_path, scale, has_trials):
    trials = [Trial(each, gpu_ms(each)) for each in (1, 2, 4, 8)] * has_trials
    sizing = {"sizing": Sizing(trials=trials)}
    run = observed(tmp_path, narrowing(1), batch=64, phase=sizing, in_parts=True)
    predicted_ms = Job(groups(run)[0]).times(int(64 * scale), False).step_ms
    assert predicted_ms == pytest.approx(sum(steady(narrowing(scale)).values()), rel=0.04)


def test_a_loss_over_pairs_outgrows_the_trials(tmp_path):
    trials = [Trial(each, gpu_ms(each)) for each in (1, 2, 4, 8)]
    sizing = {"sizing": Sizing(trials=trials, made=Footprint(0, 10**10, 10**10))}
    job = Job(groups(observed(tmp_path, narrowing(1), batch=64, phase=sizing))[0])
    half_by_trials, half_squared = gpu_ms(8) / 2, 64 * gpu_ms(1) / 2
    assert job.times(8 * 64, False).gpu_ms == pytest.approx(half_by_trials + half_squared, rel=0.01)
    assert not job.timing.curve.is_measured(8)


def test_a_few_pairs_cannot_be_half_of_a_gpus_work(tmp_path):
    trials = [Trial(each, gpu_ms(each)) for each in (1, 2, 4, 8)]
    sizing = {"sizing": Sizing(trials=trials, made=Footprint(0, 1000, 1000))}
    job = Job(groups(observed(tmp_path, narrowing(1), batch=64, phase=sizing))[0])
    assert job.times(8 * 64, False).gpu_ms == pytest.approx(gpu_ms(8), rel=0.01)


def test_a_full_queue_holds_the_host_back():
    """Only the last 1,000 of 4,000 kernels can run beside the host's next 50 ms."""
    launching = Stretch("backward", None, host_ms=1.0, gpu_ms=96.0, kernels=4000)
    stretches = [launching, Stretch("script", None, host_ms=50.0)]
    assert Pace(stretches, 1).step_ms() == pytest.approx(100)
    assert Pace(stretches, 1, depth=1000).step_ms() == pytest.approx(75 + 50)
