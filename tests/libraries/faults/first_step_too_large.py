"""A fixed step takes a concentration below zero. After patrick-kidger/diffrax#143."""

import diffrax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "iteration": 1, "reason": "root of a negative"}


def reaction(t, amounts, rate):
    flux = rate * jnp.sqrt(amounts[0])  # <- origin
    return jnp.array([-flux, flux])


def simulate(amounts, rate):
    problem = diffrax.ODETerm(reaction), diffrax.Euler(), 0.0, 2.0, 0.5, amounts, rate
    return diffrax.diffeqsolve(*problem, saveat=diffrax.SaveAt(ts=jnp.linspace(0, 2, 5))).ys


def build():
    return simulate, (jnp.array([1.0, 0.0]), jnp.float32(3))
