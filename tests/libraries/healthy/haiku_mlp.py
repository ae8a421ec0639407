"""Haiku: transform, init, and SGD without jit."""

import haiku as hk
import jax
import jax.numpy as jnp


def loss_fn(images, labels):
    mlp = hk.Sequential([hk.Linear(16, name="first"), jax.nn.relu, hk.Linear(10, name="last")])
    logits = mlp(hk.dropout(hk.next_rng_key(), 0.1, images))
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10), -1))


def run():
    model, keys = hk.transform(loss_fn), hk.PRNGSequence(42)
    images, labels = jax.random.normal(next(keys), (8, 12)), jnp.arange(8)
    params = model.init(next(keys), images, labels)
    for _ in range(10):
        loss, grads = jax.value_and_grad(model.apply)(params, next(keys), images, labels)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    return {"loss": loss, "params": params}
