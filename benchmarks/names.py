"""What naming adds to building a graph of distilgpt2, as functions and as Equinox modules.

`python -m benchmarks.names`
"""

import contextlib
import gc
import statistics
import time
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp

import toolkit
from toolkit.graph._build._naming import Namer, Survey

from . import edits
from .edits import BLOCKS, HEADS, WIDTH, WORDS

ROUNDS = 7


class Block(eqx.Module):
    norm_1: eqx.nn.LayerNorm
    attn: eqx.nn.MultiheadAttention
    norm_2: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.norm_1, self.norm_2 = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.attn = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=key)

    def __call__(self, x):
        h = jax.vmap(self.norm_1)(x)
        x = x + self.attn(h, h, h, jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm_2)(x))


class Model(eqx.Module):
    words: eqx.nn.Embedding
    blocks: list

    def __init__(self, key):
        self.words = eqx.nn.Embedding(WORDS, WIDTH, key=key)
        self.blocks = [Block(key) for _ in range(BLOCKS)]

    def __call__(self, tokens):
        x = jax.vmap(self.words)(tokens)
        for block in self.blocks:
            x = block(x)
        return x @ self.words.weight.T


def of_modules(model, tokens):
    logits = jax.nn.log_softmax(model(tokens))
    return -jnp.take_along_axis(logits[:-1], tokens[1:, None], 1).mean()


@contextlib.contextmanager
def timing(owner, method, total):
    """Add the time that a method takes to `total[0]`."""
    original = getattr(owner, method)

    def timed(*args):
        start = time.process_time()
        result = original(*args)
        total[0] += time.process_time() - start
        return result

    with mock.patch.object(owner, method, timed):
        yield


def measure(fn, *args):
    """The nodes, the time of `trace` without naming, and that of naming, once both are warm."""
    rounds = []
    for _ in range(1 + ROUNDS):
        gc.collect()
        naming = [0.0]
        with timing(Survey, "study", naming), timing(Namer, "name", naming):
            start = time.process_time()
            graph = toolkit.trace(fn, *args)
            rounds.append((time.process_time() - start - naming[0], naming[0]))
    return len(graph.nodes), *map(statistics.median, zip(*rounds[1:]))


def main():
    tokens = jax.ShapeDtypeStruct((64,), jnp.int32)
    params = jax.eval_shape(lambda: edits.weights()[0])
    model = eqx.filter_eval_shape(Model, jax.random.key(0))
    cases = {
        "functions": (edits.loss, params),
        "functions, grad": (jax.value_and_grad(edits.loss), params),
        "modules": (of_modules, model),
        "modules, grad": (eqx.filter_value_and_grad(of_modules), model),
    }
    for name, (fn, weights) in cases.items():
        nodes, rest, naming = measure(fn, weights, tokens)
        print(f"{name:16}{nodes:6,} nodes  {rest * 1e3:5.0f} ms, and naming {naming / rest:+.1%}")


if __name__ == "__main__":
    main()
