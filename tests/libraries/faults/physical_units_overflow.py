"""A system in logarithms is evaluated in physical units, which float32 cannot hold. After
patrick-kidger/diffrax#223."""

import diffrax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "reason": "overflows float32"}


def growth(t, log_mass, inflow):
    grams = 10.0**log_mass  # <- origin
    return (inflow - 0.1 * grams) / grams


def evolve(log_mass, inflow):
    problem = diffrax.ODETerm(growth), diffrax.Bosh3(), 0.0, 1.0, 0.1, log_mass, inflow
    controller = diffrax.PIDController(1e-3, 1e-3)
    return diffrax.diffeqsolve(*problem, stepsize_controller=controller, max_steps=50).ys


def build():
    return evolve, (jnp.array([30.0, 42.0]), jnp.float32(1e30))
