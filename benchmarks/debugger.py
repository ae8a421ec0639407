"""The debugger on a Transformer's training step of over 10,000 tensors, against `jax.jit`."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import toolkit
from toolkit import _progress

LAYERS = 16


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(LAYERS):
            x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x = x + nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(axis=1))


def training() -> tuple[Callable[..., Any], Any, np.ndarray]:
    model, optimizer, rng = Transformer(), optax.adam(1e-3), np.random.default_rng(0)
    batch = rng.normal(size=(16, 64, 128)).astype(np.float32)

    def loss(params: Any, x: jax.Array) -> jax.Array:
        logits = model.apply(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(16) % 10).mean()

    def step(state: Any, x: jax.Array) -> Any:
        updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), moments

    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    params = jax.tree.map(lambda s: 0.05 * rng.normal(size=s.shape).astype(s.dtype), shapes)
    return step, jax.device_put((params, optimizer.init(params))), batch


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def show(what: str, ours: float, peer: float, against: str, target: float) -> None:
    print(f"{what:<44}{ours:8.3f} s {ours / peer:7.2f} x {against} (target {target:g})")


def live_bytes() -> int:
    return sum(array.nbytes for array in jax.live_arrays())


def scale() -> None:
    step, state, batch = training()
    jitted = jax.jit(step)
    first = seconds(lambda: jitted(state, batch))
    later = min(seconds(lambda: jitted(state, batch)) for _ in range(3))
    debugger = toolkit.debug(jitted, state, batch)
    tensors = debugger.command("lt -a").data
    total = sum(tensor.nbytes for tensor in tensors)
    print(f"{len(tensors):,} tensors of {total / 1e6:,.0f} MB")
    print(f"jax.jit: {first:.2f} s for the first call, and {later:.3f} s for later ones")

    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
    deepest = debugger.graph.outputs[next(i for i, p in enumerate(paths) if "LayerNorm_0" in p)]
    look = f"pt {deepest.name}"
    show(
        "First pt of the deepest tensor",
        seconds(lambda: debugger.command(look)),
        first,
        "first call",
        1,
    )
    computed = debugger.replay.memory.computed
    again = seconds(lambda: debugger.command(look))
    print(f"A second look: {again:.4f} s, {debugger.replay.memory.computed - computed} operations")
    debugger.release()

    def sweep(debugger: toolkit.Debugger) -> float:
        return seconds(lambda: debugger.command("lt -f has_inf_or_nan"))

    state = jitted(state, batch)
    clean, spoiled = (toolkit.debug(jitted, state, x) for x in (batch, batch * np.nan))
    jax.clear_caches()  # So that the sweep gains nothing from what `pt` compiled.
    show("First lt -f has_inf_or_nan", sweep(debugger), first, "first call", 2)
    show("The same on a later step", sweep(clean), later, "later call", 5)
    show("The same on a later step full of NaN", sweep(spoiled), later, "later call", 5)

    debugger.replay.verdicts.clear()
    debugger.budget = total // 10
    print(f"The same within a tenth of the bytes: {sweep(debugger):.3f} s")
    debugger.replay.verdicts.clear()
    held = [live_bytes()]
    with _progress.watching(lambda *_: held.append(live_bytes())):
        sweep(debugger)
    print(f"It held at most {(max(held) - held[0]) / total:.1%} of them between its programs")


def graph_commands() -> None:
    def chain(x: jax.Array, length: int) -> jax.Array:
        for _ in range(length // 2):
            x = jax.lax.add(x, jax.lax.sin(x))
        return x

    for length in 10_000, 100_000:
        x = np.ones(4, np.float32)
        graph = toolkit.trace(lambda x, n=length: chain(x, n), x)
        debugger = toolkit.debug(dataclasses.replace(graph, arguments=(x,)))
        end = graph.outputs[0].name
        debugger.command(f"ni {end}")  # It builds the graph's indexes.
        lines = f"ni {end}", f"li -r {end}", "lo -r x", "lt", f"path x {end}"
        times = (
            f"{line.split()[0]} {seconds(lambda c=line, d=debugger: d.command(c)):.3f} s"
            for line in lines
        )
        print(f"{length:>7,} nodes: {', '.join(times)}")


def long_loop() -> None:
    def simulate(x: jax.Array) -> jax.Array:
        def body(x: jax.Array, _: None) -> tuple[jax.Array, None]:
            force = jnp.sin(x)
            return x + 0.001 * force, None

        return jax.lax.scan(body, x, None, 10_000)[0]

    debugger = toolkit.debug(simulate, jnp.ones(1000))
    debugger.budget = 1 << 20
    walk = seconds(lambda: sum(debugger.value("force", i).size for i in reversed(range(10_000))))
    print(f"Walking back through 10,000 iterations of a scan within 1 MiB: {walk:.1f} s")


if __name__ == "__main__":
    scale()
    graph_commands()
    long_loop()
