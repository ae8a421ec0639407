"""A Poisson regression with an identity link is fitted by numpyro's SVI.run. After some good steps
one rate is negative, and the loss is NaN from then on."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value

EXPECTED = {"phase": "forward", "iteration": 5, "reason": "the site `counts`"}


def model(dose, counts):
    slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
    rate = 4.0 + slope * dose
    numpyro.sample("counts", dist.Poisson(rate), obs=counts)  # <- origin


def fit(key, dose, counts):
    guide = autoguide.AutoDelta(model, init_loc_fn=init_to_value(values={"slope": 0.0}))
    svi = SVI(model, guide, numpyro.optim.Adam(0.3), Trace_ELBO())
    result = svi.run(key, 20, dose, counts, progress_bar=False)
    return result.params, result.losses


def build():
    return fit, (jax.random.key(0), jnp.array([1.0, 2.0, 2.5, 3.0]), jnp.array([0, 0, 0, 1]))
