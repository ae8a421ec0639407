"""A proportion of exactly 0 is observed under a Beta."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density

EXPECTED = {"phase": "forward", "iteration": None, "reason": "`share[1]` is 0"}


def model(share):
    a = numpyro.sample("a", dist.Gamma(2.0, 1.0))
    numpyro.sample("share", dist.Beta(a, 8.0), obs=share)  # <- origin


def density(a, share):
    return log_density(model, (share,), {}, {"a": a})[0]


def build():
    return density, (jnp.float32(2.0), jnp.array([0.1, 0.0, 0.3]))
