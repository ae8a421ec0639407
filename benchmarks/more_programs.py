"""More whole programs, from other fields and in other styles than those of `whole_programs`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from .whole_programs import normal

try:
    from flax import nnx
except ImportError:  # Some releases of Flax and JAX do not go together.
    nnx = None


def conjugate_gradients():
    """It reads the residual at each turn, to know when to stop."""
    a = normal(200, 200)
    a, solutions = a @ a.T + jnp.eye(200), []
    for seed in range(12):
        r = p = normal(200, seed=seed)
        x, size = jnp.zeros(200), r @ r
        for _ in range(400):
            alpha = size / (p @ (ap := a @ p))
            x, r = x + alpha * p, r - alpha * ap
            size, before = r @ r, size
            if jnp.sqrt(size) < 1e-4:
                break
            p = r + size / before * p
        solutions.append(x)
    return jnp.stack(solutions)


def runge_kutta():
    def slope(state):
        prey, hunters = state
        return jnp.array([1.5 * prey - prey * hunters, prey * hunters - 3 * hunters])

    state, path, dt = jnp.array([4.0, 2.0]), [], 0.002
    for _ in range(600):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + dt * k3))
        path.append(state)
    return np.array(path)


def particle_filter():
    key, particles, means = jax.random.key(0), normal(500), []
    for observed in np.sin(np.arange(400) / 20):
        key, noise, pick = jax.random.split(key, 3)
        particles = 0.95 * particles + 0.3 * jax.random.normal(noise, (500,))
        weights = jax.nn.softmax(jax.scipy.stats.norm.logpdf(observed, particles, 0.5))
        means.append(float(weights @ particles))
        if 1 / jnp.sum(weights**2) < 450:
            particles = jax.random.choice(pick, particles, (500,), p=weights)
    return np.array(means[:3])


def viterbi():
    moves, emits = jax.nn.log_softmax(normal(6, 6)), jax.nn.log_softmax(normal(6, 9, seed=1))
    best, pointers = jnp.zeros(6), []
    for symbol in np.random.default_rng(0).integers(9, size=1200):
        scores = best[:, None] + moves
        pointers.append(scores.argmax(0))
        best = scores.max(0) + emits[:, symbol]
    path = [int(best.argmax())]
    for pointer in reversed(pointers):
        path.append(int(pointer[path[-1]]))
    return np.array(path[:20])


def gaussian_elimination():
    """Each turn has new shapes."""
    a = jnp.concatenate([normal(12, 12), normal(12, 1, seed=1)], axis=1)
    for k in range(11):
        pivot = k + int(jnp.argmax(jnp.abs(a[k:, k])))
        a = a.at[jnp.array([k, pivot])].set(a[jnp.array([pivot, k])])
        a = a.at[k + 1 :].add(-jnp.outer(a[k + 1 :, k] / a[k, k], a[k]))
    return a


def line_search():
    """Un-jitted gradients, with a step size that Python finds by backtracking."""

    def valley(x):
        return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    x = jnp.zeros(10)
    for _ in range(150):
        (value, slope), size = jax.value_and_grad(valley)(x), 0.1
        while valley(x - size * slope) > value - 0.3 * size * slope @ slope:
            size /= 2
        x = x - size * slope
    return valley(x).round(1)


def epochs_with_validation():
    """A jitted `TrainState` step, on batches that are gathered on the device."""
    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(1)])
    x, key = normal(4100, 32), jax.random.key(0)
    y = jnp.sin(x[:, :1])
    state = TrainState.create(apply_fn=model.apply, params=model.init(key, x), tx=optax.adam(1e-3))

    def loss_of(params, x, y):
        return jnp.mean((model.apply(params, x) - y) ** 2)

    @jax.jit
    def step(state, x, y):
        loss, grads = jax.value_and_grad(loss_of)(state.params, x, y)
        return state.apply_gradients(grads=grads), loss

    scores = []
    for epoch in range(25):
        order, losses = jax.random.permutation(jax.random.fold_in(key, epoch), 4000), []
        for start in range(0, 4000, 64):
            rows = order[start : start + 64]
            state, loss = step(state, x[rows], y[rows])
            losses.append(loss)
        scores.append((np.mean(losses), float(loss_of(state.params, x[4000:], y[4000:]))))
    return np.array(scores[:2])


def equinox_with_keys():
    """`filter_jit`, with a key that is split and a batch that is drawn outside it."""
    key, optimizer = jax.random.key(0), optax.adamw(1e-3)
    model = eqx.nn.MLP(8, 1, 64, 2, key=key)
    moments, total = optimizer.init(eqx.filter(model, eqx.is_array)), 0.0

    @eqx.filter_jit
    def step(model, moments, x):
        loss, grads = eqx.filter_value_and_grad(
            lambda model: jnp.mean((jax.vmap(model)(x)[:, 0] - x.prod(1)) ** 2)
        )(model)
        updates, moments = optimizer.update(grads, moments, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), moments, loss

    for _ in range(3000):
        key, own = jax.random.split(key)
        model, moments, loss = step(model, moments, jax.random.uniform(own, (128, 8)))
        total += loss
    return total / 3000


def jitted_gradient_only():
    """The gradient is jitted, and the optimizer is not."""
    x, optimizer = normal(256, 16), optax.adam(1e-2)
    params = [(0.3 * normal(16, 16, seed=i), jnp.zeros(16)) for i in range(4)]
    moments = optimizer.init(params)

    @jax.jit
    @jax.grad
    def gradient(params):
        out = functools.reduce(lambda h, layer: jnp.tanh(h @ layer[0] + layer[1]), params, x)
        return jnp.mean((out - x / 3) ** 2)

    for _ in range(300):
        updates, moments = optimizer.update(gradient(params), moments)
        params = optax.apply_updates(params, updates)
    return params[0][1].round(1)


def cached_decoding():
    """A jitted step that donates its cache, and a token that Python reads."""
    table, cache, token, text = normal(300, 64), jnp.zeros((512, 64)), 1, []

    @functools.partial(jax.jit, donate_argnums=0)
    def decode(cache, token, at):
        cache = cache.at[at].set(table[token])
        weights = jax.nn.softmax(cache @ table[token] / 8, where=jnp.arange(512) <= at)
        return cache, table @ jnp.sin(weights @ cache + at)

    for at in range(6000):
        cache, logits = decode(cache, token, at % 512)
        text.append(token := int(jnp.argmax(logits)))
    return np.array(text[:20])


def scans_in_a_loop():
    """An un-jitted `scan` for each chunk of a signal, with the same body."""

    def smooth(level, x):
        return 0.9 * level + 0.1 * x, level

    level, peaks = jnp.zeros(4), []
    for chunk in np.random.default_rng(0).normal(size=(2000, 50, 4)).astype(np.float32):
        level, levels = jax.lax.scan(smooth, level, chunk)
        peaks.append(levels.max())
    return np.array(peaks)


def mixture_by_em():
    points = jnp.concatenate([normal(400, 2) + 3, normal(600, 2, seed=1)])
    means, spreads, shares = normal(3, 2, seed=2), [jnp.eye(2)] * 3, jnp.ones(3) / 3
    density = jax.scipy.stats.multivariate_normal.logpdf
    for _ in range(60):
        logs = jnp.stack([density(points, m, s) for m, s in zip(means, spreads)], axis=1)
        belongs = jax.nn.softmax(logs + jnp.log(shares))
        shares, means = belongs.mean(0), belongs.T @ points / belongs.sum(0)[:, None]
        spreads = [jnp.cov(points.T, aweights=weights) for weights in belongs.T]
    return shares


def game_of_life():
    """Each frame is read, as for an animation."""
    board, counts = (normal(64, 64) > 0.5).astype(jnp.int32), []
    for _ in range(500):
        around = sum(jnp.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
        board = jnp.where((around == 3) | ((around == 4) & (board == 1)), 1, 0)
        counts.append(np.asarray(board).sum())
    return np.array(counts)


def preprocessing():
    """NumPy images of a few sizes go to the device, through a few operations, and back."""
    rng, brightness = np.random.default_rng(0), []
    for i in range(1500):
        image = jnp.asarray(rng.integers(256, size=(32 + 8 * (i % 3), 48, 3), dtype=np.uint8))
        image = jax.image.resize(image.astype(jnp.float32) / 255, (24, 24, 3), "linear")
        brightness.append(np.asarray(image[:, ::-1] if i % 2 else image).mean())
    return np.array(brightness)


def scalar_sweep():
    """`jnp` as a calculator: each result goes straight back to Python."""
    return np.array([float(jnp.exp(-jnp.sqrt(x)) * jnp.cos(x)) for x in np.linspace(0, 9, 8000)])


def adjoint_by_vjp():
    """`jax.vjp` and `jax.jvp` by hand, for the largest singular value of a Jacobian."""
    w, x, v = normal(30, 30) / 5, normal(30, seed=1), normal(30, seed=2)

    def net(x):
        return jnp.tanh(w @ jnp.tanh(w @ x + 0.1))

    for _ in range(300):
        (v,) = jax.vjp(net, x)[1](jax.jvp(net, (x,), (v,))[1])
        v = v / jnp.linalg.norm(v)
    return v


def replay_buffer():
    """Rows are written one at a time, and a jitted function learns from a sample now and then."""
    rng, rows, w = np.random.default_rng(0), jnp.zeros((1000, 8)), jnp.zeros(8)
    learn = jax.jit(lambda w, batch: w - 0.05 * batch.T @ (batch @ w - batch[:, 0]) / 32)
    for i in range(2500):
        rows = rows.at[i % 1000].set(rng.normal(size=8))
        if i > 50 and i % 4 == 0:
            w = learn(w, rows[rng.integers(min(i, 1000), size=32)])
    return w


def large_arrays_once():
    """A few operations on 64 MB, each line run once."""
    x = jax.random.normal(jax.random.key(0), (4096, 4096))
    z = (x - x.mean(0)) / x.std(0)
    return jnp.abs(z[:, :512].T @ z[:, :512] / 4096).sum(0)


def _nnx_training(jit, steps):
    rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
    first, last = nnx.Linear(16, 64, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)
    model = nnx.Sequential(first, nnx.BatchNorm(64, rngs=rngs), nnx.relu, last)
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - x[:, :1]) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    return np.array([step(model, optimizer, x) for _ in range(steps)][:20])


def nnx_jitted():
    return _nnx_training(nnx.jit, 1500)


def nnx_unjitted():
    return _nnx_training(lambda step: step, 150)


ALL = (
    *(conjugate_gradients, runge_kutta, particle_filter, viterbi, gaussian_elimination),
    *(line_search, epochs_with_validation, equinox_with_keys, jitted_gradient_only),
    *(cached_decoding, scans_in_a_loop, mixture_by_em, game_of_life, preprocessing),
    *(scalar_sweep, adjoint_by_vjp, replay_buffer, large_arrays_once),
    *((nnx_jitted, nnx_unjitted) if nnx else ()),
)
