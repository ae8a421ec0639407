"""A metric turns NaN during `fit` at a batch with no foreground, and the loss stays finite. After
keras-team/keras#20568."""

import keras
import numpy as np

EXPECTED = {"phase": "forward", "iteration": None, "reason": "divides zero by zero"}
EXPECTED["sure"] = False  # Keras gives back Python's numbers.


def overlap(truth, predicted):
    predicted = keras.ops.cast(predicted > 0.9, "float32")
    both = keras.ops.sum(truth * predicted)
    return both / (keras.ops.sum(truth + predicted) - both)  # <- origin


def build():
    layer = keras.layers.Dense(2, "sigmoid", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile("sgd", "binary_crossentropy", metrics=[overlap])

    def train(images, masks):
        return model.fit(images, masks, batch_size=2, shuffle=False, verbose=0).history

    masks = np.float32([[1, 0], [0, 1], [0, 0], [0, 0], [1, 1], [1, 0]])
    return train, (np.ones((6, 2), np.float32), masks)
