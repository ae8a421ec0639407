"""Programs with a hook after each variable, so that the same text is the program rewritten by hand.

Each takes `hook(name, value, iteration)`. With `UNCHANGED` it is the program as toolkit sees it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, DEPTH = 4, 3


def unchanged(name, value, iteration=None):
    return value


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32) / 2


PARAMS = {
    "first": normal(0, WIDTH, WIDTH),
    "layers": normal(1, DEPTH, WIDTH, WIDTH),
    "bias": normal(2, WIDTH),
    "places": normal(3, 2, WIDTH),
}
X = normal(4, 2, WIDTH)


@jax.custom_vjp
def steep(x):
    return jnp.sin(x)


steep.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (3 * g * jnp.cos(x),))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.05, 0.05),))


def block(hook, w, bias, stream, i=None):
    product = stream @ w
    product = hook("product", product, i)
    biased = product + bias
    biased = hook("biased", biased, i)
    squashed = jnp.tanh(biased)
    squashed = hook("squashed", squashed, i)
    grown = jnp.exp(squashed)
    grown = hook("grown", grown, i)
    weights = jax.nn.softmax(grown * squashed)
    weights = hook("weights", weights, i)
    total = stream + weights
    return hook("total", total, i)


BLOCK = "product", "biased", "squashed", "grown", "weights", "total"


def around(middle):
    """A loss with `middle` between its first layer and its last."""

    def program(hook):
        def loss(params, x):
            start = x @ params["first"] + params["places"]
            start = hook("start", start)
            end = middle(hook, params, start)
            end = hook("end", end)
            error = jnp.mean(jnp.sin(end) ** 2)
            error = hook("error", error)
            penalty = jnp.sum(params["bias"] ** 2)
            penalty = hook("penalty", penalty)
            return error + penalty

        return loss

    return program


@around
def plain(hook, params, x):
    return 2 * block(hook, params["layers"][0], params["bias"], x)


@around
def jitted(hook, params, x):
    return 2 * jax.jit(lambda w, b, x: block(hook, w, b, x))(params["layers"][0], params["bias"], x)


@around
def checkpointed(hook, params, x):
    w = params["layers"][0]
    return 2 * jax.checkpoint(lambda w, b, x: block(hook, w, b, x))(w, params["bias"], x)


@around
def mapped(hook, params, x):
    return 2 * jax.vmap(lambda row: block(hook, params["layers"][0], params["bias"], row))(x)


def scan_of(hook, params, x, wrap=lambda f: f, reverse=False):
    def layer(stream, row):
        return block(hook, row[0], params["bias"], stream, row[1]), None

    numbers = jnp.arange(DEPTH)[:: -1 if reverse else 1]
    return lax.scan(wrap(layer), x, (params["layers"], numbers), reverse=reverse)[0]


scanned = around(scan_of)
reversed_scan = around(lambda *args: scan_of(*args, reverse=True))
checkpoint_in_scan = around(lambda *args: scan_of(*args, wrap=jax.checkpoint))
scan_in_checkpoint = around(
    lambda hook, *args: 2 * jax.checkpoint(lambda *args: scan_of(hook, *args))(*args)
)


@around
def branching(hook, params, x):
    def layer(x):
        return block(hook, params["layers"][0], params["bias"], x)

    return lax.cond(x.sum() < 100, layer, jnp.cos, x)


@around
def branch_in_scan(hook, params, x):
    def layer(stream, row):
        def taken(x):
            return block(hook, row[0], params["bias"], x, row[1])

        return lax.cond(row[1] != 1, taken, jnp.cos, stream), None

    return lax.scan(layer, x, (params["layers"], jnp.arange(DEPTH)))[0]


@around
def with_rules(hook, params, x):
    bent = steep(x)
    bent = hook("bent", bent)
    cut = jax.nn.relu(bent)
    cut = hook("cut", cut)
    return clip_gradient(2 * block(hook, params["layers"][0], params["bias"], cut)) * 3


@around
def split(hook, params, x):
    left, right = jnp.split(x, 2, axis=1)
    left, right = hook("left", left), hook("right", right)
    return jnp.concatenate([left * right, jnp.exp(left)], axis=1)


@around
def unrolled(hook, params, x):
    for i in range(DEPTH):
        with jax.named_scope(f"layer_{i}"):
            x = block(
                lambda name, value, _, i=i: hook(f"layer_{i}/{name}", value),
                params["layers"][i],
                params["bias"],
                x,
            )
    return 2 * x


OUTER = "start", "end", "error", "penalty"
# Each program, with the names outside its loop and those inside it.
PROGRAMS = {
    "plain": (plain, OUTER + BLOCK, ()),
    "jitted": (jitted, OUTER + BLOCK, ()),
    "checkpointed": (checkpointed, OUTER + BLOCK, ()),
    "mapped": (mapped, OUTER + BLOCK, ()),
    "scanned": (scanned, OUTER, BLOCK),
    "reversed_scan": (reversed_scan, OUTER, BLOCK),
    "checkpoint_in_scan": (checkpoint_in_scan, OUTER, BLOCK),
    "scan_in_checkpoint": (scan_in_checkpoint, OUTER, BLOCK),
    "branching": (branching, OUTER + BLOCK, ()),
    "branch_in_scan": (branch_in_scan, OUTER, BLOCK),
    "with_rules": (with_rules, (*OUTER, *BLOCK, "bent", "cut"), ()),
    "split": (split, (*OUTER, "left", "right"), ()),
    "unrolled": (unrolled, (*OUTER, *(f"layer_{i}/{n}" for i in range(DEPTH) for n in BLOCK)), ()),
}


def by_hand(edits):
    """The hook that writes these edits into a program."""

    def hook(name, value, iteration=None):
        if name not in edits:
            return value
        change = edits[name]
        if not callable(change):
            return jnp.broadcast_to(jnp.asarray(change, value.dtype), value.shape)
        return change(value, iteration) if change.__code__.co_argcount > 1 else change(value)

    return hook
