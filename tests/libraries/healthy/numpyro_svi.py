"""NumPyro: a regression by SVI with an automatic guide, and Predictive."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal


def model(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    noise = numpyro.sample("noise", dist.Exponential(1))
    mean = slope * x
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def run():
    x = jnp.linspace(-1, 1, 20)
    y = 2 * x + 0.1 * jax.random.normal(jax.random.key(1), (20,))
    guide = AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    result = svi.run(jax.random.key(0), 100, x, y)
    draws = Predictive(model, guide=guide, params=result.params, num_samples=5)(
        jax.random.key(2), x
    )
    return {"params": result.params, "losses": result.losses, "draws": draws}
