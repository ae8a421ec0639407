"""RMSProp's epsilon is 0 in float16, and one gradient is 0."""

import jax
import jax.numpy as jnp
import optax

EXPECTED = {"phase": "forward", "iteration": None, "reason": "`rsqrt` divides by zero"}


def step(params, x):
    rmsprop = optax.rmsprop(1e-3, eps=jnp.asarray(1e-8, jnp.float16))
    grads = jax.grad(lambda p: jnp.sum(p * x))(params)
    updates, _ = rmsprop.update(grads, rmsprop.init(params), params)  # <- origin
    return optax.apply_updates(params, updates)


def build():
    return step, (jnp.ones(3, jnp.float16), jnp.array([1.0, 0.0, 2.0], jnp.float16))
