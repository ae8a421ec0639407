"""A steady state is sought from a flat region. The first Newton step is huge, and the rate law's
exp overflows at the second."""

import jax.numpy as jnp
import optimistix as optx

EXPECTED = {"phase": "forward", "iteration": 1, "reason": "`exp` overflows"}


def net_rate(level, supply):
    production = jnp.exp(supply - level)  # <- origin
    return production - 1.0


def steady_state(start, supply):
    solver = optx.Newton(rtol=1e-5, atol=1e-5)
    return optx.root_find(net_rate, solver, start, supply).value


def build():
    return steady_state, (jnp.array([0.5, 7.0]), jnp.array([0.0, 1.0]))
