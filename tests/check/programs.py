"""Small programs for `check`: faults, each with its rule, and innocent twins of them.

A program returns `(fn, *args)`. In a fault, `# <-` marks the line to blame.
"""

# ruff: noqa: E731, RUF059

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, nn, random

FAULTS, TWINS = {}, {}


def fault(rule, names=None):
    """`names` is what the finding must name, if no line is marked."""

    def add(program):
        FAULTS[program.__name__] = program, rule, names
        return program

    return add


def twin(program):
    TWINS[program.__name__] = program
    return program


def marked_line(program):
    lines, first = inspect.getsourcelines(program)
    return next((first + i for i, line in enumerate(lines) if line.rstrip().endswith("# <-")), None)


def data(*shape, seed=0, scale=1.0, dtype=jnp.float32):
    return jnp.asarray(scale * np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def ints(*values):
    return jnp.array(values, jnp.int32)


KEY = random.key(0)
X, Y, W, LABELS = data(8, 4), data(8), data(4, 3), jnp.arange(8) % 3
MLP = {"w1": data(4, 16, scale=0.5), "b1": jnp.zeros(16), "w2": data(16, 3, scale=0.3)}


def mlp(p, x, activation=nn.relu):
    return activation(x @ p["w1"] + p["b1"]) @ p["w2"]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def sgd(loss):
    def step(params, *batch):
        grads = jax.grad(loss)(params, *batch)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    return step


def optimize(loss, optimizer, steps=4):
    def train(params):
        def step(carry, _):
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]

    return train


# Shapes


@fault("outer-broadcast")
def column_minus_vector():
    def loss(w, x, y):
        error = x @ w - y  # <-
        return jnp.mean(error**2)

    return jax.value_and_grad(loss), data(4, 1), X, Y


@fault("outer-broadcast")
def column_into_a_library_loss():
    def loss(w, x, y):
        logits = x @ w
        return optax.sigmoid_binary_cross_entropy(logits, y).mean()  # <-

    return loss, data(4, 1), X, (Y > 0).astype(float)


@fault("outer-broadcast")
def picked_column_times_advantage():
    def loss(logits, actions, advantage):
        picked = jnp.take_along_axis(nn.log_softmax(logits), actions[:, None], axis=1)
        return -(picked * advantage).sum(-1).mean()  # <-

    return loss, data(8, 3), LABELS, Y


@fault("outer-broadcast")
def targets_made_a_column():
    def loss(w, x, y):
        y = y.reshape(-1, 1)
        return jnp.mean((x @ w - y) ** 2)  # <-

    return loss, data(4), X, Y


@twin
def all_pairs_on_purpose():
    def f(a, b):
        column = a[:, None]
        ranking = nn.relu(1 - (column - b)).mean()
        spread = jnp.mean((a[:, None] - b[None, :]) ** 2)
        return ranking, spread, jnp.outer(a, b).sum(), jnp.exp(-((column - b) ** 2)).mean()

    return f, Y, data(8, seed=1)


@twin
def distances_from_norms():
    def f(x, y):
        norms = jnp.sum(x**2, 1, keepdims=True)
        return jnp.exp(-(norms + jnp.sum(y**2, 1) - 2 * x @ y.T)).mean()

    return f, X, data(8, 4, seed=1)


@twin
def pairs_by_vmap_and_radial_features():
    def f(x, centres, y):
        kernel = jax.vmap(lambda a: jax.vmap(lambda b: (a - b) ** 2)(centres))(y).mean()
        return kernel, jnp.mean((jnp.exp(-((x - centres) ** 2)).sum(1) - y) ** 2)

    return f, data(8, 1), data(8, seed=1), Y


# Randomness


@fault("key-reuse")
def one_key_for_every_leaf():
    def f(leaves, key):
        return [x + random.normal(key, x.shape) for x in leaves]  # <-

    return f, [Y, Y], KEY


@fault("key-reuse")
def one_raw_key_for_time_and_noise():
    def f(x, key):
        t = random.randint(key, (8, 1), 0, 100)
        noise = random.normal(key, x.shape)  # <-
        return x + t * noise

    return f, X, random.PRNGKey(0)


