"""Small training runs with one planted fault each, and healthy ones.

A run is a function that trains and returns its losses. The labels are model-labelled.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import toolkit


@dataclasses.dataclass
class Planted:
    train: Callable
    cause: str
    steps: range  # In which the cause lies.
    tensor: str  # A part of its name.
    examples: tuple | None = None
    words: str = ""

    def faults_in(self, found):
        """How a diagnosis differs from the label."""
        if found is None:
            return ["nothing was found"]
        checks = {
            f"cause {found.cause}": found.cause == self.cause,
            f"step {found.step}": found.step in self.steps,
            f"tensor {found.tensor}": self.tensor in found.tensor,
            f"examples {found.examples}": self.examples in (None, found.examples),
            f"reason {found.reason}": self.words in found.reason,
        }
        return [wrong for wrong, is_right in checks.items() if not is_right]


FAULTS, HEALTHY = {}, {}


def fault(cause, step, tensor, examples=None, words=""):
    steps = step if isinstance(step, range) else range(step, step + 1)

    def add(train):
        FAULTS[train.__name__] = Planted(train, cause, steps, tensor, examples, words)
        return train

    return add


def healthy(train):
    HEALTHY[train.__name__] = train
    return train


def run_of(train):
    with toolkit.lazy():
        result = train()
    return toolkit.history(result)


def dense(sizes, seed=0):
    rng = np.random.default_rng(seed)
    shapes = itertools.pairwise(sizes)
    return [
        {"w": jnp.asarray(rng.normal(size=s) / s[0] ** 0.5, "float32"), "b": jnp.zeros(s[1])}
        for s in shapes
    ]


def mlp(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def blobs(steps, size=32, seed=0, spread=1.0):
    """Batches of points around four centres."""
    centres, rng = np.random.default_rng(99).normal(size=(4, 8)), np.random.default_rng(seed)
    for _ in range(steps):
        y = rng.integers(0, 4, size).astype(np.int32)
        yield (centres[y] + spread * 0.6 * rng.normal(size=(size, 8))).astype(np.float32), y


def lines(steps, size=32, seed=0, noise=0.1):
    """Batches for a regression."""
    w, rng = np.random.default_rng(99).normal(size=8), np.random.default_rng(seed)
    for _ in range(steps):
        x = rng.normal(size=(size, 8)).astype(np.float32)
        y = x @ w + np.sin(2 * x[:, 0]) + noise * rng.normal(size=size)
        yield x, y.astype(np.float32)


def cross_entropy(params, x, y):
    logits = mlp(params, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def squared_error(params, x, y):
    error = mlp(params, x)[:, 0] - y
    return jnp.mean(error**2)


def spoiled(batches, at, spoil):
    for i, batch in enumerate(batches):
        yield (spoil(*batch) or batch) if i == at else batch


def fit(loss_fn, params, optimizer, batches, between=lambda i, params, state: (params, state)):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, opt_state, x, y):
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    opt_state = optimizer.init(params)
    for i, (x, y) in enumerate(batches):
        params, opt_state = between(i, params, opt_state)
        params, opt_state, loss = train_step(params, opt_state, x, y)
    return loss


def classify(batches, optimizer=None, **options):
    return fit(cross_entropy, dense([8, 16, 4]), optimizer or optax.adam(0.01), batches, **options)


def regress(batches, optimizer=None, **options):
    return fit(squared_error, dense([8, 16, 1]), optimizer or optax.sgd(0.03), batches, **options)


def scanned(loss_fn, params, optimizer, batches):
    @jax.jit
    def train(params, xs, ys):
        def step(carry, batch):
            (params, opt_state), (x, y) = carry, batch
            loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
            updates, opt_state = optimizer.update(grads, opt_state)
            return (optax.apply_updates(params, updates), opt_state), loss

        return jax.lax.scan(step, (params, optimizer.init(params)), (xs, ys))[1]

    return train(params, *map(np.stack, zip(*batches)))


def relabel(x, y, rows=(3, 4, 11, 17, 20, 29)):
    y[list(rows)] = (y[list(rows)] + 2) % 4


@fault("rows", 150, "y", (3, 4, 11, 17, 20, 29), "does not go with")
def wrong_labels():
    return classify(spoiled(blobs(200, spread=0.7), 150, relabel))


@fault("rows", 150, "", (3, 4, 11, 17, 20, 29), "does not go with")
def wrong_labels_in_a_scan():
    batches = spoiled(blobs(200, spread=0.7), 150, relabel)
    return scanned(cross_entropy, dense([8, 16, 4]), optax.adam(0.01), batches)


@fault("rows", 90, "y", words="out of step")
def labels_off_by_a_row():
    return classify(spoiled(blobs(120), 90, lambda x, y: (x, np.roll(y, 1))))


@fault("scale", 150, "x", words="Feature 5 of")
def one_feature_in_other_units():
    def spoil(x, y):
        x[:, 5] *= 100

    return classify(spoiled(blobs(200), 150, spoil))


@fault("scale", 100, "y", words="times the usual size")
def targets_in_other_units():
    return regress(spoiled(lines(140), 100, lambda x, y: (x, y * 12)), optax.adam(0.02))


@fault("rows", 120, "x", (7, 21), "feature 2 of")
def missing_values_as_a_number():
    def spoil(x, y):
        x[[7, 21], 2] = -999

    return regress(spoiled(lines(160), 120, spoil), optax.adam(0.02))


@fault("rows", 130, "x", tuple(range(32)), "empty")
def empty_batch():
    return classify(spoiled(blobs(160), 130, lambda x, y: (0 * x, y)))


@fault("rows", 130, "y", tuple(range(32)), "empty")
def batch_of_padding():
    def masked(params, x, y):
        mask = y > 0
        losses = optax.softmax_cross_entropy_with_integer_labels(mlp(params, x), y)
        return (losses * mask).sum() / jnp.maximum(mask.sum(), 1)

    batches = spoiled(blobs(160, spread=3), 130, lambda x, y: (x, 0 * y))
    return fit(masked, dense([8, 16, 4]), optax.adam(0.01), batches)


@fault("rows", 140, "x", tuple(range(32)), "copies of one example")
def one_example_fills_a_batch():
    def spoil(x, y):
        x[:], y[:] = x[0], y[0]

    def normalised(params, x, y):
        return cross_entropy(params, (x - x.mean(axis=0)) / jnp.sqrt(x.var(axis=0) + 1e-5), y)

    return fit(normalised, dense([8, 16, 4]), optax.adam(0.01), spoiled(blobs(180), 140, spoil))


@fault("repeat", 101, "x", words="over again")
def stuck_loader():
    batches = list(blobs(200, size=16, spread=3))
    batches[100:160] = [batches[100]] * 60
    return classify(batches, optax.adam(0.03))


@fault("setting", 120, "", words="The learning rate")
def schedule_that_jumps():
    schedule = optax.piecewise_constant_schedule(0.003, {120: 200})
    return classify(blobs(160), optax.adam(schedule))


@fault("setting", 100, "", words="The learning rate")
def python_rate_that_jumps():
    params = dense([8, 16, 1])
    for i, (x, y) in enumerate(lines(106)):
        lr = 0.02 if i < 100 else 0.3
        loss, grads = jax.value_and_grad(squared_error)(params, x, y)
        params = jax.tree.map(lambda p, g, lr=lr: p - lr * g, params, grads)
    return loss


@fault("setting", range(100, 400), "", words="rises from")
def warm_up_that_goes_too_far():
    return classify(blobs(400), optax.sgd(lambda i: 0.02 * 1.016**i))


@fault("optimizer", range(200, 1500), "nu", words="has decayed")
def adam_after_convergence():
    optimizer, curvature = optax.adam(0.1, b2=0.99), jnp.array([1.0, 3.0, 10.0])

    def step(carry, _):
        w, state, best = carry  # The best loss so far falls further than Adam's moment does.
        loss, grads = jax.value_and_grad(lambda w: jnp.sum(curvature * w**2))(w)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(w, updates), state, jnp.minimum(best, loss)), loss

    w = jnp.ones(3)
    _, losses = jax.lax.scan(step, (w, optimizer.init(w), 99.0), length=1500)
    return losses[200:].reshape(13, 100).max(axis=1)


@fault("code", 150, "", words="not carried over")
def optimizer_state_lost_on_resuming():
    optimizer = optax.adam(0.1)

    def between(i, params, state):
        return params, optimizer.init(params) if i == 150 else state

    batch = next(lines(1, size=64))
    return regress([batch] * 180, optimizer, between=between)


@fault("code", 100, "", words="is computed")
def pruning_between_steps():
    def between(i, params, state):
        if i == 100:
            params = jax.tree.map(lambda w: jnp.where(jnp.abs(w) < 0.8, 0, w), params)
        return params, state

    return classify(blobs(130), between=between)


@fault("rows", 110, "x", (9,), "moved")
def usual_loss_but_huge_gradient():
    def spoil(x, y):
        x[9, 8] = 3e6

    def with_phase(params, x, y):
        return squared_error(params, x[:, :8], y) + 0.01 * jnp.sin(x[:, 8] * params[1]["b"]).mean()

    batches = ((np.column_stack([x, x[:, 0]]), y) for x, y in lines(130))
    return fit(with_phase, dense([8, 16, 1]), optax.sgd(0.03), spoiled(batches, 110, spoil))


def sequences(steps, size=64, length=12):
    """The label is the commonest token, so attention must take in all of them."""
    rng = np.random.default_rng(0)
    for _ in range(steps):
        y = rng.integers(0, 8, size).astype(np.int32)
        x = np.where(
            rng.random((size, length)) < 0.4, y[:, None], rng.integers(0, 8, (size, length))
        )
        yield x.astype(np.int32), y


def attention(params, x, y):
    h = params["embed"][x]
    q, k = h @ params["wq"], h @ params["wk"]
    scores = jnp.einsum("bqd,bkd->bqk", q, k) / 4
    mixed = jax.nn.softmax(scores) @ h
    out = mixed[:, 0] @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(
        out,
        y,
    ).mean()


def attention_weights():
    shapes = {"embed": (8, 16), "wq": (16, 16), "wk": (16, 16), "head": (16, 8)}
    rng = np.random.default_rng(0)
    return {name: jnp.asarray(0.25 * rng.normal(size=s), "float32") for name, s in shapes.items()}


@fault("growth", range(20, 500), "scores", words="`params/w")
def attention_logits_grow():
    def rate(name):
        return optax.adam(0.02) if name == "rest" else optax.adamw(0.001, weight_decay=-10)

    labels = {"embed": "rest", "wq": "qk", "wk": "qk", "head": "rest"}
    optimizer = optax.multi_transform({name: rate(name) for name in ("qk", "rest")}, labels)
    return fit(attention, attention_weights(), optimizer, sequences(500))


@fault("growth", range(20, 500), "norm", words="collapses")
def normaliser_collapses():
    def loss_fn(params, variance, x, y):
        h = jnp.tanh(x @ params[0]["w"])
        norm = jnp.sqrt(variance)
        return jnp.mean((((h / norm) @ params[1]["w"])[:, 0] - y) ** 2), h.var(axis=0)

    @jax.jit
    def train_step(params, variance, x, y):
        (loss, seen), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, variance, x, y)
        variance = 0.98 * variance + 0.02 * seen * variance  # It should add `0.02 * seen`.
        return (
            jax.tree.map(lambda p, g: p - 0.003 * jnp.clip(g, -20, 20), params, grads),
            variance,
            loss,
        )

    params, variance = dense([8, 16, 1]), jnp.ones(16)
    for x, y in lines(500, size=64):
        params, variance, loss = train_step(params, variance, x, y)
    return loss


@fault("growth", range(100, 400), "h", words="each iteration")
def recurrence_explodes():
    def loss_fn(params, x, y):
        def cell(h, column):
            h = h @ params["recur"] + column[:, None] * params["in"]
            return h, None

        h, _ = jax.lax.scan(cell, jnp.zeros((len(x), 8)), jnp.tile(x, 3).T)
        return jnp.mean((h @ params["out"] - y) ** 2)

    rng = np.random.default_rng(0)
    recur = 0.8 * np.linalg.qr(rng.normal(size=(8, 8)))[0]
    params = {"recur": jnp.asarray(recur, "float32"), "in": jnp.ones(8) / 3, "out": jnp.zeros(8)}
    labels = {"recur": "recur", "in": "rest", "out": "rest"}
    rates = {"recur": optax.add_decayed_weights(0.0015), "rest": optax.adam(0.01)}
    rates["recur"] = optax.chain(
        optax.scale(-1e-6), rates["recur"]
    )  # The decay has the wrong sign.
    return fit(loss_fn, params, optax.multi_transform(rates, labels), lines(400, size=64))


@fault("overshoot", range(60), "", words="overshoot")
def rate_just_too_high():
    x, y = next(lines(1, size=64))
    rate = 1.02 / np.linalg.eigvalsh(x.T @ x / 64).max()
    return fit(
        lambda w, x, y: jnp.mean((x @ w - y) ** 2), jnp.zeros(8), optax.sgd(rate), [(x, y)] * 150
    )


@fault("ascent", range(60), "", words="uphill")
def gradient_with_the_wrong_sign():
    return classify(blobs(100), optax.scale(0.01))


@healthy
def small_batches():
    return classify(blobs(600, size=4, spread=1.5))


@healthy
def warm_up_and_cosine():
    return classify(blobs(400), optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.03, 100, 400)))


@healthy
def nearly_separable():
    return classify(blobs(800, spread=0.8))


def epochs(count, rows, size, data=blobs, **options):
    x, y = next(data(1, rows, **options))
    rng = np.random.default_rng(1)
    for _ in range(count):
        order = rng.permutation(rows)
        yield from ((x[order[i : i + size]], y[order[i : i + size]]) for i in range(0, rows, size))


@healthy
def epochs_with_a_short_last_batch():
    return classify(epochs(20, 32 * 15 + 2, 32, spread=2))


@healthy
def epochs_in_a_fixed_order():
    return regress(list(lines(25)) * 16, optax.adam(0.01))


@healthy
def warm_restarts():
    cycle = {"init_value": 0, "peak_value": 0.01, "warmup_steps": 1, "decay_steps": 100}
    return regress(lines(400, noise=0.3), optax.adam(optax.sgdr_schedule([cycle] * 4)))


@healthy
def rate_that_drops():
    return regress(lines(300), optax.sgd(optax.piecewise_constant_schedule(0.03, {150: 0.1}), 0.5))


@healthy
def full_batch_with_momentum():
    return regress([next(lines(1, size=64))] * 500, optax.sgd(0.01, 0.9))


@healthy
def one_scan():
    return scanned(squared_error, dense([8, 16, 1]), optax.adam(0.01), lines(500, size=8))


@healthy
def negative_log_likelihood():
    def loss_fn(params, x, y):
        mean, log_sd = mlp(params, x).T
        return jnp.mean(log_sd + ((y / 10 - mean) / jnp.exp(log_sd)) ** 2 / 2)

    return fit(loss_fn, dense([8, 16, 2]), optax.adam(0.002), lines(600, size=64, noise=1))


@healthy
def attention_that_learns():
    return fit(attention, attention_weights(), optax.adam(0.01), sequences(400))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.2, deterministic=False)(nn.gelu(nn.Dense(16)(x)))
        return nn.Dense(4)(nn.LayerNorm()(x))


def flax_epochs(batches):
    """Ten epochs of a `TrainState`, with dropout and a validation after each."""

    def loss_fn(params, batch, key):
        logits = Net().apply(params, batch["image"], rngs={"dropout": key})
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["label"], 4)).mean()

    @jax.jit
    def train_step(state, batch, key):
        loss, grads = jax.value_and_grad(loss_fn)(state.params, batch, key)
        return state.apply_gradients(grads=grads), {"loss": loss, "norm": optax.tree.norm(grads)}

    key, held_out = jax.random.key(0), dict(zip(("image", "label"), next(blobs(1, 100, seed=5))))
    params = Net().init(key, held_out["image"])
    state, validate = (
        TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.01)),
        jax.jit(loss_fn),
    )
    for _ in range(10):
        for _ in range(20):
            batch = dict(zip(("image", "label"), next(batches)))
            key, subkey = jax.random.split(key)
            state, metrics = train_step(state, batch, subkey)
        validate(state.params, held_out, key)
    return state, metrics


@healthy
def flax_with_dropout_and_validation():
    return flax_epochs(blobs(200))


@fault("rows", 165, "label", tuple(range(8)))
def flax_with_wrong_labels():
    return flax_epochs(
        spoiled(blobs(200, 64, spread=0.7), 165, functools.partial(relabel, rows=range(8)))
    )
