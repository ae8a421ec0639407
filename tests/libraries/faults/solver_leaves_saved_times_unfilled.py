"""An event ends the solve before the last requested times, which diffrax leaves as inf; the loss
reads them all."""

import diffrax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "iteration": None, "reason": "`y < 0.3` is true"}


def misfit(rate, times, measured):
    term = diffrax.ODETerm(lambda t, y, k: -k * y)
    options = dict(saveat=diffrax.SaveAt(ts=times), max_steps=32)
    options["event"] = diffrax.Event(lambda t, y, args, **_: y < 0.3)
    problem = term, diffrax.Heun(), 0.0, 2.0, 0.1, 1.0, rate
    path = diffrax.diffeqsolve(*problem, **options)  # <- origin
    return jnp.mean((path.ys - measured) ** 2)


def build():
    times = jnp.linspace(0.0, 2.0, 5)
    return misfit, (jnp.float32(1.0), times, jnp.exp(-times))
