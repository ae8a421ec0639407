"""The forward solve is fine, and the checkpointed adjoint meets the slope of a root at 0."""

import diffrax
import jax
import jax.numpy as jnp

EXPECTED = {"phase": "backward", "reason": "`sqrt` has an infinite derivative at 0."}


def field(t, v, drag):
    speed = jnp.sqrt(jnp.sum(v**2))  # <- origin
    return jnp.array([0.0, -9.8]) - drag * speed * v


def loss(drag, v0):
    path = diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Euler(), 0.0, 1.0, 0.1, v0, drag, max_steps=16
    )
    return jnp.sum(path.ys**2)


def build():
    return jax.grad(loss, (0, 1)), (jnp.float32(0.1), jnp.zeros(2))
