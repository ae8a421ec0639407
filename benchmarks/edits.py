"""`intervene` against the same edit written by hand, on distilgpt2's layers with random weights.

`python -m benchmarks.edits [TOKENS]`
"""

import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np

import toolkit

from .graphs import seconds

BLOCKS, HEADS, WIDTH, WORDS = 6, 12, 768, 50257


def weights():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32) / 50

    def dense(inputs, outputs):
        return {"weight": normal(BLOCKS, inputs, outputs), "bias": normal(BLOCKS, outputs)}

    blocks = {"qkv": dense(WIDTH, 3 * WIDTH), "merge": dense(WIDTH, WIDTH)}
    blocks |= {"up": dense(WIDTH, 4 * WIDTH), "down": dense(4 * WIDTH, WIDTH)}
    for name in "norm_1", "norm_2":
        blocks[name] = {"weight": 1 + normal(BLOCKS, WIDTH), "bias": normal(BLOCKS, WIDTH)}
    last = {"weight": 1 + normal(WIDTH), "bias": normal(WIDTH)}
    stacked = {"words": normal(WORDS, WIDTH), "places": normal(1024, WIDTH), "norm": last}
    stacked = jax.device_put(stacked | {"blocks": blocks})
    each = [jax.tree.map(lambda x, i=i: x[i], stacked["blocks"]) for i in range(BLOCKS)]
    return stacked | {"blocks": each}, stacked


def dense(layer, x):
    return x @ layer["weight"] + layer["bias"]


def norm(layer, x):
    return jax.nn.standardize(x, epsilon=1e-5) * layer["weight"] + layer["bias"]


def block(layer, x, number, by_hand):
    qkv = dense(layer["qkv"], norm(layer["norm_1"], x))
    queries, keys, values = jnp.unstack(qkv.reshape(len(x), 3, HEADS, -1), axis=1)
    scores = jnp.einsum("qhd,khd->hqk", queries, keys) / 8
    attention = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("hqk,khd->qhd", attention, values)
    x += dense(layer["merge"], (by_hand(mixed, number) if by_hand else mixed).reshape(x.shape))
    return x + dense(layer["down"], jax.nn.gelu(dense(layer["up"], norm(layer["norm_2"], x))))


def loss(params, tokens, by_hand=None):
    x = params["words"][tokens] + params["places"][: len(tokens)]
    if isinstance(params["blocks"], list):
        for i, layer in enumerate(params["blocks"]):
            with jax.named_scope(f"block_{i}"):
                x = block(layer, x, i, by_hand)
    else:
        rows = params["blocks"], jnp.arange(BLOCKS)
        x = jax.lax.scan(lambda x, row: (block(row[0], x, row[1], by_hand), None), x, rows)[0]
    logits = jax.nn.log_softmax(norm(params["norm"], x) @ params["words"].T)
    return -jnp.take_along_axis(logits[:-1], tokens[1:, None], 1).mean()


def patched(transform):
    """Two jitted functions that scale the heads in a mask: with `intervene`, and by hand."""

    def scale(heads):
        return lambda mixed, iteration: mixed * jnp.where(heads[iteration], 0.5, 1)[:, None]

    def edited(params, tokens, heads):
        edits = {"mixed": scale(heads)}
        if isinstance(params["blocks"], list):
            edits = {f"block_{i}/mixed": lambda h, i=i: scale(heads)(h, i) for i in range(BLOCKS)}
        return toolkit.intervene(transform(loss), edits)(params, tokens)[0]

    def written(params, tokens, heads):
        return transform(lambda *args: loss(*args, scale(heads)))(params, tokens)

    return jax.jit(edited), jax.jit(written)


def main(length):
    compiles = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append(event) if "backend_compile" in event else None
    )
    tokens = jax.device_put(np.random.default_rng(1).integers(WORDS, size=length, dtype=np.int32))
    masks = np.eye(BLOCKS * HEADS, dtype=bool).reshape(-1, BLOCKS, HEADS)
    for form, params in zip(("unrolled", "scanned"), weights()):
        for task, transform in ("loss", lambda f: f), ("gradient", jax.grad):
            both = patched(transform)
            calls = [lambda f=f, params=params: f(params, tokens, masks[14]) for f in both]
            compiles.clear()
            first = [seconds(calls[0])]
            for mask in masks if task == "loss" else ():
                both[0](params, tokens, mask).block_until_ready()
            count = len(compiles)
            first.append(seconds(calls[1]))
            for got, wanted in zip(*(jax.tree.leaves(call()) for call in calls)):
                np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-5)
            rounds = [[seconds(call) for call in calls[::way]][::way] for way in (1, -1) * 15]
            ours, peer = map(statistics.median, zip(*rounds))
            print(
                f"{form:9}{task:9}{ours * 1e3:6.0f} ms  {ours / peer:.3f}x by hand  "
                f"first call {first[0] / first[1]:.2f}x"
                + f"  {count} compile for {len(masks)} heads"
                * (task == "loss")
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 64)
