"""An un-jitted lazy step on a NumPy batch, some of whose uses may be NumPy's own work."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit.errors import ToolkitError, UnavailableError

XS = np.random.default_rng(0).normal(size=(3, 3, 2)).astype("f")
RATE = 0.1


def dense(w, x):
    return nn.Dense(2, use_bias=False).apply({"params": {"kernel": w}}, x)


def last_step(objective):
    with toolkit.lazy():
        w = jnp.eye(2)
        for x, y in zip(XS, -XS):
            old = w
            loss, slope = jax.value_and_grad(objective)(w, x, y)
            w = w - RATE * slope
    return toolkit.history(loss)[2], toolkit.materialize(old)


def with_a_local(w, x, y):
    target = x[::-1]
    return jnp.sum((x @ w - target) ** 2)


@pytest.mark.parametrize(
    "objective",
    [
        lambda w, x, y: jnp.mean((jnp.tanh(x @ w)[:-1] - x[1:]) ** 2),
        lambda w, x, y: jnp.sum(jnp.sin(x[0] @ w) + x @ w),
        lambda w, x, y: jnp.sum(dense(w, x) * (x / 2)),
        lambda w, x, y: jnp.sum((x @ w - x.mean()) ** 2),
        lambda w, x, y: jnp.sum((x @ w - float(x.max())) ** 2),
        lambda w, x, y: jnp.sum(dense(w, x) * dense(w, x)),
        with_a_local,
    ],
)
def test_a_path_through_numpy_is_refused(objective):
    step, _ = last_step(objective)
    with pytest.raises(UnavailableError, match="NumPy"):
        step.gradient("x")
    with pytest.raises(ToolkitError, match="NumPy"):
        step.edit("x", jnp.zeros_like).value("loss")


@pytest.mark.parametrize(
    "objective",
    [
        lambda w, x, y: 0.5 * jnp.mean((jax.nn.gelu(x @ w + jnp.ones(2)) + x - y) ** 2),
        lambda w, x, y: jnp.mean((dense(w, x) - y) ** 2),
    ],
)
def test_labels_beside_the_batch_are_held_fixed(objective):
    step, w = last_step(objective)
    x, y = XS[2], -XS[2]
    np.testing.assert_allclose(step.gradient("x"), jax.grad(objective, 1)(w, x, y), rtol=1e-5)
    edited = step.edit("x", jnp.zeros_like).value("loss")
    np.testing.assert_allclose(edited, objective(w, 0 * x, y), rtol=1e-5)
