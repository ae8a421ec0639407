"""A mass balance in logarithms. One species dominates both sums, so the Jacobian is singular.
After patrick-kidger/optimistix#75."""

import jax
import jax.numpy as jnp
import optimistix as optx

EXPECTED = {"phase": "forward", "reason": "singular"}


def balance(log_amounts, totals):
    counts = jnp.array([[1.0, 2.0], [1.0, 1.0]])
    return jax.nn.logsumexp(log_amounts, b=counts, axis=1) - totals


def equilibrium(guess, totals):
    return optx.root_find(balance, optx.Newton(1e-5, 1e-5), guess, totals).value  # <- origin


def build():
    return equilibrium, (jnp.array([60.0, -60.0]), jnp.array([3.0, 2.5]))
