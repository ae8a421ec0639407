"""GMRES is given a singular system that has no solution. After patrick-kidger/lineax#18."""

import jax.numpy as jnp
import lineax as lx

EXPECTED = {"phase": "forward", "reason": " > 1` is true: `norm"}


def potentials(laplacian, currents):
    operator = lx.MatrixLinearOperator(laplacian)
    return lx.linear_solve(operator, currents, lx.GMRES(1e-6, 1e-6)).value  # <- origin


def build():
    laplacian = jnp.array([[1.0, -1.0, 0.0], [-1.0, 2.0, -1.0], [0.0, -1.0, 1.0]])
    return potentials, (laplacian, jnp.array([1.0, 0.0, 0.5]))
