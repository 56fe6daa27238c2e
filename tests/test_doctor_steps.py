"""The doctor finds steps, batches and phases in loops that it has never been told about."""

import threading

import numpy as np
import pytest
import torch
from observing import learner, phases, watched
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def batches(kind, count, size=6):
    data = torch.randn(count * size, 4)
    if kind == "list":
        return [(each,) for each in data.split(size)]
    return DataLoader(TensorDataset(data), size, num_workers=int(kind == "workers"))


def update(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


@pytest.fixture(params=["list", "loader"])
def source(request):
    return request.param


@pytest.mark.parametrize("kind", ["list", "loader", "workers"])
def test_epochs_of_a_plain_loop(kind):
    def script():
        (model, optimizer), data = learner(), batches(kind, 10)
        for _ in range(3):
            for (x,) in data:
                update(model, optimizer, x)

    assert phases(script) == [("training", 30, 6)]


def test_micro_batches_make_one_step(source):
    def script():
        model, optimizer = learner()
        for number, (x,) in enumerate(batches(source, 60), start=1):
            model(x).sum().backward()
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert phases(script) == [("training", 20, 18)]


def test_a_gans_two_updates_make_one_step(source):
    def script():
        (generator, for_generator), (critic, for_critic) = learner(), learner()
        for (real,) in batches(source, 20):
            fake = generator(torch.randn_like(real))
            for_critic.zero_grad()
            (critic(fake.detach()).mean() - critic(real).mean()).backward()
            for_critic.step()
            for_generator.zero_grad()
            critic(fake).mean().neg().backward()
            for_generator.step()

    assert phases(script) == [("training", 20, 6)]


def test_a_recurrent_cell_is_not_a_step_for_each_call(source):
    def script():
        cell = nn.GRUCell(4, 4)
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        for (x,) in batches(source, 15):
            state = None
            for _ in range(30):
                state = cell(x, state)
            state.sum().backward()
            optimizer.step()

    assert phases(script) == [("training", 15, 6)]


def test_a_closure_that_is_called_many_times(source):
    def script():
        model, optimizer = learner(optimizer=torch.optim.LBFGS)
        for (x,) in batches(source, 10):

            def closure(x=x):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)

    ((kind, steps, _),) = phases(script)
    assert (kind, steps) == ("training", 10)