@fault("key-reuse")
def key_never_split_in_a_scan():
    def f(x, key):
        def step(x, _):
            return x + random.normal(random.split(key)[1], x.shape), x  # <-

        return lax.scan(step, x, length=6)

    return f, Y, KEY


@fault("key-shared-by-examples")
def one_key_for_the_whole_vmap():
    def f(x, key):
        def dropout(row):
            return jnp.where(random.bernoulli(key, 0.5, row.shape), row, 0)  # <-

        return jax.vmap(dropout)(x)

    return f, X, KEY


@fault("key-shared-by-examples")
def repeated_keys():
    def f(logits, key):
        keys = jnp.broadcast_to(key, (8,))
        return jax.vmap(lambda k, row: random.categorical(k, row))(keys, logits)  # <-

    return f, X, KEY


@fault("key-every-step")
def key_handed_on_unchanged():
    def step(x, key):
        return x + random.normal(random.split(key)[0], x.shape), key  # <-

    return step, Y, KEY


@twin
def keys_that_are_split():
    def f(x, key):
        def step(carry, i):
            key, new = random.split(carry[1])
            rows = jax.vmap(lambda k: random.normal(k, (4,)))(random.split(new, 8))
            return (carry[0] + rows, key), random.uniform(random.fold_in(first, i))

        first, key = random.split(key)
        return lax.scan(step, (x, key), jnp.arange(5))

    return f, X, KEY


@twin
def shuffled_and_flipped_in_unison():
    def f(x, y, key):
        a, b = random.split(key)
        flip = lambda v: jnp.where(random.bernoulli(b), v[::-1], v)
        return flip(random.permutation(a, x)), flip(random.permutation(a, y))

    return f, X, Y, KEY


@twin
def common_random_numbers():
    def f(theta, key):
        simulate = lambda t: jnp.mean(jnp.exp(t * random.normal(key, (8,))))
        return simulate(theta + 0.01) - simulate(theta - 0.01)

    return f, jnp.float32(1), KEY


@twin
def one_of_two_draws_is_used():
    def f(x, key):
        either = lambda v, k: lax.cond(v > 0, random.normal, random.uniform, k)
        return jax.vmap(either)(x, random.split(key, 8))

    return f, Y, KEY


@twin
def recomputed_dropout():
    def loss(w, x, key):
        layer = jax.checkpoint(lambda h: jnp.tanh(h @ w) * random.bernoulli(key, 0.5, (8, 3)))
        return layer(x).sum()

    return jax.grad(loss), W, X, KEY


@twin
def weights_sampled_once_for_the_batch():
    def f(w, x, key):
        return jax.vmap(lambda row: row @ (w + random.normal(key, w.shape)))(x)

    return f, W, X, KEY


@twin
def key_kept_and_step_folded_in():
    def step(x, key, count):
        return x + random.normal(random.fold_in(key, count), x.shape), key, count + 1

    return step, Y, KEY, jnp.int32(3)


# Indices


@fault("read-out-of-bounds")
def table_too_small():
    def f(table, tokens):
        return table[tokens].sum(-1)  # <-

    return f, X, ints(1, 7, 8, 11)


@fault("read-out-of-bounds")
def label_past_the_logits():
    def f(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)  # <-

    return f, data(8, 3), LABELS + 1


@fault("read-out-of-bounds")
def window_past_the_end_in_one_iteration():
    def f(x, starts):
        def step(total, start):
            return total + lax.dynamic_slice(x, (start,), (3,)).sum(), None  # <-

        return lax.scan(step, 0.0, starts)[0]

    return f, Y, ints(0, 1, 2, 3, 4, 7, 5, 0, 1)


@fault("read-out-of-bounds")
def read_in_a_branch_of_a_while_loop():
    def f(x):
        def step(carry):
            i, total = carry
            return i + 1, total + lax.cond(i == 9, lambda: x[i], lambda: 0.0)  # <-

        return lax.while_loop(lambda carry: carry[0] < 20, step, (0, 0.0))

    return f, Y


@fault("write-out-of-bounds")
def cache_overflows():
    def f(cache, row, position):
        return lax.dynamic_update_slice(cache, row[None], (position, 0))  # <-

    return f, X, data(4), jnp.int32(8)


