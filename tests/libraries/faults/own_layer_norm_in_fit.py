"""Fit goes NaN, since a layer takes the standard deviation of a constant row."""

import keras
import numpy as np

EXPECTED = {
    "phase": "backward",
    "iteration": None,
    "reason": "`sqrt` has an infinite derivative at 0",
}


class Norm(keras.layers.Layer):
    def call(self, x):
        spread = keras.ops.std(x, axis=-1, keepdims=True)  # <- origin
        return (x - keras.ops.mean(x, axis=-1, keepdims=True)) / (spread + 1e-6)


def train(model, x, y):
    return model.fit(x, y, batch_size=4, epochs=1, verbose=0, shuffle=False).history["loss"]


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(4, use_bias=False), Norm(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
    x[6] = 0
    return train, (model, x, np.ones(16, "float32"))
