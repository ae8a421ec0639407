"""More planted faults and healthy runs, in other styles of code. They join the tables of `runs`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .runs import (
    blobs,
    classify,
    cross_entropy,
    dense,
    fault,
    fit,
    healthy,
    lines,
    mlp,
    regress,
    relabel,
    spoiled,
    squared_error,
)


def equinox_on_a_table(poisoned):
    """The data lies on the device, and each step is given the numbers of its rows."""
    x, y = next(lines(1, size=2000))
    x[1990:] *= 40
    xs, ys, rng = jnp.asarray(x), jnp.asarray(y), np.random.default_rng(0)
    model, optimizer = eqx.nn.MLP(8, "scalar", 16, 1, key=jax.random.key(0)), optax.adam(0.01)

    @eqx.filter_jit
    def make_step(model, opt_state, x, y):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - y) ** 2))(
            model
        )
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(model, updates), opt_state, loss

    opt_state = optimizer.init(eqx.filter(model, eqx.is_array))
    for i in range(160):
        rows = rng.integers(0, 1990, 32)
        if i == poisoned:
            rows[[5, 6]] = 1991, 1995
        model, opt_state, loss = make_step(model, opt_state, xs[rows], ys[rows])
    return loss


@fault("rows", 120, "", (5, 6), "out of range")
def bad_rows_in_a_table_on_the_device():
    return equinox_on_a_table(120)


@healthy
def equinox():
    return equinox_on_a_table(None)


@fault("scale", 120, "x", words="times the usual size")
def data_drawn_inside_a_scan():
    optimizer, w = optax.adam(0.02), jnp.linspace(-1, 1, 8)

    def step(carry, i):
        params, state, key = carry
        key, subkey = jax.random.split(key)
        clean = jax.random.normal(subkey, (32, 8))
        y, x = jnp.tanh(clean @ w), clean * jnp.where(i == 120, 30.0, 1.0)
        loss, grads = jax.value_and_grad(squared_error)(params, x, y)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state, key), loss

    params = dense([8, 16, 1])
    start = params, optimizer.init(params), jax.random.key(0)
    return jax.lax.scan(step, start, jnp.arange(200))[1]


def texts(steps, lengths=(17,)):
    """Tokens that mostly count upward."""
    rng = np.random.default_rng(0)
    for _ in range(steps):
        moves = np.where(rng.random((16, rng.choice(lengths))) < 0.9, 1, 2)
        tokens = ((rng.integers(0, 24, (16, 1)) + moves.cumsum(axis=1)) % 24).astype(np.int32)
        yield tokens, np.ones(tokens.shape, np.float32)


def language_model(batches):
    def loss_fn(params, tokens, mask):
        logits = jnp.tanh(params[0]["w"][tokens[:, :-1]]) @ params[1]["w"]
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits.reshape(-1, 24), tokens[:, 1:].reshape(-1)
        )
        return (losses * mask[:, 1:].reshape(-1)).sum() / mask[:, 1:].sum()

    return fit(loss_fn, dense([24, 16, 24]), optax.adam(0.03), batches)


def garble(tokens, _):
    tokens[[2, 9, 10]] = np.random.default_rng(0).integers(0, 24, (3, tokens.shape[1]))


@fault("rows", 140, "x", (2, 9, 10))
def garbage_documents():
    return language_model(spoiled(texts(170), 140, garble))


@fault("rows", 140, "x", (2, 9, 10))
def garbage_among_many_lengths():
    return language_model(spoiled(texts(170, (9, 17, 25)), 140, garble))


@healthy
def many_lengths():
    return language_model(texts(250, (9, 17, 25)))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(4, (3, 3))(x))
        return nn.Dense(4)(x.reshape(len(x), -1))


@fault("scale", 80, "x", words="times the usual size")
def images_that_were_not_normalised():
    def images():
        for x, y in blobs(100, spread=1.5):
            yield np.tile(1 / (1 + np.exp(-x)), 6).reshape(-1, 4, 4, 3), y

    def loss_fn(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(ConvNet().apply(params, x), y).mean()

    params = ConvNet().init(jax.random.key(0), np.ones((1, 4, 4, 3), np.float32))
    return fit(loss_fn, params, optax.adam(0.02), spoiled(images(), 80, lambda x, y: (x * 255, y)))


@fault("rows", 100, "y", (3, 4, 11, 17, 20, 29))
def wrong_labels_in_micro_batches():
    @jax.jit
    def train_step(params, x, y):
        def add(total, batch):
            pair = jax.value_and_grad(cross_entropy)(params, *batch)
            return jax.tree.map(lambda a, b: a + b / 4, total, pair), None

        zeros = 0.0, jax.tree.map(jnp.zeros_like, params)
        (loss, grads), _ = jax.lax.scan(add, zeros, (x.reshape(4, 8, 8), y.reshape(4, 8)))
        return jax.tree.map(lambda p, g: p - 0.3 * g, params, grads), loss

    params = dense([8, 16, 4])
    for x, y in spoiled(blobs(120, spread=0.7), 100, relabel):
        params, loss = train_step(params, x, y)
    return loss


def with_a_setting(loss_fn, setting, batches):
    optimizer = optax.adam(0.01)

    @jax.jit
    def train_step(params, opt_state, x, y, beta):
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y, beta)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    params = dense([8, 16, 4])
    opt_state = optimizer.init(params)
    for i, (x, y) in enumerate(batches):
        params, opt_state, loss = train_step(params, opt_state, x, y, setting(i))
    return loss


@fault("setting", 90, "", words="`beta` jumps")
def penalty_switched_on():
    def loss_fn(params, x, y, beta):
        return cross_entropy(params, x, y) + beta * jnp.mean(mlp(params, x) ** 2)

    return with_a_setting(loss_fn, lambda i: 0.001 if i < 90 else 0.5, blobs(130))


@fault("setting", range(100, 400), "", words="`beta` falls")
def temperature_annealed_too_far():
    def loss_fn(params, x, y, beta):
        logits = mlp(params, x) / beta
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return with_a_setting(loss_fn, lambda i: 0.98**i, blobs(400, size=64, spread=2))


@fault("setting", 256, "", words="The learning rate")
def step_counter_that_wraps():
    @jax.jit
    def train_step(params, count, x, y):
        rate = 0.2 / (1 + count.astype(jnp.float32)) + 0.001
        loss, grads = jax.value_and_grad(squared_error)(params, x, y)
        moved = jax.tree.map(lambda p, g: p - 3 * rate * jnp.sign(g), params, grads)
        return moved, count + 1, loss

    params, count = dense([8, 16, 1]), jnp.uint8(0)
    for x, y in lines(280, size=128):
        params, count, loss = train_step(params, count, x, y)
    return loss


@fault("code", 100, "params", words="not carried over")
def layer_loaded_from_an_old_checkpoint():
    def between(i, params, state):
        return [params[0], jax.device_get(dense([8, 16, 4]))[1] if i == 100 else params[1]], state

    return classify(blobs(130, spread=0.8), between=between)


@fault("code", 100, "", words="constant")
def rate_as_a_static_argument():
    @functools.partial(jax.jit, static_argnames="rate")
    def train_step(params, x, y, rate):
        loss, grads = jax.value_and_grad(cross_entropy)(params, x, y)
        return jax.tree.map(lambda p, g: p - rate * g, params, grads), loss

    params = dense([8, 16, 4])
    for i, (x, y) in enumerate(blobs(125, spread=1.5)):
        params, loss = train_step(params, x, y, rate=0.1 if i < 100 else 10.0)
    return loss


@fault("optimizer", range(150, 1000), "nu", words="has decayed")
def adam_on_a_memorised_batch():
    return regress([next(lines(1, size=16))] * 1000, optax.adam(0.01, b2=0.99))


@fault("drift", range(150, 300), "y")
def targets_that_drift():
    batches = ((x, y * np.float32(1.02 ** max(i - 150, 0))) for i, (x, y) in enumerate(lines(300)))
    return regress(batches, optax.adam(0.01))


@healthy
def gradients_accumulated_by_optax():
    return classify(blobs(400, size=8), optax.MultiSteps(optax.adam(0.02), 4))


@healthy
def large_noisy_steps():
    return classify(blobs(500, size=16, spread=2), optax.sgd(0.1, 0.9))
