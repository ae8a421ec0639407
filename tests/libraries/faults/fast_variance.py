"""E[x^2] - E[x]^2 rounds below zero in a batch norm. Haiku's still computes it so."""

import haiku as hk
import jax

EXPECTED = {"phase": "forward", "iteration": None, "reason": "root of a negative number"}


def net(x):
    return hk.BatchNorm(True, True, 0.9)(x, is_training=True)  # <- origin


model = hk.transform_with_state(net)


def build():
    x = 1000.0 + 0.01 * jax.random.normal(jax.random.key(0), (16, 8))
    params, state = model.init(jax.random.key(1), x)
    return (lambda params, state, x: model.apply(params, state, None, x)[0]), (params, state, x)