def test_a_step_that_was_wrapped_before_the_watching_began():
    class Manual(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.01 * weight.grad

    model, optimizer = learner(optimizer=lambda weights, lr: Manual(weights, {}))
    Manual.step = torch.compiler.disable(Manual.step)  # as `torch.compile` does to LBFGS's

    def script():
        for (x,) in batches("list", 30):
            model(x).sum().backward()
            optimizer.step()

    assert phases(script) == [("training", 30, 6)]


def test_weights_that_are_updated_by_hand(source):
    def script():
        model = nn.Linear(4, 1)
        for (x,) in batches(source, 12):
            model(x).sum().backward()
            model.weight.data -= 0.01 * model.weight.grad

    assert phases(script) == [("training", 12, 6)]


def test_a_model_that_is_no_module():
    def script():
        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for _ in range(12):
            (weight * torch.randn(4)).sum().backward()
            optimizer.step()

    assert phases(script) == [("training", 12, 0)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_inference_alone(source, mode):
    def script():
        model = nn.Linear(4, 1).eval()
        with mode():
            for (x,) in batches(source, 25):
                model(x)

    assert phases(script) == [("inference", 25, 6)]


def test_validation_is_a_phase_of_its_own(source):
    def script():
        model, optimizer = learner()
        for _ in range(3):
            for (x,) in batches(source, 10):
                update(model.train(), optimizer, x)
            with torch.no_grad():
                for (x,) in batches(source, 4, size=20):
                    model.eval()(x)

    assert phases(script) == [("training", 30, 6), ("inference", 12, 20)]


def test_a_new_resolution_is_a_phase_and_a_short_last_batch_is_not():
    def script():
        model = nn.Conv2d(3, 2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for side, size in ((4, 16), (8, 8)):
            for _ in range(2):
                for x in torch.randn(10 * size - 3, 3, side, side).split(size):
                    update(model, optimizer, x)

    found = {(each.name, each.steps, each.batch) for each in watched(script).verdict.phases}
    assert found == {("training at 3x4x4", 20, 16), ("training at 3x8x8", 20, 8)}


def test_lengths_that_vary_stay_one_phase():
    def script():
        model, optimizer = learner()
        for length in np.random.default_rng(0).integers(1, 30, 80):
            update(model, optimizer, torch.randn(6, length, 4))

    assert phases(script) == [("training", 80, 6)]


def test_the_batch_is_found_when_the_sequence_comes_first():
    def script():
        model = nn.LSTM(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(10):
            model(torch.randn(35, 6, 4))[0].sum().backward()
            optimizer.step()

    assert phases(script) == [("training", 10, 6)]


class Tagger(nn.Module):
    def __init__(self, transposes):
        super().__init__()
        self.embedding, self.cell, self.transposes = nn.Embedding(9, 4), nn.GRU(4, 4), transposes

    def forward(self, words):
        return self.cell(self.embedding(words.T if self.transposes else words))[0]


@pytest.mark.parametrize("form", ["one module", "two modules", "transposing"])
def test_the_batch_is_found_when_an_embedding_precedes_the_recurrence(form):
    def script():
        model = Tagger(form == "transposing")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(12):
            words = torch.randint(9, (6, 35) if form == "transposing" else (35, 6))
            (model.forward if form == "two modules" else model)(words).sum().backward()
            optimizer.step()

    assert phases(script) == [("training", 12, 6)]


def test_a_lone_samples_features_are_no_batch():
    def script():
        model, optimizer = learner()
        for _ in range(10):
            sum(model(torch.randn(4)).sum() for _ in range(3)).backward()
            optimizer.step()

    assert phases(script) == [("training", 10, 0)]


def test_two_loaders_on_one_line_are_told_apart():
    def script():
        model, optimizer = learner()
        for (x,), (u,) in zip(batches("loader", 12), batches("loader", 12, 18), strict=True):
            update(model, optimizer, torch.cat([x, u]))

    (phase,) = watched(script).run.ranks[0].phases
    assert (phase.steps, phase.batch, phase.steps_per_epoch) == (12, 6, 12)


def test_batches_sorted_by_length_stay_one_phase():
    def script():
        model, optimizer = learner()
        for _ in range(2):
            for step in range(40):
                update(model, optimizer, torch.randn(6, 10 + step // 8, 4))

    assert phases(script) == [("training", 80, 6)]


def test_a_stream_of_dictionaries():
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"name": "a", "x": torch.randn(4)} for _ in range(60))

    def script():
        model, optimizer = learner()
        for batch in DataLoader(Stream(), 5):
            update(model, optimizer, batch["x"])

    assert phases(script) == [("training", 12, 5)]


def test_training_on_another_thread():
    def train():
        model, optimizer = learner()
        for (x,) in batches("list", 12):
            update(model, optimizer, x)

    def script():
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()

    assert phases(script) == [("training", 12, 6)]


def test_a_trial_call_before_training_is_start_up():
    def script():
        model = nn.Linear(4, 1)
        model(torch.randn(2, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for (x,) in batches("loader", 12):
            update(model, optimizer, x)

    assert phases(script) == [("training", 12, 6)]


def test_an_epochs_length_comes_from_the_loader():
    def script():
        model, optimizer = learner()
        for (x,) in batches("loader", 500):
            update(model, optimizer, x)

    (phase,) = watched(script, steps=10).verdict.phases
    assert 10 <= phase.steady_steps <= phase.steps < 40
    assert phase.epoch_s == pytest.approx(500 * phase.step_ms / 1000)
    assert phase.samples_per_s == pytest.approx(6000 / phase.step_ms)


def test_a_checkpoint_after_validation_is_a_cost_of_training(tmp_path):
    def script():
        model, optimizer = learner()
        for _ in range(8):
            for (x,) in batches("loader", 5):
                update(model.train(), optimizer, x)
            with torch.no_grad():
                for (x,) in batches("loader", 3):
                    model.eval()(x)
            torch.save(model, tmp_path / "model.pt")

    saves = [
        any(cost.activity == "checkpoint" for cost in phase.costs)
        for phase in watched(script).run.ranks[0].phases
    ]
    assert saves == [True, False]


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_each_batch_is_one_wait(micro_batches):
    def script():
        (model, optimizer), data = learner(), batches("loader", 12)
        for _ in range(6):
            for number, (x,) in enumerate(data, start=1):
                model(x).sum().backward()
                if number % micro_batches == 0:
                    optimizer.step()

    (phase,) = watched(script).run.ranks[0].phases
    waits = sum(cost.calls for cost in phase.costs if cost.activity == "input")
    assert waits / phase.steady_steps == pytest.approx(micro_batches, abs=0.1)
