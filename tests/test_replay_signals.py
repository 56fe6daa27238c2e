"""Wherever a signal lands, its handler runs once, and its work and exception are the script's."""

import contextlib
import os
import signal
import threading
import time

import launching
import pytest
import torch
from replaying import Net, compare, enabled, entry, fresh, on_each_device, train
from torch import nn

from paceline.parallel import lineup
from paceline.replay import compat, guards, recorder, recording, signals, signature, tape, undo
from paceline.replay.autograd import backward
from paceline.replay.backends import capture
from paceline.replay.engine import ENGINE
from paceline.replay.finding import survey
from paceline.replay.refusal import INTERRUPTED
from paceline.replay.trace import objects, variables
from paceline.replay.tuning import accuracy, fusing, optimizers

STEPS = 30
NUMBER = signal.SIGUSR1
has_surveys = pytest.mark.skipif(variables.ARE_COPIED, reason="Python 3.10 has no surveys")

TRACING = (objects, "get_attribute")
PLACES = {
    "the signature": (signature, "flatten_call"),
    "the tracer": TRACING,
    "the recorder": (recorder.Recorder, "slot_of"),
    "the tape's assembly": (recording, "_assemble"),
    "the guards": (guards.Guards, "bind"),
    "a replay": (tape.Op, "run"),
    "a first backward pass": (backward, "_derive"),
}
everywhere = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


class Stop(Exception):
    pass


def stop(number, frame):
    raise Stop


@contextlib.contextmanager
def handling(handler, number=NUMBER):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """No test depends on how long a recording takes."""
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 1e9)


@pytest.fixture
def arrange(monkeypatch):
    """Has a signal come as Paceline calls that function, if `when(signals so far)`."""

    def arranged(owner, name, when=lambda count: count == 0, number=NUMBER):
        original, sent = getattr(owner, name), []

        def signalling(*args, **kwargs):
            if when(len(sent)):
                sent.append(number)
                signal.pthread_kill(main, number)
            return original(*args, **kwargs)

        main = threading.main_thread().ident
        monkeypatch.setattr(owner, name, signalling)
        return sent

    return arranged


def counter():
    """A handler whose work a tape would repeat at every replay."""
    count = torch.zeros(())
    return count, lambda number, frame: count.add_(1)


def training(device):
    return train(Net().to(device), device, steps=STEPS)


def shrink(model):
    for weight in model.parameters():
        weight.data.mul_(0.99)


def shrinking(device):
    model = Net()
    return train(model, device, lambda step: shrink(model), steps=STEPS)


@everywhere
def test_a_handlers_work_is_done_once_and_costs_no_replay(arrange, place):
    count, handler = counter()
    sent = arrange(*place)
    with handling(handler):
        compare(training, "cpu", "Net", share=0.9)
    assert count == len(sent) == 1


@everywhere
@pytest.mark.parametrize("error", [Stop, SystemExit, KeyboardInterrupt])
def test_a_handlers_exception_reaches_the_script_in_that_step(arrange, place, error):
    def raising(number, frame):
        raise error

    sent, begun = arrange(*place), []
    with enabled(), handling(raising), pytest.raises(error):
        train(Net(), "cpu", lambda step: begun.append(len(sent)))
    assert sent and not any(begun) and entry("Net").reason is None


@pytest.mark.gpu
def test_a_handler_may_use_the_gpu_when_its_signal_comes_during_a_capture(arrange):
    count, read = torch.zeros((), device="cuda"), []
    arrange(capture._Graphs, "end")
    with handling(lambda number, frame: read.append(count.add_(1).item())):
        compare(training, "cuda", "Net", share=0.9)
    assert read == [1] and count == 1


@on_each_device
def test_a_fast_timer_spoils_no_recording(device):
    count, runs = torch.zeros((), device=device), []

    def handler(number, frame):
        runs.append(count.add_(1))

    with handling(handler, signal.SIGVTALRM):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.002, 0.002)
        try:
            compare(training, device, "Net", share=0.9)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    assert count == len(runs) > 1


def test_a_wrong_guess_does_not_undo_what_a_handler_wrote(arrange):
    def branching(model, hidden, flag):
        model.calls.add_(1)
        return 2 * hidden if (hidden.abs().sum() * flag).item() > 0 else hidden

    model = Net(branching)
    model.register_buffer("calls", torch.zeros(()))
    sent = arrange(undo.Undo, "apply")
    with enabled(), handling(lambda number, frame: model.calls.add_(1000)):
        train(model, "cpu", args=lambda step: [torch.tensor(float(step != 20))], steps=STEPS)
    assert sent and entry("Net").replayed > STEPS / 2 and model.calls == STEPS + 1000