@fault("write-out-of-bounds")
def buffer_position_never_wraps():
    def f(buffer, values, position):
        return buffer.at[position + jnp.arange(3)].set(values)  # <-

    return f, Y, data(3), jnp.int32(6)


@fault("write-out-of-bounds")
def too_few_segments():
    def f(values, segments):
        return jax.ops.segment_sum(values, segments, num_segments=2)  # <-

    return f, Y, LABELS


@fault("negative-index")
def padding_with_minus_one():
    def f(x, indices, values):
        return x.at[indices].set(values, mode="drop")  # <-

    return f, Y, ints(2, 0, -1, -1), data(4)


@fault("label-out-of-range")
def labels_counted_from_one():
    def f(logits, labels):
        targets = nn.one_hot(labels, 3)  # <-
        return optax.softmax_cross_entropy(logits, targets).mean()

    return f, data(8, 3), LABELS + 1


@fault("cut-short")
def nonzero_with_too_little_room():
    def f(x):
        return x[jnp.nonzero(x > -9, size=5)[0]]  # <-

    return f, Y


@fault("cut-short")
def unique_with_too_little_room():
    def f(x):
        return jnp.unique(x, size=2)  # <-

    return f, LABELS


@fault("cut-short")
def repeat_with_too_little_room():
    def f(x, counts):
        return jnp.repeat(x, counts, total_repeat_length=5)  # <-

    return f, Y, LABELS


@twin
def reads_that_ask_for_it_or_are_masked():
    def f(table, i):
        asked = jnp.take(table, i, axis=0, mode="clip"), table.at[i].get(mode="fill", fill_value=0)
        return asked, (table[i] * (i < 8)[:, None]).sum(), table[-1], table[i % 8 - 8]

    return f, X, ints(1, 7, 8, 11)


