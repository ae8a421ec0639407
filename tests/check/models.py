"""Realistic jitted training steps in Flax and Equinox, in which faults can be planted.

Each takes the set of rules whose faults to plant, and returns `(step, *args)`. A comment `# <-
RULE` marks the line to blame.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import lax, random

from .programs import KEY, data

VOCABULARY, LENGTH, WIDTH = 20, 8, 16
TOKENS = jnp.asarray(np.random.default_rng(0).integers(1, VOCABULARY, size=(4, LENGTH + 1)))


def initial(model, *inputs):
    """A Flax model's variables, without compiling its initializers."""
    shapes = jax.eval_shape(model.init, KEY, *inputs)
    return jax.tree.map(lambda s: data(*s.shape, scale=0.2, dtype=s.dtype), shapes)


class Decoder(nn.Module):
    faults: frozenset[str]

    @nn.compact
    def __call__(self, tokens, start):
        size = VOCABULARY - 5 if "read-out-of-bounds" in self.faults else VOCABULARY
        x = self.param("table", nn.initializers.normal(), (size, WIDTH))
        x = x[tokens]  # <- read-out-of-bounds
        dtype = jnp.bfloat16 if "lossy-cast" in self.faults else jnp.float32
        positions = (start + jnp.arange(LENGTH)).astype(dtype)  # <- lossy-cast
        x += jnp.sin(jnp.outer(positions, 0.5 ** jnp.arange(WIDTH)))
        mask = nn.combine_masks(
            nn.make_causal_mask(tokens), nn.make_attention_mask(tokens > 0, tokens > 0)
        )
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
        x += attention(nn.LayerNorm()(x), mask=mask)
        padding = "SAME" if "sees-future" in self.faults else "CAUSAL"
        x += nn.Conv(WIDTH, 3, padding=padding)(x)  # <- sees-future
        x = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(WIDTH)(x)))
        return nn.Dense(VOCABULARY)(x)


def language_model(faults):
    model = Decoder(frozenset(faults))

    def step(state, key, seen, tokens):
        def loss(params):
            logits = model.apply(params, tokens[:, :-1], 3000, rngs={"dropout": dropout})
            if "probabilities-as-logits" in faults:
                logits = nn.softmax(logits)  # <- probabilities-as-logits
            labels = tokens[:, 1:] + ("label-out-of-range" in faults)
            targets = nn.one_hot(labels, VOCABULARY)  # <- label-out-of-range
            return optax.softmax_cross_entropy(logits, targets).mean()

        dropout = key if "key-every-step" in faults else random.fold_in(key, state.step)
        value, grads = jax.value_and_grad(loss)(state.params)
        seen = seen + tokens.size  # <- integer-overflow
        state = state.apply_gradients(grads=grads)  # <- update-uphill
        return state, key, seen, value

    rate = -1e-3 if "update-uphill" in faults else 1e-3
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))
    params = initial(model, TOKENS[:, :-1], 0)
    state = TrainState.create(apply_fn=None, params=params, tx=optimizer)
    seen = jnp.int32(2**31 - 9 if "integer-overflow" in faults else 0)
    padded = TOKENS.at[0, 5:].set(0).at[1, 1].set(VOCABULARY - 1)
    return jax.jit(step, donate_argnums=0), state.replace(step=jnp.int32(0)), KEY, seen, padded


class ConvNet(nn.Module):
    faults: frozenset[str]

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3, 3))(x))
        x = nn.Dense(WIDTH)(nn.max_pool(nn.relu(x), (2, 2), (2, 2)).reshape(len(x), -1))
        x = nn.relu(x - 50 * ("dead-units" in self.faults))  # <- dead-units
        x = nn.Dense(WIDTH)(x)
        if "no-gradient" in self.faults:
            x = (x > 0).astype(x.dtype)  # <- no-gradient
        return nn.Dense(1, dtype=jnp.float16 if "underflow" in self.faults else None)(x)


