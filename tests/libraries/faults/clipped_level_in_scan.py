"""A level is clipped to 0 and raised to a latent power, inside scan. MCMC finds no start."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

EXPECTED = {"phase": "backward", "reason": "`pow` has an infinite derivative at (0,"}


def model(y):
    power = numpyro.sample("power", dist.Uniform(0.1, 0.9))
    drift = numpyro.sample("drift", dist.Normal(0, 0.1))

    def move(level, _):
        expected = jnp.maximum(level + drift - 5.0, 0.0)
        noise = expected**power + 0.1  # <- origin
        return expected, (expected, noise)

    _, (mean, noise) = jax.lax.scan(move, y[0], None, 3)
    numpyro.sample("y", dist.Normal(mean, noise), obs=y[1:])


def fit(key, y):
    mcmc = MCMC(NUTS(model), num_warmup=2, num_samples=2, progress_bar=False)
    mcmc.run(key, y)
    return mcmc.get_samples()


def build():
    return fit, (jax.random.key(0), jnp.array([9.0, 4.0, 1.0, 0.5]))
