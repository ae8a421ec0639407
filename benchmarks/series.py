"""Series across a run of the jitted `transformer` step, against running those steps in plain JAX.

`python -m benchmarks.series [STEPS [NAME ...]]`
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import toolkit
from toolkit import _progress

from .workloads import _Transformer

NAMES = "loss", "logits", "gradients/params"
MODEL, OPTIMIZER = _Transformer(), optax.adam(1e-3)
RNG = np.random.default_rng(0)
BATCHES = [jnp.asarray(RNG.normal(size=(16, 64, 128)), jnp.float32) for _ in range(16)]


@jax.jit
def train_step(params, moments, x):
    def loss_of(params):
        logits = MODEL.apply(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(16) % 10).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, moments = OPTIMIZER.update(grads, moments)
    return optax.apply_updates(params, updates), moments, loss


def train(params, moments, steps):
    for i in range(steps):
        params, moments, loss = train_step(params, moments, BATCHES[i % len(BATCHES)])
    return loss.block_until_ready()


def step_seconds(state, steps=100):
    start = time.perf_counter()
    train(*state, steps)
    return (time.perf_counter() - start) / steps


def measure(run, name):
    """The seconds that a series takes, those of its compiles, and those until a first curve."""
    compiles, first, start = [], [], time.perf_counter()

    def listen(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiles.append(seconds)

    def previewer(_):
        first.extend([time.perf_counter() - start] * (not first))

    jax.monitoring.register_event_duration_secs_listener(listen)
    with _progress.watching(lambda *_: None, previewer):
        run.series(name, None if name == "loss" else "rms")
    seconds = time.perf_counter() - start
    jax.monitoring.clear_event_listeners()
    return seconds, sum(compiles), len(compiles) // 2, first[0] if first else seconds


def main(steps=2000, *names):
    params = jax.jit(MODEL.init)(jax.random.key(0), BATCHES[0])
    state, steps = (params, jax.jit(OPTIMIZER.init)(params)), int(steps)
    print(f"The step's first call takes {step_seconds(state, 1):.1f} s.")
    with toolkit.lazy():
        loss = train(*state, steps)
    for name in names or NAMES:
        before = step_seconds(state)
        seconds, compiling, compiles, first = measure(toolkit.history(loss), name)
        plain = steps * (before + step_seconds(state)) / 2
        print(
            f"{name:18}{seconds:6.1f} s, of which {compiling:.1f} s in {compiles} compiles. "
            f"The rest is {(seconds - compiling) / plain:.2f} times the steps' {plain:.1f} s. "
            f"A first curve comes after {first:.1f} s."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
