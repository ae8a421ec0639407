"""More programs for lazy mode, in the form of `workloads`: each returns `(step, state)`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .workloads import _random


def _diffusion(laplacian):
    def step(u):
        for _ in range(5):
            u = u + 0.1 * laplacian(u) + 0.01 * u * (1 - u * u)
        return u

    return step, _random(1024, 1024)


def stencil_pads():
    """Diffusion that pads the grid, and slices the neighbours out of that."""

    def laplacian(u):
        p = jnp.pad(u, 1)
        return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u

    return _diffusion(laplacian)


def stencil_slices():
    """Diffusion that updates the inside of the grid from four slices."""

    def laplacian(u):
        inside = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
        return jnp.zeros_like(u).at[1:-1, 1:-1].set(inside)

    return _diffusion(laplacian)


def stencil_convolution():
    """Diffusion as a convolution."""
    kernel = jnp.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])
    return _diffusion(lambda u: jax.scipy.signal.convolve2d(u, kernel, mode="same"))


def recurrent():
    """Thirty steps of a small recurrent cell, as a Python loop."""
    w, u, xs = _random(128, 128), _random(32, 128, seed=1), _random(30, 16, 32, seed=2)

    def step(h):
        for x in xs:
            h = jnp.tanh(h @ w + x @ u)
        return h

    return step, _random(16, 128)


def _descend(loss):
    return lambda params: jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))


def gated_loss(xs):
    """The loss of a gated cell, which takes each of `xs` under its own `vmap`."""

    def cell(params, h, x):
        gate = jax.nn.sigmoid(x @ params["w"])
        return gate * h + (1 - gate) * jax.nn.softplus(h @ params["u"] + x @ params["w"])

    def loss(params):
        h = jnp.zeros((16, 32))
        for x in xs:
            h = jax.vmap(cell, (None, 0, 0))(params, h, x)
        return jnp.mean((h - 0.3) ** 2)

    return loss


def mapped_cell():
    """The gradient of six steps of that cell."""
    loss = gated_loss(_random(6, 16, 8))
    return _descend(loss), {"w": _random(8, 32, seed=1), "u": _random(32, 32, seed=2)}


def mapped_gru():
    """An Adam step of an Equinox GRU, which `vmap` runs over sequences of ten."""
    keys, optimizer = jax.random.split(jax.random.key(0)), optax.adam(1e-3)
    model = eqx.nn.GRUCell(8, 32, key=keys[0]), eqx.nn.Linear(32, 1, key=keys[1])
    xs, ys = _random(16, 10, 8), _random(16, 1, seed=1)

    def predict(model, sequence):
        h = jnp.zeros(32)
        for t in range(10):
            h = model[0](sequence[t], h)
        return model[1](h)

    def loss(model):
        return jnp.mean((jax.vmap(predict, (None, 0))(model, xs) - ys) ** 2)

    def step(state):
        updates, moments = optimizer.update(eqx.filter_grad(loss)(state[0]), state[1])
        return eqx.apply_updates(state[0], updates), moments

    return step, (model, optimizer.init(model))


def newton():
    """A step of Newton's method for logistic regression, with `jax.hessian`."""
    x, y = _random(100, 5), (_random(100, seed=1) > 0) * 1.0

    def loss(w):
        z = x @ w
        return jnp.mean(jnp.logaddexp(0, z) - y * z) + 0.01 * jnp.sum(w**2)

    return lambda w: w - 0.1 * jnp.linalg.solve(jax.hessian(loss)(w), jax.grad(loss)(w)), _random(5)


def curvature_fit():
    """Fitting a network's second derivative: `grad` of `vmap` of `grad` of `grad`."""
    xs = jnp.linspace(0, 1, 32)

    def u(params, x):
        return jnp.tanh(jnp.tanh(x * params[0]) @ params[1]) @ params[2]

    def loss(params):
        curvature = jax.vmap(jax.grad(jax.grad(u, 1), 1), (None, 0))(params, xs)
        return jnp.mean((curvature + jnp.sin(xs)) ** 2)

    return _descend(loss), [_random(16), _random(16, 16, seed=1), _random(16, seed=2)]


def decoding():
    """One token of a small attention model. Python reads the token, so `jit` cannot take it."""
    table, layers = _random(512, 128), [_random(4, 128, 128, seed=i) for i in range(4)]
    layers = [tuple(layer) for layer in layers]

    def step(state):
        token, position, caches = state
        h, updated = table[token], []
        for (query, value, up, down), cache in zip(layers, caches):
            cache = cache.at[position].set(h @ value)
            h = h + jax.nn.softmax(cache @ (h @ query)) @ cache
            h = h + jnp.tanh(h @ up) @ down
            updated.append(cache)
        return int(jnp.argmax(table @ h)), (position + 1) % 64, updated

    return step, (0, 0, [jnp.zeros((64, 128)) for _ in layers])


def read_each():
    """Python reads a value after every operation."""

    def step(x):
        for _ in range(25):
            float(x := x * 1.01)
            float(x := jnp.tanh(x))
        return x

    return step, jnp.float32(0.5)


def never_repeats():
    """A hundred operations that are drawn at random on each step."""
    rng = np.random.default_rng(0)
    choices = jnp.sin, jnp.tanh, lambda x: x * 1.01, lambda x: x + 0.1

    def step(x):
        for choice in rng.integers(len(choices), size=100).tolist():
            x = choices[choice](x)
        return x

    return step, _random(64)
