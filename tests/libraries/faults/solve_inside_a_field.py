"""A geodesic starts at the pole, where its metric is singular, and neither solver throws. After
patrick-kidger/lineax#77."""

import diffrax
import jax.numpy as jnp
import lineax as lx

EXPECTED = {"phase": "forward", "reason": "singular"}


def velocity(t, angles, momentum):
    metric = lx.MatrixLinearOperator(jnp.diag(jnp.array([1.0, jnp.sin(angles[0]) ** 2])))
    return lx.linear_solve(metric, momentum, throw=False).value  # <- origin


def travel(angles, momentum):
    problem = diffrax.ODETerm(velocity), diffrax.Euler(), 0.0, 1.0, 0.25, angles, momentum
    return diffrax.diffeqsolve(*problem, throw=False).ys


def build():
    return travel, (jnp.zeros(2), jnp.array([1.0, 0.5]))
