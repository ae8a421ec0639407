"""A preconditioned CG solve converges, but its adjoint solve gets a tiny right-hand side, whose
inner products underflow to 0 and are divided by."""

import jax
import jax.numpy as jnp

EXPECTED = {"phase": "backward", "iteration": 0, "reason": "divides zero by zero"}

STIFFNESS = 1e12 * (2.5 * jnp.eye(6) - jnp.eye(6, k=1) - jnp.eye(6, k=-1))


def compliance(load):
    def jacobi(r):
        return r / jnp.diag(STIFFNESS)

    motion, _ = jax.scipy.sparse.linalg.cg(STIFFNESS, load, M=jacobi, maxiter=20)  # <- origin
    return 1e-14 * jnp.sum(motion)


def build():
    return jax.value_and_grad(compliance), (jnp.linspace(1e9, 2e9, 6),)
