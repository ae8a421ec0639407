"""A field is NaN on purpose beyond a wall, and the steps shrink to `dtmin` in front of it. After
patrick-kidger/diffrax#290."""

import diffrax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "reason": "chooses NaN on purpose because `y < wall` is false"}


def drift(t, y, wall):
    return jnp.where(y < wall, 1.0, jnp.nan)  # <- origin


def follow(y, wall):
    problem = diffrax.ODETerm(drift), diffrax.Heun(), 0.0, 2.0, 0.1, y, wall
    controller = diffrax.PIDController(1e-3, 1e-3, dtmin=1e-3, force_dtmin=False)
    return diffrax.diffeqsolve(*problem, stepsize_controller=controller).ys


def build():
    return follow, (jnp.float32(0), jnp.float32(1))
