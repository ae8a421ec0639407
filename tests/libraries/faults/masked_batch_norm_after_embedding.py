"""Padding tokens lie outside the vocabulary and are masked in every later nnx layer. The loss is
finite, and the optimizer still writes NaN into the model."""

import jax.numpy as jnp
import optax
from flax import nnx

EXPECTED = {"phase": "forward", "iteration": None, "reason": "`tokens[1, 2]` is 9"}


class Pooler(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)

    def __call__(self, tokens):
        real = (tokens < 5)[..., None]
        vectors = self.embed(tokens)  # <- origin
        normed = self.norm(vectors, mask=real)
        return jnp.max(normed, axis=(1, 2), where=real, initial=-jnp.inf)


def step(model, optimizer, tokens):
    loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(tokens) - 1) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def build():
    model = Pooler(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    return step, (model, optimizer, jnp.array([[0, 1, 2], [3, 4, 9]]))
