"""A control has NaN in it, and its gradient is NaN."""

import diffrax
import jax
import jax.numpy as jnp

EXPECTED = {"phase": "input", "iteration": None, "reason": "`xs[3, 0]` is NaN"}


def solve(scale, ts, xs):
    path = diffrax.LinearInterpolation(ts, xs)
    term = diffrax.ControlTerm(lambda t, y, s: s * jnp.ones((1, 1)), path)
    return diffrax.diffeqsolve(
        term, diffrax.Euler(), 0.0, 3.0, 0.5, jnp.zeros(1), scale, max_steps=8
    ).ys.sum()


def build():
    return jax.grad(solve), (
        jnp.float32(1),
        jnp.arange(5.0),
        jnp.array([[0.0], [1.0], [2.0], [jnp.nan], [jnp.nan]]),
    )
