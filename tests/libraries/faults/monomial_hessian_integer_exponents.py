"""Polynomial features are built with an array of integer exponents. At a zero input the gradient
is fine, but the Hessian multiplies 0 by 0 ** -1."""

import jax
import jax.numpy as jnp

EXPECTED = {
    "phase": "backward",
    "iteration": None,
    "reason": "formula for a derivative of `pow` fails at (0, 1)",
}


def polynomial(x, coefficients):
    features = x[:, None] ** jnp.arange(3)  # <- origin
    return jnp.sum(features * coefficients)


def build():
    return jax.hessian(polynomial), (jnp.array([2.0, 0.0]), jnp.array([1.0, 2.0, 3.0]))
