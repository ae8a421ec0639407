"""A deep Equinox network is evaluated before any training. Every running variance is still 0, so
each BatchNorm multiplies by 316 until the activations overflow."""

import equinox as eqx
import jax
import jax.numpy as jnp

EXPECTED = {"phase": "forward", "iteration": None, "reason": "(all 0)"}


class Tower(eqx.Module):
    norms: list

    def __init__(self):
        self.norms = [eqx.nn.BatchNorm(3, "batch", mode="ema") for _ in range(18)]

    def __call__(self, x, state):
        for norm in self.norms:
            normed, state = norm(x, state)  # <- origin
            x = x + jax.nn.relu(normed)
        return jax.nn.log_softmax(x)


def build():
    model, state = eqx.nn.make_with_state(Tower)()
    model = eqx.nn.inference_mode(model)
    evaluate = jax.vmap(lambda x: model(x, state), axis_name="batch")
    return evaluate, (jnp.array([[0.5, -1.0, 2.0], [1.0, 0.3, -0.2]]),)
