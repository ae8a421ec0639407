"""How lazy mode's costs grow: `python -m benchmarks.scaling [PART ...]`.

Each part runs in a process of its own, since it measures memory or needs other devices.
"""

import contextlib
import functools
import json
import resource
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import toolkit

from . import workloads


def child(function, *arguments):
    command = [sys.executable, "-m", __spec__.name, "--child", function.__name__, *arguments]
    return json.loads(subprocess.check_output(list(map(str, command))))


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def chain(length):
    def run(mode, count):
        x, start = jnp.zeros(64), time.perf_counter()
        with mode():
            for _ in range(count // 2):
                x = jnp.sin(x) + 1
        x.block_until_ready()
        return (time.perf_counter() - start) / count

    run(contextlib.nullcontext, 2)
    eager = run(contextlib.nullcontext, 10_000)
    lazy, metrics = run(toolkit.lazy, int(length)), toolkit.metrics()
    lazy -= metrics.compiling_seconds / int(length)
    return lazy * 1e6, lazy / eager, metrics.compiles, peak_mib()


def long_chains():
    """A loop with no barrier. The time leaves compiles out."""
    for length in 1_000, 10_000, 100_000, 1_000_000:
        micros, ratio, compiles, memory = child(chain, length)
        print(
            f"{length:9,} operations: {micros:5.1f} µs each, {ratio:.2f} times eager's, "
            f"{compiles} compiles, {memory:.0f} MiB"
        )


def metropolis(state):
    key, proposing, accepting = jax.random.split(state[0], 3)
    x = state[1]
    y = x + jax.random.normal(proposing, x.shape)
    return key, jnp.where(jnp.log(jax.random.uniform(accepting)) < (x @ x - y @ y) / 2, y, x)


def sampling():
    state = jax.random.key(0), jnp.zeros(3)
    for _ in range(2000):
        state = metropolis(state)
    return state[1]


def hidden_loop():
    """A loop with no steps to cut at, as any in a library is."""
    u = jnp.arange(64.0)
    return functools.reduce(
        lambda u, _: u + 0.1 * (jnp.roll(u, 1) + jnp.roll(u, -1) - 2 * u), range(5000), u
    )


def long_gradient():
    def loss(w):
        h = jnp.ones(8)
        for _ in range(300):
            h = 0.9 * jnp.tanh(h @ w + 0.1) + 0.1 * h
        return h.sum()

    w = jnp.eye(8)
    for _ in range(10):
        w -= 0.01 * jax.grad(loss)(w)
    return w


def first_run(name, mode):
    start = time.perf_counter()
    with toolkit.lazy() if mode == "lazy" else contextlib.nullcontext():
        globals()[name]().block_until_ready()
    return time.perf_counter() - start


def unrolled_loops():
    """One run of each in a new process, compiles included."""
    for program in sampling, hidden_loop, long_gradient:
        eager, lazy = (child(first_run, program.__name__, mode) for mode in ("eager", "lazy"))
        print(f"{program.__name__}: {lazy:.1f} s, {lazy / eager:.2f} times eager's")


def train(steps):
    (step, state), peaks = workloads.mlp(), []
    with toolkit.lazy():
        for number in range(1, int(steps) + 1):
            state = step(state)
            peaks += [peak_mib()] * (number in (1000, int(steps)))
    return peaks


def long_training():
    early, late = child(train, 10_000)
    print(f"mlp: {early:.0f} MiB after 1,000 steps, and {late / early:.3f} times that after 10,000")


def step_time(step, state, barrier):
    ends = []
    with toolkit.lazy():
        for _ in range(20):
            state = step(state)
            if barrier:
                toolkit.barrier()
            ends.append(time.perf_counter())
    return np.mean(np.diff(ends[3:]))


def without_barriers():
    step, state = workloads.mlp()
    runs = [(step_time(step, state, False), step_time(step, state, True)) for _ in range(10)]
    free, fenced = map(min, zip(*runs))
    print(f"mlp from its fifth step, with no barrier: {free / fenced:.2f} times the time with one")


def wide_step(history):
    """A training step whose activations, 64 MiB each, outweigh everything else."""
    x, weights = jnp.ones((1 << 16, 256)), [jnp.eye(256) for _ in range(4)]

    def loss(weights):
        h = x
        for w in weights:
            h = jax.nn.gelu(h @ w)
        return h.mean()

    with contextlib.nullcontext() if history == "None" else toolkit.lazy(history=int(history)):
        for _ in range(3):
            weights = jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))
            jax.block_until_ready(weights)
    return peak_mib()


def peak_memory():
    eager, lazy = child(wide_step, None), child(wide_step, 512 << 20)
    print(f"peak memory of a wide step: {lazy:.0f} MiB, {lazy / eager:.2f} times eager's")


def recording_time():
    jax.config.update("jax_num_cpu_devices", 8)
    step, state = workloads.mlp()
    best = {1: [], 8: []}
    for count in list(best) * 4:
        mesh = jax.make_mesh((count,), ("data",), (AxisType.Auto,), devices=jax.devices()[:count])
        placed = jax.device_put(state, NamedSharding(mesh, P()))
        with toolkit.lazy():
            for _ in range(20):
                start = time.perf_counter()
                placed = step(placed)
                best[count].append(time.perf_counter() - start)
                toolkit.barrier(wait=True)
    return np.median(best[8]) / np.median(best[1])


def many_devices():
    print(f"recording mlp's step on 8 devices: {child(recording_time):.2f} times the time on 1")


def cached(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    train(5)
    return events.count("/jax/compilation_cache/cache_misses")


def second_process():
    with tempfile.TemporaryDirectory() as folder:
        first, second = child(cached, folder), child(cached, folder)
    print(f"with JAX's persistent cache: {first} compiles, and {second} in a second process")


PARTS = (
    long_chains,
    unrolled_loops,
    without_barriers,
    peak_memory,
    many_devices,
    second_process,
    long_training,
)

if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        for part in PARTS:
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
