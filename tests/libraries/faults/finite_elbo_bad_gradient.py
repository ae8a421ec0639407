"""A kernel takes the distance of each point to itself. The ELBO is finite, and the parameters turn
NaN. After pyro-ppl/numpyro#956."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO

EXPECTED = {"phase": "backward", "iteration": 0, "reason": "infinite derivative at 0"}


def model(x, y):
    scaled = x / numpyro.param("length", 1.0, constraint=dist.constraints.positive)
    distance = jnp.sqrt((scaled[:, None] - scaled) ** 2)  # <- origin
    kernel = jnp.exp(-distance) + 0.1 * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(0.0, kernel), obs=y)


def fit(x, y):
    svi = SVI(model, lambda *_: None, numpyro.optim.Adam(0.1), Trace_ELBO())
    start = svi.init(jax.random.key(0), x, y)
    state, _ = jax.lax.scan(lambda state, _: svi.update(state, x, y), start, length=3)
    return svi.get_params(state)


def build():
    return fit, (jnp.array([0.0, 1.0, 2.5]), jnp.array([0.3, -0.2, 0.9]))