@twin
def ignored_labels():
    def f(logits, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.where(labels != 255, losses, 0).sum(), nn.one_hot(labels - 1, 3)

    return f, data(4, 3), ints(0, 255, 2, 1)


@twin
def writes_dropped_as_padding():
    def f(x, padded, i, values):
        chosen = x.at[jnp.where(i > 0, i, 8)].add(values, mode="drop")
        return x.at[padded].set(values, mode="drop"), chosen, x.at[ints(0, -1)].set(0)

    return f, Y, ints(7, 0, 8, 8), ints(2, 0, 1, 0), data(4)


@twin
def tokens_over_capacity():
    def f(x, experts):
        position = (
            jnp.take_along_axis(nn.one_hot(experts, 3, dtype=int).cumsum(0), experts[:, None], 1)[
                :, 0
            ]
            - 1
        )
        slots = jnp.zeros((3, 2)).at[experts, position].set(x, mode="drop")
        return jnp.where(position < 2, slots[experts, position], 0), nn.one_hot(position, 2)

    return f, Y, LABELS


@twin
def sizes_with_room():
    def f(x, labels):
        first, all_ = jnp.nonzero(x > -9, size=1), jnp.nonzero(x > -9, size=8)
        counted = jnp.where(x > -9, size=4), (x > 0).sum()
        repeated = jnp.repeat(x, labels[::-1], total_repeat_length=7)
        return first, all_, counted[1], jnp.unique(labels, size=5, return_counts=True), repeated

    return f, Y, LABELS


@twin
def indexing_inside_jax():
    def f(x, labels):
        return (
            jnp.searchsorted(jnp.sort(x), x * 9),
            jnp.interp(x * 9, jnp.sort(x), x),
            jnp.histogram(x, 3, (0, 0.5)),
            jnp.bincount(labels, length=3),
            jnp.percentile(x, 100),
            jnp.triu_indices(4),
            jnp.setdiff1d(labels, labels[:1], size=4),
            jnp.compress(x > 0, x, size=8),
            jax.scipy.ndimage.map_coordinates(x, [x * 9], order=1),
            random.choice(KEY, x, (3,), p=nn.softmax(x)),
        )

    return f, Y, LABELS


# Numbers


@fault("integer-overflow")
def counter_wraps():
    def f(count):
        def step(count, _):
            count = count + 4096  # <-
            return count, jnp.clip(1.0 - count / 1e9, 0.05, 1.0)

        return lax.scan(step, count, length=9)[1]

    return f, jnp.int32(2**31 - 20_000)


@fault("integer-overflow")
def difference_of_uint8_images():
    def f(a, b):
        return jnp.abs(a - b).mean()  # <-

    return f, jnp.uint8([10, 200]), jnp.uint8([20, 100])


@twin
def hashes():
    def f(x, seed):
        mixed = x.astype(jnp.uint32) * jnp.uint32(2654435761) + 12345
        rolling = lax.scan(lambda h, c: (h * 31 + c, None), seed, x)[0]
        return mixed, rolling, (seed * 1103515245 + 12345) & 0x7FFFFFFF, (x * 73856093) % 64

    return f, LABELS + 97, jnp.int32(123456789)


@twin
def increment_that_saturates():
    return lambda n: (optax.safe_increment(n), jnp.where(n < n + 1, n + 1, n)), jnp.int32(2**31 - 1)


@fault("lossy-cast")
def positions_in_bfloat16():
    def f(x, start):
        positions = (start + jnp.arange(8)).astype(x.dtype)  # <-
        return x * jnp.cos(positions[:, None] * x[0])

    return f, X.astype(jnp.bfloat16), jnp.int32(2000)


@fault("lossy-cast")
def timestamps_in_float32():
    def f(seconds):
        t = seconds.astype(jnp.float32)  # <-
        return t[1:] - t[:-1]

    return f, 1_700_000_000 + 10 * jnp.arange(8)


@fault("lossy-cast")
def nan_into_an_integer():
    def f(x):
        return jnp.floor(x * 4).astype(int)  # <-

    return f, Y.at[2].set(jnp.nan)


@fault("lossy-cast")
def tokens_in_int8():
    def f(table, tokens):
        small = tokens.astype(jnp.int8)  # <-
        return table[small.astype(int)]

    return f, data(300), ints(5, 200)


@twin
def casts_that_lose_nothing_that_matters():
    def f(x, samples, w):
        signal = (samples.astype(jnp.bfloat16) / 32768) @ w.astype(jnp.bfloat16)
        angles = jnp.cos(jnp.arange(200).astype(jnp.bfloat16))
        return (
            signal,
            angles,
            jnp.where(jnp.isnan(x), 0, x.astype(int)),
            samples.astype(jnp.uint8) ^ 1,
        )

    return f, Y.at[2].set(jnp.nan), ints(1001, 1002, -20001, 7), W


@fault("underflow")
def squares_in_float16():
    def f(gradient):
        return jnp.sqrt(jnp.mean(gradient * gradient))  # <-

    return f, data(8, scale=5e-5, dtype=jnp.float16)


@twin
def float16_that_is_masked_or_partly_tiny():
    def f(x, mask):
        return x * mask, nn.softmax(40 * Y).astype(x.dtype), x * x

    return f, Y.astype(jnp.float16), jnp.zeros(8, jnp.float16)


@fault("update-rounds-away", "w")
def weights_in_bfloat16():
    def step(w, x):
        return w - 1e-4 * jax.grad(lambda w: jnp.mean((x @ w) ** 2))(w)  # <-

    return step, W.astype(jnp.bfloat16), X.astype(jnp.bfloat16)


@fault("update-rounds-away")
def clock_stops_in_float32():
    def f(t):
        return lax.fori_loop(0, 50, lambda _, t: t + 1.0, t)  # <-

    return f, jnp.float32(2**24 - 10)


@twin
def compensated_sum():
    def f(total, x):
        def step(carry, v):
            total, lost = carry
            new = total + (v - lost)
            return (new, (new - total) - (v - lost)), None

        return lax.scan(step, (total, jnp.zeros_like(total)), x)[0]

    return f, jnp.bfloat16(512), jnp.full(8, 0.25, jnp.bfloat16)


@twin
def training_that_converges():
    return optimize(lambda w: jnp.sum((w - 1) ** 2), optax.sgd(0.3), 60), Y


# Gradients


@fault("no-gradient", "w1")
def rounding_stops_the_gradient():
    def loss(p, x):
        hidden = jnp.round(x @ p["w1"] + p["b1"])  # <-
        return cross_entropy(hidden @ p["w2"], LABELS)

    return sgd(loss), MLP, X


@fault("no-gradient", "w")
def loss_of_an_argmax():
    def loss(w, x):
        predicted = jnp.argmax(x @ w, -1)  # <-
        return jnp.mean((predicted - LABELS) ** 2.0)

    return jax.grad(loss), W, X


@fault("no-gradient", "b1")
def parameter_never_read():
    return sgd(lambda p, x: cross_entropy(jnp.tanh(x @ p["w1"]) @ p["w2"], LABELS)), MLP, X


@fault("no-gradient", "rate")
def result_never_used():
    def loss(rate, w):
        better = w - nn.sigmoid(rate) * w  # noqa: F841  # <-
        return jnp.sum(w**2)

    return jax.value_and_grad(loss), jnp.float32(0), Y


@fault("no-gradient", "log_scale")
def scalar_parameter_never_read():
    params = {"log_scale": jnp.float32(0), "w": W}
    return optimize(lambda p: cross_entropy(X @ p["w"], LABELS), optax.adam(0.1)), params


@fault("no-gradient", "log_std")
def parameter_starts_outside_its_clip():
    def loss(p):
        std = jnp.exp(jnp.clip(p["log_std"], -2, 2))  # <-
        return jnp.mean((X @ p["w"] / std) ** 2)

    return sgd(loss), {"log_std": jnp.full(3, -5.0), "w": W}


@fault("no-gradient", "a")
def both_factors_start_at_zero():
    def loss(p):
        return cross_entropy(X @ W + X @ p["a"] @ p["b"], LABELS)  # <-

    return sgd(loss), {"a": jnp.zeros((4, 2)), "b": jnp.zeros((2, 3))}


@fault("no-gradient")
def softmax_of_one_logit():
    def loss(w):
        return optax.softmax_cross_entropy(X @ w, jnp.ones((8, 1))).mean()  # <-

    return sgd(loss), data(4, 1)


@twin
def frozen_by_stop_gradient():
    def loss(p, x):
        features = lax.stop_gradient(nn.leaky_relu(x @ p["w1"] + p["b1"]))
        return cross_entropy(features @ p["w2"], LABELS)

    return sgd(loss), MLP, X


@twin
def frozen_by_the_optimizer():
    frozen = optax.selective_transform(
        optax.adam(0.1), freeze_mask={"w1": True, "b1": True, "w2": False}
    )
    return optimize(lambda p: cross_entropy(mlp(p, X), LABELS), frozen), MLP


@twin
def one_factor_starts_at_zero():
    loss = lambda p: cross_entropy(X @ W + X @ p["a"] @ p["b"], LABELS)
    return sgd(loss), {"a": data(4, 2), "b": jnp.zeros((2, 3))}


@twin
def straight_through_estimators():
    @jax.custom_vjp
    def quantize(x):
        return jnp.round(x * 4) / 4

    quantize.defvjp(lambda x: (jnp.round(x * 4) / 4, None), lambda _, g: (g,))
    spike = jax.custom_jvp(lambda x: (x > 0).astype(x.dtype))
    spike.defjvp(lambda x, t: (spike(x[0]), t[0] / (1 + x[0] ** 2)))

    def loss(p, x):
        h = spike(x @ quantize(p["w1"]) + p["b1"])
        return cross_entropy(h @ (p["w2"] + lax.stop_gradient(jnp.sign(p["w2"]) - p["w2"])), LABELS)

    return sgd(loss), MLP, X


@fault("wrong-derivative")
def backward_rule_lacks_a_factor():
    @jax.custom_vjp
    def wave(x, w):
        return jnp.sin(x) * w

    def backward(saved, g):
        x, w = saved
        return g * jnp.cos(x), g * jnp.sin(x)  # <-

    wave.defvjp(lambda x, w: (jnp.sin(x) * w, (x, w)), backward)
    return jax.grad(lambda x, w: jnp.tanh(wave(2 * x, w)).sum(), (0, 1)), Y, data(8, seed=1)


@fault("wrong-derivative")
def tangent_rule_has_the_wrong_power():
    @jax.custom_jvp
    def cube(x):
        return x**3

    @cube.defjvp
    def _(primals, tangents):
        return cube(*primals), 3 * primals[0] * tangents[0]  # <-

    return jax.grad(lambda w: cube(X @ w).mean()), W


@twin
def rules_that_are_right_or_differ_on_purpose():
    def with_backward(f, backward):
        wrapped = jax.custom_vjp(f)
        wrapped.defvjp(lambda x: (wrapped(x), x), lambda x, g: (backward(x, g),))
        return wrapped

    reverse = with_backward(lambda x: x, lambda x, g: -0.3 * g)
    clipped = with_backward(jnp.sinh, lambda x, g: jnp.clip(g * jnp.cosh(x), -0.01, 0.01))
    softplus = with_backward(lambda x: jnp.log1p(jnp.exp(x)), lambda x, g: g * nn.sigmoid(x))
    return jax.grad(lambda w: clipped(reverse(softplus(X @ w))).sum()), W


@fault("update-uphill", "b1")
def masked_optimizer_adds_the_gradient():
    masked = optax.masked(optax.sgd(0.1), {"w1": True, "b1": False, "w2": True})
    return optimize(lambda p: cross_entropy(mlp(p, X), LABELS), masked), MLP


@fault("update-uphill", "w")
def adam_without_the_minus_sign():
    optimizer = optax.chain(optax.scale_by_adam(), optax.scale(0.01))
    return optimize(lambda p: cross_entropy(X @ p["w"], LABELS), optimizer), {"w": W}


@fault("update-uphill")
def gradient_is_added():
    def step(w):
        return w + 0.1 * jax.grad(lambda w: jnp.mean((X @ w - Y) ** 2))(w)  # <-

    return step, data(4)


@twin
def ascent_on_a_likelihood():
    def step(w):
        return w + 0.01 * jax.grad(lambda w: 9 - 0.5 * jnp.sum((X @ w - Y) ** 2))(w)

    return step, data(4)


@twin
def ascent_on_a_mixture_density():
    def step(centres):
        density = lambda c: nn.logsumexp(-((Y[:, None] - c) ** 2), 1).sum()
        return centres + 0.01 * jax.grad(density)(centres)

    return step, data(3)


@twin
def momentum_overshoots():
    def step(w, velocity):
        velocity = 0.9 * velocity + jax.grad(lambda w: jnp.sum((w - 1) ** 2))(w)
        return w - 0.1 * velocity, velocity

    return step, jnp.full(3, 1.01), jnp.full(3, -5.0)


@twin
def adversarial_examples():
    def attack(x, w):
        gradient = jax.grad(lambda x: cross_entropy(x @ w, LABELS))(x)
        return x + 0.1 * jnp.sign(gradient), x + 0.1 * gradient

    return attack, X, W


@twin
def lagrange_multiplier():
    def step(w, multiplier):
        lagrangian = lambda w, m: jnp.sum((w - 1) ** 2) + m * (w.sum() - 2) ** 2
        dw, dm = jax.grad(lagrangian, (0, 1))(w, multiplier)
        return w - 0.1 * dw, multiplier + 0.1 * dm

    return step, Y, jnp.float32(1)


# State


@fault("state-dropped", "mean")
def running_mean_is_dropped():
    def step(w, mean, x):
        new_mean = 0.9 * mean + 0.1 * x.mean(0)  # noqa: F841  # <-
        return (x - x.mean(0)) @ w, mean

    return step, W, jnp.zeros(4), X


@fault("state-dropped", "mu")
def optimizer_state_is_dropped():
    def step(w, state):
        gradient = jax.grad(lambda w: cross_entropy(X @ w, LABELS))(w)
        updates, _ = optax.adam(0.1).update(gradient, state)  # <-
        return optax.apply_updates(w, updates), state

    return step, W, optax.adam(0.1).init(W)


@fault("state-dropped")
def at_set_is_not_in_place():
    def f(buffer, x):
        def step(i, buffer):
            buffer.at[i].set(x[i])  # <-
            return buffer

        return lax.fori_loop(0, 8, step, buffer)

    return f, jnp.zeros(8), Y


@twin
def constants_that_are_handed_on():
    def step(base, delta, x, key):
        key, noise = random.split(key)
        loss = lambda d: cross_entropy(
            (0.9 * x + random.normal(noise, x.shape)) @ (base + d), LABELS
        )
        unused = jnp.mean((base + delta) ** 2)  # noqa: F841
        return base, delta - 0.1 * jax.grad(loss)(delta), x, key

    return step, W, W / 9, X, KEY


@fault("stale-jit", "rate")
def rate_changed_after_tracing():
    settings = {"rate": 0.1}

    @jax.jit
    def step(w):
        return w * settings["rate"]  # <-

    step(Y)
    settings["rate"] = 0.01
    return step, Y


@fault("stale-jit", "table")
def static_self_is_changed():
    class Model:
        table = Y

        def apply(self, x):
            return x + self.table  # <-

    model, apply = Model(), jax.jit(Model.apply, static_argnums=0)
    apply(model, Y)
    model.table = Y + 1
    return lambda x: apply(model, x), Y


@twin
def jitted_function_is_up_to_date():
    settings = {"rate": 0.1, "train": True, "calls": 0}
    step = jax.jit(lambda w: w * (settings["rate"] / 2) if settings["train"] else w)
    step(Y)
    settings["calls"] += 1
    return step, Y


# Information


@fault("examples-mix")
def reshape_in_place_of_transpose():
    def f(w, x):
        states = jnp.stack([jnp.tanh(x[:, t] @ w) for t in range(5)])
        return states.reshape(4, 5, 3).mean(1)  # <-

    return f, W, data(4, 5, 4)


@fault("examples-mix")
def softmax_over_the_batch():
    def loss(p, x):
        scores = nn.log_softmax(mlp(p, x), axis=0)  # <-
        return -(scores * nn.one_hot(LABELS, 3)).sum(-1).mean()

    return sgd(loss), MLP, X


@fault("examples-mix")
def norm_without_an_axis():
    def f(p, x):
        h = x @ p["w1"]
        return h / jnp.linalg.norm(h) @ p["w2"]  # <-

    return f, MLP, X


@twin
def batch_normalisation():
    def loss(p, x):
        h = x @ p["w1"] + p["b1"]
        return cross_entropy(nn.relu((h - h.mean(0)) / h.std(0)) @ p["w2"], LABELS)

    return sgd(loss), MLP, X


@twin
def contrastive_loss():
    def loss(w, a, b):
        scores = (a @ w) @ (b @ w).T
        return -jnp.trace(nn.log_softmax(scores, 0) + nn.log_softmax(scores, 1))

    return jax.grad(loss), W, X, data(8, 4, seed=1)


@twin
def examples_in_columns_and_pooling_over_time():
    def f(w, columns, x):
        weights = nn.softmax(x @ w.T, axis=0)
        pooled = (weights * (x @ w.T)).sum(0)
        merged = (x.reshape(2, 4, 4) @ w.T).reshape(8, 3)
        return nn.softmax(w @ columns, axis=0), pooled, merged

    return f, W.T, X.T, X


def attention(mask_scores, before=lambda h: h):
    def f(p, tokens):
        h = before(p["table"][tokens])
        weights = mask_scores(jnp.einsum("btd,bsd->bts", h @ p["q"], h))
        return (h + weights @ h) @ p["table"].T

    params = {"table": data(11, 6, scale=0.5), "q": data(6, 6, scale=0.5)}
    return f, params, jnp.arange(12).reshape(2, 6) % 11


def causal(scores):
    return nn.softmax(jnp.where(jnp.tril(jnp.ones((6, 6), bool)), scores, -1e9))


@fault("sees-future")
def scores_times_the_mask():
    def weights(scores):
        masked = scores * jnp.tril(jnp.ones((6, 6)))  # <-
        return nn.softmax(masked)

    return attention(weights)


@fault("sees-future")
def mask_one_step_too_wide():
    def weights(scores):
        mask = jnp.tril(jnp.ones((6, 6), bool), 1)  # <-
        return nn.softmax(jnp.where(mask, scores, -jnp.inf))

    return attention(weights)


@fault("sees-future")
def mask_is_transposed():
    def weights(scores):
        mask = jnp.arange(6)[:, None] <= jnp.arange(6)  # <-
        return nn.softmax(scores + jnp.where(mask, 0, -1e9))

    return attention(weights)


@fault("sees-future")
def mask_after_the_softmax():
    def weights(scores):
        everything = nn.softmax(scores)
        return everything * jnp.tril(jnp.ones((6, 6)))  # <-

    return attention(weights)


@fault("sees-future")
def centred_over_time_before_attention():
    def centred(h):
        return h - h.mean(1, keepdims=True)  # <-

    return attention(causal, centred)


@twin
def causal_attention():
    return attention(causal)


@twin
def bidirectional_and_prefix_attention():
    prefix = jnp.tril(jnp.ones((6, 6), bool)) | (jnp.arange(6) < 3)
    padding = jnp.broadcast_to(jnp.arange(6) < 5, (6, 6))
    return attention(
        lambda s: nn.softmax(jnp.where(prefix, s, -1e9)) + nn.softmax(jnp.where(padding, s, -1e9))
    )


@twin
def decoder_beside_an_encoder():
    decode, params, tokens = attention(causal)

    def f(p, source, target):
        memory, h = p["table"][source], decode(p, target)[..., :6]
        return nn.softmax(jnp.einsum("btd,bsd->bts", h, memory)) @ memory

    return f, params, tokens[::-1], tokens


# Layers


@fault("dead-units")
def bias_turns_every_unit_off():
    def f(p, x):
        return nn.relu(x @ p["w1"] + p["b1"]) @ p["w2"]  # <-

    return f, {**MLP, "b1": jnp.full(16, -9.0)}, X


@fault("saturated-units")
def pixels_are_not_scaled():
    def f(p, x):
        return jnp.tanh(x @ p["w1"]) @ p["w2"]  # <-

    return f, MLP, 255 * X


@fault("probabilities-as-logits")
def softmax_twice():
    def loss(w):
        probabilities = nn.softmax(X @ w)  # <-
        return cross_entropy(probabilities, LABELS)

    return sgd(loss), W


@fault("probabilities-as-logits")
def sigmoid_twice():
    def loss(w):
        probabilities = nn.sigmoid(X @ w)  # <-
        return optax.sigmoid_binary_cross_entropy(probabilities[:, 0], Y > 0).mean()

    return sgd(loss), W


@twin
def layers_that_are_flat_on_purpose():
    def f(p, x):
        confident, hinge = nn.sigmoid(99 * mlp(p, x)), nn.relu(x @ p["w1"] - 99).mean()
        gated = mlp(p, 99 * x, nn.silu), mlp(p, 99 * x, nn.gelu)
        return confident, hinge, gated, cross_entropy(nn.log_softmax(mlp(p, x)), LABELS)

    return f, MLP, X


@fault("negative-index")
def ignored_label_picks_a_class():
    def loss(w, labels):
        return optax.softmax_cross_entropy_with_integer_labels(X @ w, labels).mean()  # <-

    return sgd(loss), data(4, 101), LABELS.at[5:].set(-100)


@twin
def ignored_label_is_masked():
    def loss(w, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(X @ w, labels)
        return jnp.mean(losses * (labels != -100))

    return sgd(loss), data(4, 101), LABELS.at[5:].set(-100)


@twin
def one_hot_drops_tokens_over_capacity():
    return lambda chosen: nn.one_hot(jnp.cumsum(chosen, 0) * chosen - 1, 2), ints(1, 0, 1, 1, 1)


@twin
def gate_adapter_and_head_start_at_zero():
    def loss(p):
        h = X + p["gate"] * jnp.tanh(X)
        return cross_entropy((h + h @ W @ p["up"]) @ p["head"], LABELS)

    return sgd(loss), {"gate": jnp.zeros((1, 4)), "up": jnp.zeros((3, 4)), "head": 0 * W}


@fault("examples-mix")
def heads_reshaped_to_the_front():
    def attend(w, x):
        heads = (x @ w).reshape(2, 3, 5, 2)  # <-
        return jnp.tanh(heads).transpose(1, 2, 0, 3).reshape(3, 20)

    return attend, data(4, 4), data(3, 5, 4)


@fault("outer-broadcast")
def column_left_by_keepdims():
    return lambda q, targets: jnp.mean((q.max(1, keepdims=True) - targets) ** 2), X, Y  # <-
