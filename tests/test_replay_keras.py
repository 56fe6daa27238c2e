"""Keras 3 models on the torch backend."""

import keras
import numpy as np
import torch
from replaying import STEPS, compare, entry, on_each_device

pytestmark = on_each_device


def build(*middle):
    keras.utils.set_random_seed(0)
    inputs = hidden = keras.Input((4,))
    for layer in (keras.layers.Dense(6, "tanh"), *(make() for make in middle)):
        hidden = layer(hidden)
    return keras.Model(inputs, keras.layers.Dense(2, "sigmoid")(hidden))


def by_hand(*middle, before=lambda model, step: None):
    def scenario(device):
        with keras.device(device):
            model, seen = build(*middle), []
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(STEPS + 6):
                before(model, step)
                seen.append(model(torch.randn(5, 4).to(device), training=True))
                optimizer.zero_grad()
                (seen[-1].square().mean() + sum(model.losses)).backward()
                optimizer.step()
            return seen, [weight.value.detach() for weight in model.weights]

    return scenario


def test_a_hand_written_loop_with_a_layer_frozen_on_the_way(device):
    def freeze(model, step):
        if step == 9:
            model.layers[2].trainable = False

    scenario = by_hand(
        keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.2), before=freeze
    )
    compare(scenario, device, "Functional", dtype=torch.float32)


def test_saving_a_model_costs_no_new_recording(device, tmp_path):
    def save(model, step):
        if step % 2:
            model.save(tmp_path / "model.keras")

    compare(by_hand(before=save), device, "Functional", dtype=torch.float32, share=0.8)


def test_seeded_dropout_and_added_losses_still_happen(device):
    scenario = by_hand(
        lambda: keras.layers.Dropout(0.2, seed=1),
        lambda: keras.layers.Dense(3, activity_regularizer="l2"),
    )
    compare(scenario, device, "Adam", dtype=torch.float32)
    assert entry("Functional").reason


def test_attention(device):
    def attend(hidden):
        hidden = keras.layers.Reshape((3, 2))(hidden)
        return keras.layers.MultiHeadAttention(2, 8)(hidden, hidden)

    compare(by_hand(lambda: attend), device, "Functional", dtype=torch.float32)


def test_batch_norm_in_mixed_precision(device):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        compare(by_hand(keras.layers.BatchNormalization), device, "Functional", dtype=torch.float32)
    finally:
        keras.mixed_precision.set_global_policy("float32")


def test_fit(device):
    def scenario(device):
        with keras.device(device):
            model = build(keras.layers.LayerNormalization)
            model.compile("adam", "binary_crossentropy")
            x = np.random.rand(64, 4).astype("float32")
            history = model.fit(x, x[:, :2] > 0.5, batch_size=8, epochs=3, verbose=0)
            return history.history, [weight.value.detach() for weight in model.weights]

    compare(scenario, device, "Functional", dtype=torch.float32)
