"""One sequence is all padding, and is averaged under its mask. After keras-team/keras#18159."""

import jax.numpy as jnp
import keras

EXPECTED = {"phase": "forward", "iteration": None, "reason": "divides zero by zero"}


def build():
    embed = keras.layers.Embedding(5, 2, mask_zero=True)
    model = keras.Sequential([embed, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
    model.build((None, 3))

    def predict(tokens):
        return model(tokens)  # <- origin

    return predict, (jnp.array([[1, 2, 0], [0, 0, 0]]),)
