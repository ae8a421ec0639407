"""Fifteen silent faults from public trackers, each written afresh from the report's description.

A program takes `fixed`, and returns `(fn, *args)`. `# <-` marks the line to blame, or else the
finding must name `names`. The labels are model-labelled.
"""

# ruff: noqa: E731

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random

from .programs import KEY, LABELS, MLP, X, Y, cross_entropy, data, sgd


class Reported(NamedTuple):
    program: Callable
    report: str  # A GitHub repository, and the number of its issue or pull request.
    names: str | None


REPORTED = {}


def reported(report, names=None):
    def add(program):
        REPORTED[program.__name__] = Reported(program, report, names)
        return program

    return add


TOKENS = jnp.asarray(np.random.default_rng(0).integers(11, size=(3, 8)))
DECODER = {"table": data(11, 6, scale=0.5), "query": data(6, 6, scale=0.5)}


def scores_of(p, h):
    return jnp.einsum("btd,bsd->bts", h @ p["query"], h)


@reported("ayaka14732/bart-base-jax#6")
def labels_are_not_shifted(fixed):
    def loss(p, tokens):
        h = p["table"][tokens[:, :-1]]
        h += nn.softmax(scores_of(p, h), where=jnp.tri(7, dtype=bool)) @ h
        labels = tokens[:, 1:] if fixed else tokens[:, :-1]
        scores = nn.log_softmax(h @ p["table"].T)
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()  # <-

    return jax.jit(sgd(loss)), DECODER, TOKENS


@reported("jax-ml/jax#170")
def dropout_makes_its_own_key(fixed):
    def loss(p, x, key):
        h = nn.relu(x @ p["w1"] + p["b1"])
        keep = random.bernoulli(key if fixed else random.PRNGKey(0), 0.6, h.shape)  # <-
        return cross_entropy(jnp.where(keep, h / 0.6, 0) @ p["w2"], LABELS)

    return jax.jit(sgd(loss)), MLP, X, KEY


@reported("google/flax#2665")
def batch_of_kernels_from_one_key(fixed):
    def init(key):
        keys = random.split(key, 3) if fixed else [key] * 3
        return jnp.stack([nn.initializers.lecun_normal()(k, (4, 5)) for k in keys])  # <-

    return jax.jit(init), KEY


@reported("jax-ml/jax#3989")
def velocity_field_smaller_than_the_grid(fixed):
    def advect(field, velocity):
        rows, columns = jnp.mgrid[: field.shape[0], : field.shape[1]]
        return rows - velocity[rows, columns]  # <-

    return jax.jit(advect), data(10, 10), data(10, 10) if fixed else data(5, 3)


@reported("jax-ml/jax#10540")
def grid_size_overflows(fixed):
    def unravel(index, shape):
        size = jnp.prod(shape.astype(float) if fixed else shape)  # <-
        return jnp.divmod(jnp.minimum(index, size - 1), shape[1])

    return jax.jit(unravel), jnp.int32(7), jnp.array([205_000, 205_000])


@reported("jax-ml/jax#15275", names="ids")
def int64_ids_are_truncated(fixed):
    ids = np.array([2**32 + 5, 2**33 + 5, 7])
    ids = np.unique(ids, return_inverse=True)[1] if fixed else ids
    return jax.jit(lambda ids: ids[:, None] == ids[None, :]), ids


@reported("keras-team/keras#23038")
def causal_mask_is_never_applied(fixed):
    def attend(p, tokens):
        h = p["table"][tokens]
        mask = jnp.tril(jnp.ones((8, 8), bool))
        weights = nn.softmax(scores_of(p, h), where=mask if fixed else None)  # <-
        return (h + weights @ h) @ p["table"].T

    return jax.jit(attend), DECODER, TOKENS


@reported("opendilab/DI-engine#333")
def masked_scores_are_thrown_away(fixed):
    def attend(p, tokens):
        h = p["table"][tokens]
        scores = scores_of(p, h)
        masked = scores.at[:, :, 6:].set(-1e9)  # <-
        return nn.softmax(masked if fixed else scores) @ h

    return jax.jit(attend), DECODER, TOKENS


@reported("NVIDIA/TransformerEngine#119")
def decoding_mask_is_inverted(fixed):
    def decode(cache, row, position):
        cache = cache.at[position].set(row)
        visible = jnp.arange(8) <= position if fixed else jnp.arange(8) > position  # <-
        return nn.softmax(jnp.where(visible, cache @ row, -1e9)) @ cache, cache

    return jax.jit(decode), X.at[3:].set(0), data(4), jnp.int32(3)


@reported("BY571/QR-DQN#1")
def quantiles_on_the_wrong_axis(fixed):
    def loss(w, x, targets):
        errors = targets[:, None, :] - (x @ w)[:, :, None]
        quantiles = (jnp.arange(5) + 0.5) / 5
        weights = jnp.abs((quantiles[:, None] if fixed else quantiles) - (errors < 0))  # <-
        return jnp.mean(weights * jnp.abs(errors))

    return jax.jit(sgd(loss)), data(4, 5), X, data(8, 5)


@reported("jax-ml/ml_dtypes#63")
def total_sticks_at_256(fixed):
    def total(values):
        start = jnp.zeros((), jnp.float32 if fixed else values.dtype)
        return lax.scan(lambda total, x: (total + x, None), start, values)[0]  # <-

    return jax.jit(total), jnp.abs(data(2000, dtype=jnp.bfloat16)) % 1


@reported("jax-ml/jax#17792")
def mean_underflows_in_float16(fixed):
    def mean(x):
        shares = (x.astype(jnp.float32) if fixed else x) / len(x)  # <-
        return shares.sum()

    return jax.jit(mean), jnp.full(4096, 1e-5, jnp.float16)


@reported("patrick-kidger/equinox#1071", names="count")
def counter_state_is_reused(fixed):
    @jax.jit
    def layer(x, count):
        return x + count, count + 1

    def twice(x, count):
        x, new = layer(x, count)
        x, new = layer(x, new if fixed else count)
        return x, new

    return twice, Y, jnp.int32(0)


@reported("patrick-kidger/equinox#536", names="linear")
def bound_method_copies_the_model(fixed):
    class Model(eqx.Module):
        linear: eqx.nn.Linear
        forward: Callable | None

    linear = eqx.nn.Linear(4, 3, key=KEY)
    model = Model(linear, None if fixed else linear.__call__)
    loss = lambda model, x: cross_entropy(jax.vmap(model.forward or model.linear)(x), LABELS)
    return eqx.filter_jit(eqx.filter_grad(loss)), model, X


@reported("jax-ml/jax#3493")
def row_past_the_end(fixed):
    def loss(w, observations):
        row = (w * observations)[3 if fixed else 20]  # <-
        return jnp.sum(row**2)

    return jax.jit(sgd(loss)), data(4), X
