"""A prior's scale is taken from data that has a negative entry."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

EXPECTED = {"phase": "forward", "iteration": None, "reason": "`spread[1]` is -0.3"}


def model(y):
    spread = 0.3 * y
    return numpyro.sample("season", dist.Cauchy(0.0, spread))  # <- origin


def draw(key, y):
    return numpyro.handlers.seed(model, key)(y)


def build():
    return draw, (jax.random.key(0), jnp.array([3.0, -1.0, 2.0]))
