"""blackjax's SGLD moves a mixture's precision with no constraint. The noise takes it below zero,
and its square root spoils the next gradient."""

import blackjax
import jax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "iteration": 4, "reason": "root of a negative number"}


def log_prior(theta):
    return -0.5 * jnp.sum(theta["centres"] ** 2) - jnp.sum(theta["precisions"])


def log_likelihood(theta, point):
    scales = 1 / jnp.sqrt(theta["precisions"])  # <- origin
    return jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(point, theta["centres"], scales))


def sample(theta, points, key):
    sgld = blackjax.sgld(blackjax.sgmcmc.gradients.grad_estimator(log_prior, log_likelihood, 4))

    def step(theta, key):
        theta = sgld.step(key, theta, points, 0.02)
        return theta, theta["precisions"]

    return jax.lax.scan(step, theta, jax.random.split(key, 30))[1]


def build():
    theta = {"centres": jnp.array([-1.0, 1.0]), "precisions": jnp.ones(2)}
    return sample, (theta, jnp.array([-3.0, -1.0, 2.0, 4.0]), jax.random.key(0))
