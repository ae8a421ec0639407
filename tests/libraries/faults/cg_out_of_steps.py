"""CG gets too few steps for its operator. Nothing is NaN. After patrick-kidger/lineax#26."""

import jax
import jax.numpy as jnp
import lineax as lx

EXPECTED = {"phase": "forward", "reason": "because `norm2 > 1` is true"}


def solve(stiffness, load):
    shape = jax.eval_shape(lambda: load)
    operator = lx.FunctionLinearOperator(
        lambda x: stiffness * x, shape, lx.positive_semidefinite_tag
    )
    return lx.linear_solve(operator, load, lx.CG(1e-6, 1e-6, max_steps=3)).value  # <- origin


def build():
    return solve, (jnp.logspace(0, 3, 12), jnp.ones(12))