@pytest.mark.parametrize("place", [(accuracy, "errors"), (optimizers, "_joined")], ids=str)
def test_tuning_swallows_no_exception(arrange, place):
    arrange(*place)
    with enabled(tune=600), fresh(torch.float64), handling(stop), pytest.raises(Stop):
        train(
            nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 1)), "cpu"
        )


def test_a_handler_waits_while_replicas_are_set_up(arrange, monkeypatch):
    is_over, seen = [], []
    assemble = lineup._lineup

    def slowly(*args):
        time.sleep(0.05)  # for the main thread to get its turn
        made = assemble(*args)
        is_over.append(True)
        return made

    monkeypatch.setattr(lineup, "_lineup", slowly)
    arrange(lineup, "_lineup")
    with enabled(replicas=2), handling(lambda number, frame: seen.append(bool(is_over))):
        train(nn.DataParallel(Net()), "cpu")
    assert seen == [True]


@pytest.mark.parametrize("replicas", [None, 2])
def test_a_call_that_waits_for_a_handler_gets_it(arrange, monkeypatch, replicas):
    if replicas:  # otherwise it is the end of the recording that lets the handler run
        monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.05)
    sent, is_handled = arrange(*TRACING), threading.Event()

    def waiting(model, hidden):
        time.sleep(0)
        assert not sent or is_handled.wait(60)
        return hidden

    with enabled(replicas=replicas), handling(lambda number, frame: is_handled.set()):
        train(nn.DataParallel(Net(waiting)) if replicas else Net(waiting), "cpu", steps=3)
    assert sent


@pytest.mark.parametrize("chosen", [{0}, {0, 1}, {1}, {0, 2, 3}], ids=str)
def test_a_long_recording_or_audit_gives_way_and_is_made_again(interrupt, chosen):
    count, handler = counter()
    recorded = interrupt("Net", chosen.__contains__)
    with handling(handler):
        compare(training, "cpu", "Net")
    assert count == len(chosen) and len(recorded) == len(chosen) + 2
    assert entry("Net").replayed == STEPS - 1 - len(recorded) and entry("Net").reason is None


@pytest.fixture
def interrupt(arrange, monkeypatch):
    """Has the chosen recordings of a region outlast a signal's patience."""
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0)
    record = recording.record

    def arranged(name, chosen, number=NUMBER):
        recorded, due = [], []

        def watched(call, root, *rest):
            if getattr(root, "__name__", type(root).__name__) == name:
                recorded.append(chosen(len(recorded)))
                due.extend([True] * recorded[-1])
            return record(call, root, *rest)

        monkeypatch.setattr(recording, "record", watched)
        arrange(*TRACING, lambda count: due and due.pop(), number)
        return recorded

    return arranged


def test_a_region_that_is_always_interrupted_runs_as_written(interrupt):
    count, handler = counter()
    recorded = interrupt("Net", lambda number: True)
    with handling(handler):
        compare(training, "cpu")
    assert count == len(recorded) < STEPS / 4
    assert (entry("Net").replayed, entry("Net").reason) == (0, INTERRUPTED)


def test_a_childs_signal_interrupts_no_recording(interrupt):
    count, handler = counter()
    recorded = interrupt("Net", lambda number: True, signal.SIGCHLD)
    with handling(handler, signal.SIGCHLD):
        compare(training, "cpu", "Net", share=0.9)
    assert count == len(recorded) > 1


@has_surveys
@pytest.mark.parametrize("number", [0, 1])
def test_a_found_function_outlives_an_interruption(interrupt, number):
    count, handler = counter()
    interrupt("shrink", number.__eq__)
    with handling(handler):
        compare(shrinking, "cpu", "shrink", share=0.8)
    assert count == 1


@has_surveys
def test_a_handler_that_prints_does_not_keep_a_function_from_being_found():
    def scenario(device):
        model = Net()
        return train(model, device, lambda step: noisy(model, step == 1), steps=STEPS)

    def noisy(model, is_signalled):
        if is_signalled:
            signal.raise_signal(NUMBER)
        shrink(model)

    with handling(lambda number, frame: print("signalled")):
        compare(scenario, "cpu", "noisy", share=0.7)


@has_surveys
def test_a_survey_swallows_no_exception(arrange):
    arrange(survey.Survey, "_native")
    with enabled(), handling(stop), pytest.raises(Stop):
        shrinking("cpu")


