"""The first picture of a large training step against `jax.make_jaxpr`, and how clicks scale."""

import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import toolkit

LAYERS = 20
COMPILE = "/jax/core/compile/backend_compile_duration"


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))


def training_step(layers):
    """A new function each time, so that JAX has no trace of it cached, and its arguments."""
    model, optimizer = nn.Sequential([Block() for _ in range(layers)]), optax.adam(1e-3)

    def step(params, moments, x):
        loss, grads = jax.value_and_grad(lambda p: jnp.square(model.apply(p, x)).mean())(params)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, loss

    x = jax.ShapeDtypeStruct((8, 32, 64), jnp.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    return step, (params, jax.eval_shape(optimizer.init, params), x)


def seconds(fn, *args, **kwargs):
    start = time.perf_counter()
    result = fn(*args, **kwargs)
    return time.perf_counter() - start, result


def first_picture():
    times, compiles = {"make_jaxpr": [], "trace": [], "draw": []}, []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compiles.append(name)
    )
    for _ in range(3):
        step, args = training_step(LAYERS)
        times["make_jaxpr"].append(seconds(jax.make_jaxpr(step), *args)[0])
        step, args = training_step(LAYERS)
        compiles.clear()
        took, graph = seconds(toolkit.trace, step, *args)
        times["trace"].append(took)
        times["draw"].append(seconds(graph._repr_mimebundle_)[0])
    peer, trace, draw = map(min, times.values())
    tensors = sum(len(node.outputs) for node in graph.nodes)
    print(f"A Transformer step of {tensors:,} tensors, best of 3")
    print(f"  make_jaxpr {peer:.2f} s, trace {trace:.2f} s, drawing {draw:.2f} s")
    ratio = (trace + draw) / peer
    print(f"  first picture: {ratio:.2f}x make_jaxpr, {compiles.count(COMPILE)} compiles")


def clicks(layers):
    """The kernel's time for each of the viewer's answers, layout included."""
    step, args = training_step(layers)
    graph = toolkit.trace(step, *args)
    took, viewer = seconds(lambda: graph.widget().backend)
    drawing, first = seconds(viewer.draw)
    box = next(id for id, box in first["boxes"].items() if "LayerNorm_0" in box["words"])
    middle = f"layers_{layers // 2}/Dense_0/dot_general"
    graph.consumers_of(middle)  # The graph's own indexes are built once.
    times = {
        "overview": took + drawing,
        "open a scope": seconds(viewer.draw, first["version"], toggle=box)[0],
        "search": seconds(viewer.search, "dense_0/dot")[0],
        "show a node": seconds(viewer.draw, reveal=middle)[0],
        "around": seconds(viewer.draw, focus=[middle])[0],
        "path": seconds(viewer.draw, focus=["x", middle])[0],
    }
    return len(graph.nodes), times


def main():
    first_picture()
    (small, before), (large, after) = clicks(15), clicks(150)
    print(
        f"\n{'':14}{small:>9,} nodes{large:>9,} nodes   growth for {large / small:.1f}x the nodes"
    )
    for action in before:
        a, b = before[action], after[action]
        print(f"{action:14}{1000 * a:12.0f} ms{1000 * b:12.0f} ms   {b / a:.1f}x")


if __name__ == "__main__":
    main()
