"""Building graphs against `jax.make_jaxpr`, and running a subgraph against `jax.jit`."""

import statistics
import time

import jax
import jax.numpy as jnp

import toolkit

from . import workloads


def seconds(fn):
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def deep(layers):
    """The gradient of a residual network, with about 20 tensors a layer."""

    def loss(weights, x):
        for w in weights:
            h = jax.nn.relu(x @ w)
            x = x + jnp.tanh(h) * 0.1
        return (x**2).mean()

    matrix = jax.ShapeDtypeStruct((4, 4), jnp.float32)
    return jax.value_and_grad(loss), ([matrix] * layers, matrix)


def building():
    step, state = workloads.transformer()
    cases = {"transformer": (step, (state,)), "deep, 500": deep(500), "deep, 3500": deep(3500)}
    for name, (fn, args) in cases.items():
        if name == "transformer":
            toolkit.trace(fn, *args)  # So that neither side pays for JAX's first tracing of jnp.
        graphs = []
        peer = seconds(lambda fn=fn, args=args: jax.make_jaxpr(lambda *xs: fn(*xs))(*args))
        ours = seconds(lambda fn=fn, args=args, to=graphs: to.append(toolkit.trace(fn, *args)))
        nodes = len(graphs[0].nodes)
        print(f"{name:12} {nodes:7,} nodes  trace {ours:6.2f} s  {ours / peer:.2f}x make_jaxpr")


def running():
    step, state = workloads.lstm()
    graph = toolkit.trace(step, state)
    subgraph = graph.subgraph(feeds=graph.inputs, fetches=graph.outputs[-2:])
    jitted, feeds = jax.jit(lambda state: step(state)[-2:]), jax.tree.leaves(state)
    calls = (lambda: subgraph(*feeds)), (lambda: jitted(state))
    rounds = [[seconds(call) for call in calls] for _ in range(21)][1:]
    ours, peer = map(statistics.median, zip(*rounds))
    print(f"lstm subgraph {ours * 1e3:.0f} ms  {ours / peer:.2f}x jit")


if __name__ == "__main__":
    building()
    running()
