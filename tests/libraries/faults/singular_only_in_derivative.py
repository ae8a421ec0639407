"""The root is found, but the Jacobian there is singular, so the derivative's solve fails."""

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx

EXPECTED = {"phase": "backward", "iteration": None, "reason": "matrix that is singular in float32"}


def balance(x, total):
    return jnp.array([x[0] + x[1] - total, 2 * (x[0] + x[1] - total)])


def loss(total):
    solver = optx.Newton(1e-5, 1e-5, linear_solver=lx.SVD())
    start, adjoint = jnp.zeros(2), optx.ImplicitAdjoint(lx.LU())
    return optx.root_find(balance, solver, start, total, adjoint=adjoint).value[0]  # <- origin


def build():
    return jax.grad(loss), (jnp.float32(3.0),)
