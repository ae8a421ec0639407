"""A ReLU leaves one embedding all 0, and its cosine is taken. After google-deepmind/optax#946."""

import jax
import jax.numpy as jnp
import optax

EXPECTED = {"phase": "forward", "iteration": None, "reason": "divides zero by zero"}


def loss(weights, x, anchors):
    embeddings = jax.nn.relu(x @ weights)
    return -optax.losses.cosine_similarity(embeddings, anchors).mean()  # <- origin


def build():
    x = jnp.array([[1.0, 2.0], [-1.0, -2.0]])
    return jax.value_and_grad(loss), (jnp.ones((2, 3)), x, jnp.ones((2, 3)))
