"""One observation is outside the support, and MCMC finds no start."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import initialize_model

EXPECTED = {"phase": "forward", "iteration": None, "reason": "`waits[1] > 0` is false"}


def model(waits):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    with numpyro.plate("n", 3):
        numpyro.sample("waits", dist.Exponential(rate), obs=waits)  # <- origin


def start(key, waits):
    return initialize_model(key, model, model_args=(waits,)).param_info


def build():
    return start, (jax.random.key(0), jnp.array([0.5, -0.2, 2.0]))
