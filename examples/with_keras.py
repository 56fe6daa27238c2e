"""A small residual network, under Keras 3's `fit` on torch."""

import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
import shared
from keras import layers


def build(blocks, width):
    inputs = keras.Input((32, 32, 3))
    x = layers.Conv2D(width, 3, 2, "same")(inputs)
    for _ in range(blocks):
        branch = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.Add()([x, layers.Conv2D(width, 3, padding="same")(branch)])
    x = layers.Dropout(0.1)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(inputs, layers.Dense(10)(x))


def main():
    options = shared.parse(__doc__)
    blocks, width, batch = (2, 4, 8) if options.tiny else (8, 32, 64)
    keras.utils.set_random_seed(0)
    images, labels = shared.images(options.steps * batch).tensors
    model, stopwatch = build(blocks, width), shared.Stopwatch(options.steps)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    timing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: stopwatch())
    x, y = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.numpy()
    model.fit(x, y, batch, verbose=2, callbacks=[timing], validation_data=(x[:256], y[:256]))
    stopwatch.finish(model, options)


if __name__ == "__main__":
    main()
