"""Replicas of Keras 3 models."""

import keras
import torch
from replaying import on_each_device
from spreading import compare, in_each_mode, on_replicas, sequential, spread, train
from torch import nn

pytestmark = on_each_device


def build(*middle):
    keras.utils.set_random_seed(0)
    inputs = hidden = keras.Input((4,))
    for layer in (keras.layers.Dense(6, "tanh"), *middle):
        hidden = layer(hidden)
    return keras.Model(inputs, keras.layers.Dense(2)(hidden))


def training_call(wrapper, x, step):
    return wrapper(x, training=True).square().mean()


@in_each_mode
def test_same_results(device, mode):
    def scenario(wrap, device):
        with keras.device(device):
            losses, model = train(wrap(build()), device, call=training_call)
            return losses, [weight.value.detach() for weight in model.weights]

    compare(scenario, device, mode, tolerance=1e-5, dtype=torch.float32)


def test_each_replica_uses_its_own_weights(device):
    seen = []

    class Telling(keras.layers.Dense):
        def call(self, x):
            seen.append(self.kernel.value.data_ptr())
            return super().call(x)

    with keras.device(device), spread(device):
        layer = Telling(3)
        wrapper = on_replicas(device)(build(layer))
        train(wrapper, device, [8] * 3)
    assert len(set(seen[-4:])) == 4 and seen[-4] == layer.kernel.value.data_ptr()
    assert isinstance(layer.kernel.value, nn.Parameter)


def test_only_the_first_replicas_statistics_last(device):
    with keras.device(device), spread(device):
        models = [build(keras.layers.BatchNormalization()) for _ in range(2)]
        wrapper = on_replicas(device)(models[0])
        for _ in range(8):
            x = torch.randn(8, 4).to(device)
            wrapper(x, training=True)
            models[1](x[:2], training=True)
    for ours, expected in zip(*(model.weights for model in models), strict=True):
        torch.testing.assert_close(ours.value, expected.value)


def test_replicas_draw_different_dropout_masks(device):
    def scenario(wrap, device):
        with keras.device(device):
            wrapper = wrap(build(keras.layers.Dropout(0.5)))
            return [wrapper(torch.ones(8, 4).to(device), training=True) for _ in range(6)]

    options = {"share": 0, "tolerance": 1e-5, "dtype": torch.float32}
    outputs = compare(scenario, device, reference=sequential.DataParallel, **options)
    assert not torch.equal(outputs[-1][:2], outputs[-1][2:4])
