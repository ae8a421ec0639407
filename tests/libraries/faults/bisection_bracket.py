"""The interval does not hold the root."""

import jax.numpy as jnp
import optimistix as optx

EXPECTED = {"phase": "forward", "iteration": None, "reason": "`upper_val` is -19"}


def gap(x, target):
    return x**3 - target


def invert(target):
    solver, bracket = optx.Bisection(1e-5, 1e-5), dict(lower=0.0, upper=2.0)
    return optx.root_find(gap, solver, 1.0, target, options=bracket).value  # <- origin


def build():
    return invert, (jnp.float32(27.0),)
