"""SAM normalises a gradient that a hinge loss has made 0. After google-deepmind/optax#1743."""

import jax
import jax.numpy as jnp
import optax

EXPECTED = {"phase": "forward", "iteration": None, "reason": "divides zero by zero"}


def step(weights, x, labels):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    optimizer = optax.contrib.sam(optax.sgd(0.1), ascent)
    grads = jax.grad(lambda w: optax.hinge_loss(x @ w, labels).mean())(weights)
    updates, _ = optimizer.update(grads, optimizer.init(weights), weights)  # <- origin
    return optax.apply_updates(weights, updates)


def build():
    return step, (jnp.array([3.0, -3.0]), jnp.eye(2), jnp.array([1.0, -1.0]))
