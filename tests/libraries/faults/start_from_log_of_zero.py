"""BFGS is started at the logarithm of an empty count. After patrick-kidger/optimistix#197."""

import jax.numpy as jnp
import optimistix as optx

EXPECTED = {"phase": "forward", "iteration": None, "reason": "logarithm of zero"}


def misfit(log_rates, counts):
    return jnp.sum((log_rates - jnp.log1p(counts)) ** 2)


def fit(counts):
    start = jnp.log(counts)  # <- origin
    return optx.minimise(misfit, optx.BFGS(1e-5, 1e-5), start, counts, max_steps=30).value


def build():
    return fit, (jnp.array([3.0, 0.0, 8.0]),)