def regressor(faults):
    model, optimizer = ConvNet(frozenset(faults)), optax.sgd(1e-4, momentum=0.9)

    def step(params, statistics, moments, images, targets):
        def loss(params):
            variables = {"params": params, "batch_stats": statistics}
            y, new = model.apply(variables, images, mutable="batch_stats")
            y = y if "outer-broadcast" in faults else y[:, 0]
            errors = optax.huber_loss(y.astype(float), targets)  # <- outer-broadcast
            return errors.mean() * (1e-8 if "underflow" in faults else 1), new

        grads, new = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(grads, moments)
        params = optax.apply_updates(params, updates)  # <- update-rounds-away
        return params, statistics if "state-dropped" in faults else new["batch_stats"], moments

    images = data(12, 4, 4, 3)
    params, statistics = (initial(model, images)[kind] for kind in ("params", "batch_stats"))
    if "update-rounds-away" in faults:
        params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    return jax.jit(step), params, statistics, optimizer.init(params), images, data(12)


def graph_network(faults):
    """An Equinox model of padded graphs, written for one graph and mapped over a batch."""

    @jax.custom_vjp
    def squash(x):
        return x / jnp.sqrt(1 + x**2)

    def backward(x, g):
        power = 0.5 if "wrong-derivative" in faults else 1.5
        return (g / (1 + x**2) ** power,)  # <- wrong-derivative

    squash.defvjp(lambda x: (x / jnp.sqrt(1 + x**2), x), backward)
    settings = {"temperature": 1.0}

    class Network(eqx.Module):
        encode: eqx.nn.Linear
        read: eqx.nn.Linear
        dropout: eqx.nn.Dropout

        def __call__(self, nodes, edges, key):
            first, second = (key, key) if "key-reuse" in faults else random.split(key)
            h = jnp.tanh(jax.vmap(self.encode)(nodes))  # <- saturated-units
            h = self.dropout(h, key=first)  # <- key-shared-by-examples
            room = 3 if "cut-short" in faults else 36
            senders, receivers = jnp.nonzero(edges, size=room, fill_value=6)  # <- cut-short
            messages = h.at[senders].get(mode="fill", fill_value=0)
            if "negative-index" in faults:
                receivers = jnp.where(receivers < 6, receivers, -1)
                messages = h[senders % 6]
            h = h.at[receivers].add(messages, mode="drop")  # <- negative-index
            start = jnp.argmax(h[:, 0]) % 2 + (5 if "write-out-of-bounds" in faults else 0)
            h = lax.dynamic_update_slice(h, -h[:2], (start, 0))  # <- write-out-of-bounds
            h = self.dropout(squash(h), key=second)  # <- key-reuse
            return self.read(h.mean(0))

    @eqx.filter_jit
    def step(model, moments, nodes, edges, labels, key):
        def loss(model):
            if "key-shared-by-examples" in faults:
                logits = jax.vmap(model, (0, 0, None))(nodes, edges, key)
            else:
                logits = jax.vmap(model)(nodes, edges, random.split(key, len(nodes)))
            logits = logits / settings["temperature"]  # <- stale-jit
            scores = nn.log_softmax(logits, 0 if "examples-mix" in faults else 1)  # <- examples-mix
            return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

        value, grads = eqx.filter_value_and_grad(loss)(model)
        updates, moments = optimizer.update(grads, moments)
        return eqx.apply_updates(model, updates), moments, value

    linears = eqx.nn.Linear(4, WIDTH, key=KEY), eqx.nn.Linear(WIDTH, 3, key=KEY)
    model, optimizer = Network(*linears, eqx.nn.Dropout(0.1)), optax.adam(1e-3)
    nodes = data(5, 6, 4, scale=255 if "saturated-units" in faults else 1)
    moments = optimizer.init(eqx.filter(model, eqx.is_array))
    args = model, moments, nodes, data(5, 6, 6) > 0.5, jnp.arange(5) % 3, KEY
    if "stale-jit" in faults:
        step(*args)
        settings["temperature"] = 0.5
    return step, *args


# The rules whose faults each model can have, in groups that do not hide one another.
PLANTED = {
    language_model: [
        "read-out-of-bounds lossy-cast sees-future probabilities-as-logits label-out-of-range "
        "integer-overflow update-uphill key-every-step"
    ],
    regressor: [
        "dead-units outer-broadcast state-dropped",
        "no-gradient update-rounds-away",
        "underflow",
    ],
    graph_network: [
        "wrong-derivative key-shared-by-examples cut-short stale-jit examples-mix",
        "saturated-units negative-index write-out-of-bounds key-reuse",
    ],
}
