"""Graphs to draw."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import toolkit
from toolkit._source import Frame
from toolkit.graph import Body, Graph
from toolkit.graph._ir import new_node


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(16)(nn.LayerNorm()(x)))
        return x + nn.Dense(8)(hidden)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8, name="embed")(x)
        for _ in range(6):
            x = Block()(x)
        return nn.Dense(3, name="head")(x)


@functools.cache
def training_step():
    model, optimizer = Model(), optax.adam(1e-3)

    def loss_of(params, x):
        return jnp.square(model.apply({"params": params}, x)).mean()

    def step(params, moments, x):
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, loss

    x = jax.ShapeDtypeStruct((4, 5), jnp.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    return toolkit.trace(step, params, jax.eval_shape(optimizer.init, params), x)


def control(x, w):
    def step(carry, row):
        h = jnp.tanh(carry @ w + row)
        return h, h.sum()

    last, sums = jax.lax.scan(step, x, jnp.ones((5, 4)))
    q, r = jnp.linalg.qr(w)
    z = jax.lax.cond(sums[0] > 0, jnp.sin, lambda a: -a, last)
    spare = r * 0.25
    end = jax.lax.while_loop(lambda a: a.sum() < 9, lambda a: a + 1, z @ q)
    return end, spare


@functools.cache
def control_flow():
    return toolkit.trace(control, jnp.ones(4), jnp.eye(4))


def by_hand(rows):
    """A graph from rows of a name, the positions of the nodes it reads, and further fields."""
    aval, nodes = jax.core.ShapedArray((2,), jnp.float32), []
    for name, reads, fields in rows:
        inputs = [nodes[i].outputs[0] for i in reads]
        fields = {"op": "add", "stack": (Frame("<made up>", 1, "f"),), **fields}
        nodes.append(new_node(inputs=inputs, avals=[aval], name=name, **fields))
    return Graph(Body((), tuple(nodes), nodes[-1].outputs), None, None)
