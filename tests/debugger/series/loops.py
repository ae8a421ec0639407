"""A small run with scanned layers, short batches and validation, and what plain JAX makes of it."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

import toolkit

STEPS, LAYERS, RATE = 12, 3, 0.1


def start():
    w = np.random.default_rng(0).normal(size=(LAYERS, 4, 4))
    return {"w": jnp.asarray(w, jnp.float32), "head": jnp.full((4, 2), 0.5)}


def batch(i, rows=None):
    x = np.random.default_rng(i).normal(size=(rows or (3 if i % 4 == 3 else 5), 4))
    return x.astype(np.float32), x[:, :2].astype(np.float32)


def model(params, x):
    def layer(carry, w):
        h = jax.nn.relu(carry @ w)
        return carry + h / 4, None

    out = jax.lax.scan(layer, x, params["w"])[0] @ params["head"]
    return out


def update(params, x, y):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((model(p, x) - y) ** 2))(params)
    return jax.tree.map(lambda p, g: p - RATE * g, params, grads), loss


@jax.jit
def evaluate(params, x, y):
    loss = jnp.mean(abs(model(params, x) - y))
    return loss


def train(step, is_tested=False):
    with toolkit.lazy():
        params = start()
        for i in range(STEPS):
            x, y = batch(i)
            params, loss = step(params, x, y)
            if i % 4 == 3:
                val = np.mean([evaluate(params, *batch(100 + 4 * k)) for k in range(2)])
        tested = evaluate(params, *batch(200)) if is_tested else val
    assert np.isfinite(tested)
    return loss


def _by_hand(params, x, y, nudges):
    hs = []
    for w, nudge in zip(params["w"], nudges):
        hs.append(jnp.maximum(x @ w, 0) + nudge)
        x = x + hs[-1] / 4
    out = x @ params["head"]
    return jnp.mean((out - y) ** 2), (out, jnp.stack(hs))


@functools.cache
def _plain():
    found, params = collections.defaultdict(list), start()
    differentiate = jax.jit(jax.value_and_grad(_by_hand, (0, 3), has_aux=True))
    for i in range(STEPS):
        x, y = batch(i)
        (loss, (out, h)), (grads, dh) = differentiate(params, x, y, np.zeros((LAYERS, *x.shape)))
        values = {"loss": loss, "out": out, "h": h, "h_gradient": dh, **params}
        for name, value in (values | {f"{k}_gradient": g for k, g in grads.items()}).items():
            found[name].append(np.asarray(value))
        params = {name: p - RATE * grads[name] for name, p in params.items()}
        if i % 4 == 3:
            pairs = [batch(100 + 4 * k) for k in range(2)]
            outs = [
                differentiate(params, *pair, np.zeros((LAYERS, 5, 4)))[0][1][0] for pair in pairs
            ]
            found["val_out"].append(np.array(outs))
            found["val"].append([np.abs(out - y).mean() for out, (_, y) in zip(outs, pairs)])
    return found


def expected(name):
    return _plain()[name]
