"""More programs for lazy mode, in the form of `workloads`: each returns `(step, state)`."""

import jax
import jax.numpy as jnp
import numpy as np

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
