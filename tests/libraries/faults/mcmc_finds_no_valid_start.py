"""A model's gradient is NaN everywhere, because one dose is 0 and is raised to a latent power below
1 after scaling. numpyro says only that it cannot find valid initial parameters."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import initialize_model

EXPECTED = {
    "phase": "backward",
    "iteration": None,
    "reason": "`pow` has an infinite derivative at (0,",
}


def model(dose, response):
    potency = numpyro.sample("potency", dist.LogNormal(0.0, 1.0))
    shape = numpyro.sample("shape", dist.Beta(2.0, 2.0))
    effect = (dose * potency) ** shape  # <- origin
    numpyro.sample("response", dist.Normal(effect, 0.1), obs=response)


def start(key, dose, response):
    return initialize_model(key, model, model_args=(dose, response)).param_info


def build():
    return start, (jax.random.key(0), jnp.array([0.0, 1.0, 2.0]), jnp.array([0.0, 1.0, 1.4]))
