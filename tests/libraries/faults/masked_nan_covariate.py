"""Rows that are padded with NaN are masked out of a model's density, but not out of its gradient.
After pyro-ppl/numpyro#871."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO

EXPECTED = {"phase": "input", "iteration": None, "reason": "`dose[2]` is NaN"}


def model(dose, response):
    slope = numpyro.param("slope", 0.5)
    with numpyro.handlers.mask(mask=~jnp.isnan(dose)):
        line = dist.Normal(slope * dose, 1.0, validate_args=False)
        numpyro.sample("response", line, obs=response)


def fit(dose, response):
    svi = SVI(model, lambda *_: None, numpyro.optim.Adam(0.1), Trace_ELBO())
    state, loss = svi.update(svi.init(jax.random.key(0), dose, response), dose, response)
    return loss, svi.get_params(state)


def build():
    return fit, (jnp.array([1.0, 2.0, jnp.nan]), jnp.array([0.4, 1.1, 0.0]))
