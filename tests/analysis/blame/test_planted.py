"""A fault planted in a random program, among harmless masks, is the one that is found."""

import linecache
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit

# Each line maps a finite [4, 4] array to another, and loses no NaN. Some make bad values on the
# way, and throw them away.
HARMLESS = [
    "x = jnp.tanh(x @ w)",
    "x = x.T[::-1] + 0.5",
    "x = jnp.cumsum(x, axis=1) / 4",
    "x = jnp.concatenate([x[2:], x[:2]])",
    "x = x[jnp.array([2, 0, 3, 1])]",
    "x = jnp.sort(x, axis=0)",
    "x = x - x.mean(axis=0, keepdims=True)",
    "x = jax.vmap(lambda row: row * jnp.cos(row).max())(x)",
    "x = jax.checkpoint(jnp.sin)(x)",
    "x = jax.lax.cond(w[0, 0] > 99, lambda v: jnp.log(-abs(v)), jnp.sin, x)",
    "x = jax.lax.scan(lambda c, row: (c / 2 + row, c + row), w[0], x)[1]",
    "x = x + jax.nn.softmax(jnp.where(jnp.tri(4, dtype=bool), w, -jnp.inf))",
    "x = x + jnp.where(w > 0, jnp.log(w), 0)",
    "x = x + jnp.concatenate([jnp.sqrt(-abs(w)), w])[4:]",
    "x = x + jnp.sqrt(w.at[1].set(-1) ** 3).at[:].set(w)",
    "x = x + jnp.exp(w * 1e4).clip(max=1)",
    "x = x + jnp.log(jnp.eye(4)).max(axis=0)",
]
FAULTS = [
    "x = x + jnp.log(1 - 2 * spot)",
    "x = x + (1 - spot) / (1 - spot)",
    "x = x + 0 * jnp.exp(200 * spot)",
    "x = x + jnp.arcsin(2 * spot)",
    "x = x + jnp.take(w[0], (9 * spot).astype(int))",
]


def plant(seed):
    """A program, its arguments, and the line of its fault."""
    rng = random.Random(seed)
    lines = rng.choices(HARMLESS, k=7)
    lines.insert(at := rng.randrange(len(lines) + 1), rng.choice(FAULTS))
    source = "def program(x, w, spot):\n" + "".join(f"    {line}\n" for line in lines)
    source += "    return x.sum()\n"
    file, namespace = f"<planted {seed}>", {"jax": jax, "jnp": jnp}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), namespace)
    x, w = np.random.default_rng(seed).normal(size=(2, 4, 4)).astype(np.float32)
    spot = np.zeros((4, 4), np.float32)
    spot[index := (rng.randrange(4), rng.randrange(4))] = 1
    return namespace["program"], jax.device_put((x, w, spot)), at + 2, index


@pytest.mark.parametrize("seed", range(8))
def test_the_planted_fault_is_found(seed):
    program, (x, w, spot), line, index = plant(seed)
    program = jax.jit(program) if seed % 4 == 0 else program
    found = toolkit.why(program, x, w, spot)
    assert (found.line, found.index, found.phase, found.sure) == (line, index, "forward", True)
    assert toolkit.why(program, x, w, 0 * spot) is None
