"""Flax NNX: an nnx.jit training loop with metrics."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Model(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 8, rngs=rngs)
        self.bn = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.linear_out = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        hidden = nnx.relu(self.dropout(self.bn(self.linear(x))))
        return self.linear_out(hidden)


@nnx.jit
def train_step(model, optimizer, metrics, x, y):
    def loss_fn(model):
        logits = model(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits

    (loss, logits), grads = nnx.value_and_grad(loss_fn, has_aux=True)(model)
    metrics.update(loss=loss, logits=logits, labels=y)
    optimizer.update(model, grads)
    return loss


def run():
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
    metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))
    x, y = jax.random.normal(jax.random.key(1), (12, 4)), jnp.arange(12) % 3
    for _ in range(20):
        loss = train_step(model, optimizer, metrics, x, y)
    return {"loss": loss, "metrics": metrics.compute(), "kernel": model.linear.kernel[...]}
