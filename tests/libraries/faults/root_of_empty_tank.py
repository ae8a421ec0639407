"""The field is NaN outside its domain, steps are rejected until max_steps."""

import diffrax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "reason": "root of a negative number"}


def field(t, y, k):
    return -k * jnp.sqrt(y - 0.5) - 1.0  # <- origin


def drain(k):
    control = diffrax.PIDController(1e-4, 1e-6)
    options = dict(stepsize_controller=control, max_steps=200)
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 3.0, 0.1, 1.0, k, **options).ys


def build():
    return drain, (jnp.float32(1.0),)
