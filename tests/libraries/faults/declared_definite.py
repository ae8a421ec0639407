"""An operator is declared positive definite, and is not."""

import jax.numpy as jnp
import lineax as lx

EXPECTED = {"phase": "forward", "iteration": None, "reason": "run from -2 to 4"}


def step(hessian, slope):
    operator = lx.MatrixLinearOperator(hessian, lx.positive_semidefinite_tag)
    return lx.linear_solve(operator, slope, lx.Cholesky()).value  # <- origin


def build():
    return step, (jnp.array([[1.0, 3.0], [3.0, 1.0]]), jnp.ones(2))
