"""Causes on a GPU, from traces of a simulated one in the profiler's format.

`Machine` plays a step through a launch queue, kernel by kernel. The doctor sees only its trace and
its host's times, and must predict what the same machine takes for the fixed step.
"""

import json

import pytest
from runs import FILE, make_rank, run_of

from paceline.diagnose.doctor import diagnose
from paceline.hardware import record as hardware
from paceline.observe import digest, spool, traces
from paceline.observe.record import Cost, Facts, GpuClock, Phase, Site

STEADY_STEPS, PROFILED_STEPS = 20, 3
CARD = hardware.Card(0, "NVIDIA H100", uuid="GPU-0", loaded=hardware.Link(16, 5))
TRACE_EPOCH_US = 7e12  # the profiler's clock is not Python's


class Machine:
    """Times are microseconds."""

    def __init__(self, slowdown=1.0, blocking=False):
        self.host = self.gpu = self._earlier_gpu = 0.0
        self.slowdown, self.blocking = slowdown, blocking
        self.events, self.marks, self.spent = [], spool.Marks(), {}
        self.key = None

    def at(self, activity, line, detail=""):
        self.key = (activity, line, detail)
        self.marks.events.append((self.host / 1e6, activity, (FILE, line), True))
        return self

    def python(self, us):
        self._pass(us * self.slowdown)

    def launch(self, count, kernel_us, host_us=10):
        for _ in range(count):
            began = self.host
            self.python(host_us - 3)
            self._submit("cudaLaunchKernel", "kernel", "gemm", kernel_us, self.blocking)
            self._event("cpu_op", "aten::mul", began, self.host - began)

    def read(self):
        self._submit("cudaMemcpyAsync", "gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 2, False)
        self.wait()

    def upload(self, megabytes, pinned):
        name = f"Memcpy HtoD ({'Pinned' if pinned else 'Pageable'} -> Device)"
        us, began = megabytes * 1000 / (50 if pinned else 10), self.host
        self._submit("cudaMemcpyAsync", "gpu_memcpy", name, us, not pinned, bytes=megabytes * 1e6)
        if not pinned:
            self.wait()
        self._event("cpu_op", "aten::to", began, self.host - began)

    def search(self, on_own_thread=False):
        """A convolution under `cudnn.benchmark` that its thread has not seen."""
        began, first = self.host, len(self.events)
        for _ in range(10):
            self._submit("cudaLaunchKernel", "kernel", "trial", 200, False)
            self.call("cudaEventSynchronize", self.gpu - self.host + 5)
        self._submit("cudaLaunchKernel", "kernel", "chosen", 20, False)
        if on_own_thread:  # of which the profiler sees only the calls to CUDA
            for event in self.events[first:]:
                event["tid"] = 7
        else:
            self._event("cpu_op", "aten::cudnn_convolution", began, self.host - began + 0.5)
        self._pass(1)

    def node(self, name, work):
        began = self.host
        work(self)
        self._event("cpu_op", f"autograd::engine::evaluate_function: {name}", began - 0.1, 0.0)
        self.events[-1]["dur"] = self.host - began

    def wait(self):
        self.call("cudaStreamSynchronize", max(0.0, self.gpu - self.host) + 5)

    def call(self, name, us):
        self._event("cuda_runtime", name, self.host, us, correlation=len(self.events))
        self._pass(us)

    def _submit(self, call, category, name, us, blocks, **more):
        number, start = len(self.events), max(self.gpu + 1, self.host + 3)
        self.gpu = start + us
        self._event(category, name, start, us, correlation=number, device=0, **more)
        took = self.gpu + 5 - self.host if blocks else 3
        self._event("cuda_runtime", call, self.host, took, correlation=number)
        self._pass(took)

    def _pass(self, us):
        self.host += us
        self.spent[self.key] = self.spent.get(self.key, 0.0) + us

    def _event(self, category, name, start, us, **args):
        times = {"ts": TRACE_EPOCH_US + start, "dur": us}
        self.events.append({"ph": "X", "cat": category, "name": name, **times, "args": args})

    def end_step(self):
        """A full queue holds the host back, so it is never more than a step ahead."""
        self.key = ("backward", 44, "")
        self._pass(max(0.0, self._earlier_gpu - self.host))
        self._earlier_gpu = self.gpu


def steady(step, blocking=False):
    """The milliseconds of a step, by what the host was doing."""
    machine = Machine(blocking=blocking)
    for number in range(STEADY_STEPS + 3):
        if number == 3:
            machine.spent = {}
        step(machine)
        machine.end_step()
    return {key: us / 1000 / STEADY_STEPS for key, us in machine.spent.items()}


def verdict(*arguments, **options):
    return diagnose(observed(*arguments, **options))


def observed(folder, step, batch=256, blocking=False, phase=(), in_parts=False, **facts):
    machine = Machine(slowdown=1.6, blocking=blocking)
    machine._event("user_annotation", spool.CLOCK, -1, 2)
    machine.marks.clock.append(0.0)
    for _ in range(PROFILED_STEPS):
        step(machine)
        machine.marks.ends.append(machine.host / 1e6)
    (folder / "trace").write_text(json.dumps({"traceEvents": machine.events}))
    window, _ = digest.digest(traces.read(str(folder / "trace")), machine.marks, in_parts)
    steps = STEADY_STEPS
    costs = [
        Cost(activity, Site(FILE, line), detail, steps, steps, steps * ms, ms, ms)
        for (activity, line, detail), ms in steady(step, blocking).items()
    ]
    totals = {"steady_ms": sum(cost.ms for cost in costs), "steady_samples": steps * batch}
    record = Phase("training", batch=batch, steady_steps=steps, costs=costs, **totals)
    vars(record).update(phase, window=window)
    environment = {"CUDA_LAUNCH_BLOCKING": "1"} if blocking else {}
    rank = make_rank(phases=[record], gpu=True, facts=Facts(environment=environment, **facts))
    run = run_of([rank])
    run.machines = [hardware.Machine(rank.host, cards=[CARD])]
    return run


def training(kernel_us=100, host_us=10, before=None, inside=None, after=None):
    def step(machine):
        if before:
            before(machine)
        for _ in range(20):
            machine.at("forward", 43).launch(5, kernel_us, host_us)
            if inside:
                inside(machine)
        machine.at("backward", 44).launch(200, kernel_us, host_us)
        machine.at("optimizer", 45).launch(4, kernel_us, host_us)
        if after:
            after(machine)

    return step


def copying_the_model(machine):
    machine.at("replicate", 43).launch(600, 2, 20)


def large_layer(machine):
    machine.at("forward", 43).launch(1, 400, 300)


def reading(machine):
    machine.at("forward", 12).read()
    large_layer(machine)


def weight_by_weight(machine):
    for _ in range(1000):
        machine.at("script", 47).launch(1, 2, 12)


def emptying_the_cache(machine):
    machine.at("cleanup", 46, "empty_cache")
    machine.call("cudaFree", max(0.0, machine.gpu - machine.host) + 4000)


def gathering_statistics(machine):
    machine.at("syncbn", 43).launch(8, 3, 40)
    machine.read()


def logging(machine):
    machine.at("script", 46).python(60_000)


def uploading(pinned):
    return lambda machine: machine.at("script", 42).upload(60, pinned)


# The planted step, its line, the fixed step, and what else the probes would have seen.
PLANTS = {
    "launch-bound": (training(4, 30), 43, training(4, 3), {}),
    "dataparallel-overhead": (
        training(16, 120, before=copying_the_model),
        43,
        training(16, 3),
        {"replicas": 4},
    ),
    "host-sync": (training(12, inside=reading), 12, training(12, inside=large_layer), {}),
    "host-work": (training(after=logging), 46, training(), {}),
    "parameter-loop": (
        training(12, after=weight_by_weight),
        47,
        training(12, after=lambda machine: machine.at("script", 47).launch(30, 30)),
        {"tensor_counts": [1000]},
    ),
    "forced-cleanup": (training(after=emptying_the_cache), 46, training(), {}),
    "host-to-device": (training(before=uploading(False)), 42, training(before=uploading(True)), {}),
    "sync-batchnorm": (
        training(30, inside=gathering_statistics),
        43,
        training(30, inside=lambda machine: machine.launch(2, 10)),
        {},
    ),
    "debug-mode": (training(20), 44, training(20), {"blocking": True}),
}


@pytest.mark.parametrize("cause", PLANTS)
def test_the_cause_ranks_first_with_the_saving_of_its_fix(tmp_path, cause):
    planted, line, fixed, seen = PLANTS[cause]
    first = verdict(tmp_path, planted, **seen).findings[0]
    saved = sum(steady(planted, "blocking" in seen).values()) - sum(steady(fixed).values())
    assert (first.id, first.line) == (cause, line)
    assert first.ms_per_step == pytest.approx(saved, rel=0.25)
    assert cause not in [finding.id for finding in verdict(tmp_path, fixed).findings]


def test_a_busy_gpu_has_nothing_to_fix(tmp_path):
    found = verdict(tmp_path, training())
    assert found.findings == []
    assert found.phases[0].ranks[0].gpu_ms == pytest.approx(30.4, rel=0.01)


def test_a_read_that_only_waits_for_useful_work_is_not_blamed(tmp_path):
    step = training(after=lambda machine: machine.at("script", 46).read())
    found = verdict(tmp_path, step)
    assert found.phases[0].ranks[0].breakdown["gpu"] > 0.8 * found.phases[0].step_ms
    assert found.findings == []


@pytest.mark.parametrize("activity", ["input", "script"])
def test_host_time_behind_queued_kernels_is_free(tmp_path, activity):
    step = training(before=lambda machine: machine.at(activity, 41).python(15_000))
    assert verdict(tmp_path, step).findings == []


@pytest.mark.parametrize("beside_kernels", [False, True])
def test_pinned_copies_cost_only_what_no_kernel_hides(tmp_path, beside_kernels):
    def upload(machine):
        queued = machine.gpu
        machine.gpu = machine.host if beside_kernels else queued
        machine.at("script", 42).upload(500, pinned=True)
        machine.gpu = max(queued, machine.gpu)

    found = verdict(tmp_path, training(after=upload)).findings
    assert ["second stream" in each.remedy for each in found] == [True] * (not beside_kernels)


def test_a_small_loop_over_weights_is_ruled_out_beside_the_real_cause(tmp_path):
    step = training(4, 1000, after=weight_by_weight)
    found = verdict(tmp_path, step, tensor_counts=[1000])
    assert [each.id for each in found.findings] == ["launch-bound"]
    assert "paceline run" in found.findings[0].remedy
    assert [(each.id, each.line) for each in found.ruled_out] == [("parameter-loop", 47)]


def test_launching_is_a_small_batch_if_a_larger_one_would_cure_it(tmp_path):
    (finding,) = verdict(tmp_path, training(4, 30), batch=4).findings
    per_sample = sum(steady(training(32, 30)).values()) / 8
    saved = sum(steady(training(4, 30)).values()) - per_sample
    assert (finding.id, "Use 32 samples" in finding.remedy) == ("small-batch", True)
    assert finding.ms_per_step == pytest.approx(saved, rel=0.25)
    assert verdict(tmp_path, training(32, 30), batch=32).findings == []


@pytest.mark.parametrize("tunes", [True, False])
def test_new_shapes_that_are_slow_under_cudnns_benchmark(tmp_path, tunes):
    shapes = {"fresh_steps": 10, "fresh_ms": 500.0, "known_steps": 10, "known_ms": 100.0}
    found = verdict(tmp_path, training(), phase=shapes, cudnn_benchmark=tunes).findings
    assert [(each.id, each.ms_per_step) for each in found] == [("retuning", 20.0)] * tunes


def test_cudnns_trials_are_neither_the_scripts_reads_nor_its_kernels(tmp_path):
    found = verdict(tmp_path, training(16, 3, inside=Machine.search), cudnn_benchmark=True)
    assert "host-sync" not in [each.id for each in found.findings + found.ruled_out]
    assert found.phases[0].ranks[0].gpu_ms == pytest.approx(304 * 0.016 + 20 * 0.02, rel=0.01)


def test_replicas_that_tune_at_every_call(tmp_path):
    step = training(16, 120, before=copying_the_model, inside=lambda each: each.search(True))
    found = verdict(tmp_path, step, replicas=4, cudnn_benchmark=True)
    assert [each.id for each in found.findings + found.ruled_out] == ["dataparallel-overhead"]
    assert "tunes any convolution anew" in found.findings[0].evidence


def test_synchronized_norms_are_charged_their_backward_too(tmp_path):
    def reducing(machine):
        for _ in range(20):
            machine.at("backward", 44).node("SyncBatchNormBackward", lambda m: m.launch(4, 3, 200))

    step = training(4, inside=gathering_statistics, after=reducing)
    fixed = training(4, inside=lambda machine: machine.launch(4, 3))
    first = verdict(tmp_path, step).findings[0]
    assert first.id == "sync-batchnorm"
    saved = sum(steady(step).values()) - sum(steady(fixed).values())
    assert first.ms_per_step == pytest.approx(saved, rel=0.25)


@pytest.mark.parametrize(
    ("clock", "left_ms"),
    [
        (GpuClock(90.7, 60.0), 60.0),  # the host ran ahead
        (GpuClock(90.7, 0.0), 0.0),  # the GPU idled in a pause
        (GpuClock(30.8, 25.0), 0.0),  # the host ran ahead, and waited later
    ],
)
def test_work_left_in_the_queue_is_part_of_the_step(tmp_path, clock, left_ms):
    (phase,) = verdict(tmp_path, training(), phase={"gpu_clock": clock}).phases
    assert phase.step_ms == pytest.approx(30.7 + left_ms, abs=0.1)
    assert phase.ranks[0].breakdown.get("gpu", 0.0) == pytest.approx(left_ms, abs=0.1)
    assert phase.samples_per_s == pytest.approx(256_000 / phase.step_ms)


@pytest.mark.parametrize("replicas", [1, 4])
def test_a_line_that_waits_for_replicas_threads_is_not_idle_python(tmp_path, replicas):
    step = training(inside=lambda machine: machine.at("forward", 12).python(5000))
    notes = verdict(tmp_path, step, replicas=replicas).notes
    assert any(note.startswith("Inside forward") for note in notes) == (replicas == 1)