def test_an_exception_outlives_pacelines_callbacks(tmp_path):
    # In a process of its own, since Python would drop it in any other library's callback.
    script = """
        import gc, signal, time, weakref
        import torch
        from paceline.replay.backends import pools
        from paceline.replay.finding.finder import Finder
        from paceline.replay.trace.variables import ARE_COPIED

        def collect():
            garbage = type("Garbage", (), {})()
            garbage.cycle, members = garbage, weakref.WeakSet([garbage])
            del garbage
            gc.collect()

        def end_a_model():
            models.clear()

        def signalled(owner, name, action):
            original = getattr(owner, name)
            setattr(owner, name, lambda *_, **__: signal.raise_signal(signal.SIGINT))
            try:
                action()
                time.sleep(0)
            except KeyboardInterrupt:
                print(action.__name__)
            setattr(owner, name, original)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        models = [torch.nn.ReLU()]
        models[0](torch.ones(1))
        gc.collect()
        signalled(pools, "release", end_a_model)
        if not ARE_COPIED:
            signalled(Finder, "let_go", collect)
    """
    launching.write(tmp_path, "s.py", script)
    ran = launching.run(tmp_path, "--replay", "always", "s.py")
    expected = ["end_a_model"] if variables.ARE_COPIED else ["end_a_model", "collect"]
    assert ran.stdout.split() == expected and "ignored" not in ran.stderr, ran.stderr


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_and_a_second_one_does_not(arrange, presses):
    for _ in range(presses):
        arrange(recording, "_assemble", number=signal.SIGINT)
    model = Net()
    with handling(signal.default_int_handler, signal.SIGINT), enabled():
        with pytest.raises(KeyboardInterrupt):
            train(model, "cpu")
        assert bool(ENGINE._slots[id(model)].region.longest_tape()) == (presses == 1)
    assert not signals.waiting


@pytest.mark.parametrize("name", ["__enter__", "__exit__"])
def test_ctrl_c_leaves_no_mode_on(arrange, name):
    arrange(recorder.Recorder, name, number=signal.SIGINT)
    with handling(signal.default_int_handler, signal.SIGINT), enabled():
        with pytest.raises(KeyboardInterrupt):
            training("cpu")
        assert compat.interference() is None


def test_ctrl_c_stops_tuning_before_it_compiles(arrange, monkeypatch):
    compiled = []
    monkeypatch.setattr(fusing, "Kernel", compiled.append)
    arrange(fusing.Fusion, "search", number=signal.SIGINT)
    with handling(signal.default_int_handler, signal.SIGINT), enabled(tune=600):
        with pytest.raises(KeyboardInterrupt):
            training("cpu")
        assert not compiled
        training("cpu")
    assert compiled


def test_all_that_waited_run_in_order_though_they_raise(arrange):
    seen = []

    def handler(number, frame):
        seen.append(number)
        raise Stop

    arrange(*TRACING, number=signal.SIGUSR2)
    arrange(recording, "_assemble")
    with enabled(), handling(handler), handling(handler, signal.SIGUSR2), pytest.raises(Stop):
        training("cpu")
    assert seen == [signal.SIGUSR2, NUMBER] and not signals.waiting


def test_the_script_sees_its_own_handlers_and_frames(arrange):
    frames = []

    def handler(number, frame):
        frames.append((number, frame.f_code.co_name))

    arrange(*TRACING)
    with handling(stop), handling(stop, signal.SIGUSR2), enabled():
        assert signal.getsignal(signal.SIGUSR2) is stop
        assert signal.signal(NUMBER, handler) is stop and signal.getsignal(NUMBER) is handler
        training("cpu")
        assert signal.signal(NUMBER, signal.SIG_IGN) is handler
        assert signal.getsignal(NUMBER) is signal.SIG_IGN
    assert frames == [(NUMBER, "train")]


def test_disabling_gives_python_the_handlers_back():
    with handling(stop):
        with enabled():
            signal.signal(NUMBER, print)
        assert signal.getsignal(NUMBER) is print


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda: signal.signal(NUMBER, stop), "sets a signal handler"),
        (lambda: signal.getsignal(NUMBER), "looks up a signal handler"),
    ],
)
def test_a_call_that_uses_handlers_runs_as_written(use, reason):
    with handling(stop):
        compare(lambda device: train(Net(lambda _, x: (use(), x)[1]), device), "cpu")
    assert (entry("Net").replayed, entry("Net").reason) == (0, reason)


def test_a_native_handler_from_before_torch_still_comes_first(tmp_path):
    script = """
        import faulthandler, signal, sys
        signal.signal(signal.SIGUSR1, lambda number, frame: print("the script's", flush=True))
        faulthandler.register(signal.SIGUSR1, sys.stdout, all_threads=False, chain=True)
        import torch
        signal.raise_signal(signal.SIGUSR1)
    """
    launching.write(tmp_path, "s.py", script)
    lines = launching.run(tmp_path, "s.py").stdout.splitlines()
    assert lines[0].startswith("Stack") and lines[-1] == "the script's"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_inherit_a_waiting_signal():
    def fork():
        signal.raise_signal(NUMBER)
        assert signals.waiting
        if not (child := os.fork()):
            os._exit(len(signals.waiting))
        return os.waitpid(child, 0)[1]

    count, handler = counter()
    with enabled(), handling(handler):
        assert signals.held(fork) == 0
    assert count == 1
