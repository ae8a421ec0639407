"""A masked class has the logit -inf and the target 0. After google-deepmind/optax#1786."""

import jax
import jax.numpy as jnp
import optax

EXPECTED = {"phase": "forward", "iteration": None, "reason": "turns an infinity into NaN"}


def distil(logits, allowed, targets):
    log_probs = jax.nn.log_softmax(jnp.where(allowed, logits, -jnp.inf))
    return optax.losses.kl_divergence(log_probs, targets)  # <- origin


def build():
    allowed = jnp.array([True, False, True])
    return distil, (jnp.array([0.5, 1.0, 2.0]), allowed, jnp.array([0.3, 0.0, 0.7]))
