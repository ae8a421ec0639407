"""Whole programs, as people write them in a notebook. None has a barrier, or knows of toolkit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .programs import gated_loss


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def _jitted_training(width, depth, steps, read_every, donate=False):
    layers = [layer for _ in range(depth) for layer in (nn.Dense(width), nn.relu)]
    rng, model = np.random.default_rng(0), nn.Sequential([*layers, nn.Dense(4)])
    data, labels = rng.normal(size=(4096, 16)).astype(np.float32), rng.integers(4, size=4096)
    params, optimizer = jax.jit(model.init)(jax.random.key(0), data[:32]), optax.adam(1e-3)
    state, losses = (params, jax.jit(optimizer.init)(params)), []

    def loss_of(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    def step(state, x, y):
        loss, grads = jax.value_and_grad(loss_of)(state[0], x, y)
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    step = jax.jit(step, donate_argnums=0 if donate else ())
    for i in range(steps):
        rows = slice(i * 32 % 4096, i * 32 % 4096 + 32)
        state, loss = step(state, data[rows], labels[rows])
        if i % read_every == 0:
            losses.append(float(loss))
    return np.array(losses[:20])


def small_jitted_step():
    return _jitted_training(64, 2, 20_000, 100)


def donating_many_arrays():
    """About 150 arrays of state, and a loss that is read at every step."""
    return _jitted_training(32, 24, 4_000, 1, donate=True)


def agent_and_environment():
    """A jitted policy, a key split and a NumPy environment, in turns."""
    weights, key, seen = normal(4, 2), jax.random.key(0), np.zeros(4, np.float32)
    act = jax.jit(lambda w, seen, key: jax.random.categorical(key, jnp.tanh(seen) @ w))
    for _ in range(15_000):
        key, own = jax.random.split(key)
        seen = 0.9 * np.roll(seen, 1) + np.float32(0.1) * (2 * int(act(weights, seen, own)) - 1)
    return seen


def tiny_jitted_calls():
    """An oscillator, integrated by a jitted function of a few microseconds."""
    advance = jax.jit(lambda x, v: (x + 0.01 * (v - 0.01 * x), v - 0.01 * x))
    x, v = jnp.ones(8), jnp.zeros(8)
    for _ in range(100_000):
        x, v = advance(x, v)
    return x


def tridiagonal_solve():
    n = 200
    a, b, d = jnp.full(n, -1.0), jnp.full(n, 4.0), jnp.linspace(0, 1, n)
    for i in range(1, n):
        m = a[i] / b[i - 1]
        b = b.at[i].add(-m * a[i - 1])
        d = d.at[i].add(-m * d[i - 1])
    x = d / b
    for i in range(n - 2, -1, -1):
        x = x.at[i].set((d[i] - a[i] * x[i + 1]) / b[i])
    return x


def q_learning():
    """A table of values for a corridor, with actions that Python reads."""
    rng, q, state = np.random.default_rng(0), jnp.zeros((12, 2)), 0
    for _ in range(600):
        action = int(rng.integers(2)) if rng.random() < 0.5 else int(jnp.argmax(q[state]))
        after = max(state + 2 * action - 1, 0)
        target = float(after == 11) + 0.9 * jnp.max(q[after])
        q = q.at[state, action].add(0.5 * (target - q[state, action]))
        state = after % 11
    return q


def time_warping():
    a, b = normal(18), normal(18, seed=1)
    cost = jnp.full((19, 19), jnp.inf).at[0, 0].set(0)
    for i in range(1, 19):
        for j in range(1, 19):
            best = jnp.minimum(jnp.minimum(cost[i - 1, j], cost[i, j - 1]), cost[i - 1, j - 1])
            cost = cost.at[i, j].set(jnp.abs(a[i - 1] - b[j - 1]) + best)
    return cost[-1, -1]


def exploring():
    """One-off lines, each of which is looked at."""
    x, seen = normal(500, 20), []
    for _ in range(3):  # The cells are run again.
        z = (x - x.mean(0)) / x.std(0)
        seen.append(float(z.max()))
        values, vectors = jnp.linalg.eigh(z.T @ z / len(z))
        seen.append(float(values[-1] / values.sum()))
        for k in (2, 3, 5, 8):
            rebuilt = z @ vectors[:, -k:] @ vectors[:, -k:].T
            seen.append(float(jnp.mean((z - rebuilt) ** 2)))
        seen.append(float(jnp.median(jnp.abs(z)) + jnp.sum(z > 2)))
    return np.array(seen)


def growing_sequence():
    """Greedy decoding with no cache, so that every step has new shapes."""
    table, tokens = normal(50, 32), [1]
    for _ in range(25):
        x = table[jnp.array(tokens)]
        weights = jax.nn.softmax(x @ x.T / 6 + jnp.triu(jnp.full((len(tokens),) * 2, -1e9), 1))
        tokens.append(int(jnp.argmin((weights @ x)[-1] @ table.T)))
    return np.array(tokens)


def every_seventh():
    """A long loop with an extra operation on every seventh turn."""
    x = normal(32)
    for i in range(30_000):
        x = jnp.tanh(x * 1.01 + 0.1)
        if i % 7 == 0:
            x = x - 0.2
    return x


def kalman_filter():
    move, seen = jnp.array([[1.0, 0.1], [0, 1]]), normal(300, 1)
    look, mean, spread, means = jnp.array([[1.0, 0]]), jnp.zeros(2), jnp.eye(2), []
    for t in range(300):
        mean, spread = move @ mean, move @ spread @ move.T + 0.01 * jnp.eye(2)
        gain = spread @ look.T @ jnp.linalg.inv(look @ spread @ look.T + 0.5)
        mean, spread = mean + gain @ (seen[t] - look @ mean), spread - gain @ look @ spread
        means.append(mean)
    return jnp.stack(means[-20:])


def metropolis():
    """Python decides whether to accept each proposal."""
    key, x, total = jax.random.key(0), jnp.zeros(3), jnp.zeros(3)
    for _ in range(1500):
        key, first, second = jax.random.split(key, 3)
        proposed = x + 0.5 * jax.random.normal(first, (3,))
        if jnp.log(jax.random.uniform(second)) < 0.5 * (x @ x - proposed @ proposed):
            x = proposed
        total += x
    return total / 1500


def k_means():
    points = normal(2000, 8)
    centres = points[:6]
    for _ in range(30):
        nearest = jnp.argmin(((points[:, None] - centres) ** 2).sum(-1), axis=1)
        centres = jnp.stack([points.mean(0, where=(nearest == k)[:, None]) for k in range(6)])
    return centres


def mapped_recurrence():
    """An un-jitted gradient through `vmap` and a Python loop."""
    params = {"w": 0.1 * normal(8, 32), "u": 0.1 * normal(32, 32, seed=1)}
    loss = gated_loss(normal(6, 16, 8, seed=2))
    for _ in range(120):
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))
    return params["u"]


def newton():
    """Logistic regression by un-jitted Hessians."""
    x, w = normal(200, 6), jnp.zeros(6)
    y = x @ normal(6, seed=1) + normal(200, seed=2) > 0

    def loss(w):
        return jnp.mean(jnp.logaddexp(0, x @ w) - y * (x @ w)) + 0.01 * w @ w

    for _ in range(60):
        w -= 0.2 * jnp.linalg.solve(jax.hessian(loss)(w), jax.grad(loss)(w))
    return w


ALL = (
    *(small_jitted_step, donating_many_arrays, agent_and_environment, tiny_jitted_calls),
    *(tridiagonal_solve, q_learning, time_warping, exploring, growing_sequence, every_seventh),
    *(kalman_filter, metropolis, k_means, mapped_recurrence, newton),
)
