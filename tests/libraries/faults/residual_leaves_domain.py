"""Gauss-Newton steps to where the residual is NaN."""

import jax.numpy as jnp
import optimistix as optx

EXPECTED = {"phase": "forward", "iteration": 1, "reason": "logarithm of a negative number"}


def residual(p, data):
    t, y = data
    return jnp.log(p[0] + t) - y  # <- origin


def fit(start, t, y):
    return optx.least_squares(residual, optx.GaussNewton(1e-5, 1e-5), start, (t, y)).value


def build():
    t = jnp.array([0.0, 1.0, 2.0])
    return fit, (jnp.array([20.0]), t, jnp.log(0.1 + t))
