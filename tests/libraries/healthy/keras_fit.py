"""Keras 3: Sequential, compile, fit, evaluate, predict, and a direct call."""

import keras
import numpy as np


def run():
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 8)).astype("float32"), rng.integers(0, 3, 64)
    model = keras.Sequential(
        [
            keras.Input((8,)),
            keras.layers.Dense(16, activation="relu", name="hidden"),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Dropout(0.1, name="drop"),
            keras.layers.Dense(3, activation="softmax", name="head"),
        ]
    )
    model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x, y, batch_size=16, epochs=3, verbose=0, shuffle=False)
    score = model.evaluate(x, y, verbose=0)
    predicted = model.predict(x[:4], verbose=0)
    return {
        "out": model(x[:4]),
        "kernel": model.layers[0].kernel.value,
        "predicted": predicted,
        "loss": np.array(history.history["loss"]),
        "score": np.array(score),
    }
