"""A stiff system runs out of steps. Nothing is NaN."""

import diffrax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "iteration": None, "reason": "< t1` is true"}


def relax(rate):
    term = diffrax.ODETerm(lambda t, y, k: -k * (y - jnp.cos(t)))
    options = dict(stepsize_controller=diffrax.PIDController(1e-3, 1e-6), max_steps=300)
    problem = term, diffrax.Dopri5(), 0.0, 10.0, 1e-5, 0.0, rate
    return diffrax.diffeqsolve(*problem, **options).ys  # <- origin


def build():
    return relax, (jnp.float32(1e4),)
