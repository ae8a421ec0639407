"""A Markov generator over a long time has a norm that needs more squarings than expm allows, so
expm returns NaN on purpose."""

import jax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "iteration": None, "reason": "> 16` is true"}


def occupancy(generator, duration):
    transition = jax.scipy.linalg.expm(generator * duration)  # <- origin
    return jnp.array([1.0, 0.0]) @ transition


def build():
    return occupancy, (jnp.array([[-2.0, 2.0], [1.0, -1.0]]), jnp.float32(1e6))
