"""What remembering a run costs: `python -m benchmarks.history [time|device|host|open]`.

Each loop is a jitted Adam step with default settings and no barrier, and its peer is the same loop
with lazy mode off. The two take turns, and a figure is the median of the rounds' ratios.
"""

import contextlib
import itertools
import resource
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import toolkit

ROUNDS, ROUND_SECONDS, FEWEST_STEPS = 5, 0.6, 400
SIZES = {"tiny": (64, 2), "many arrays": (32, 23), "large": (1024, 2)}
MODES = contextlib.nullcontext, toolkit.lazy
DATA = np.random.default_rng(0).normal(size=(4096, 16)).astype(np.float32)


def training(width, depth, donate):
    """A jitted step, and a function that makes its first state."""
    shapes = [(16, width), *[(width, width)] * depth, (width, 1)]
    optimizer = optax.adam(1e-3)

    def loss_of(params, x):
        h = x
        for w, b in params:
            h = jnp.tanh(h @ w + b)
        return jnp.mean((h[:, 0] - x[:, 0]) ** 2)

    def step(state, x):
        params, moments = state
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    def start():
        normal = np.random.default_rng(1).standard_normal
        params = [(jnp.array(normal(s, "f") / s[0] ** 0.5), jnp.zeros(s[1])) for s in shapes]
        return jax.block_until_ready((params, optimizer.init(params)))

    return jax.jit(step, donate_argnums=(0,) * donate), start


def slices(steps):
    """The same NumPy batches, epoch after epoch."""
    return (DATA[i * 32 % len(DATA) :][:32] for i in range(steps))


def shuffled(steps):
    """NumPy batches that never come again."""
    rng = np.random.default_rng(2)
    return (DATA[rng.integers(len(DATA), size=32)] for _ in range(steps))


def on_device(steps):
    """Each is put on the device by the loop."""
    return map(jax.device_put, shuffled(steps))


def train(step, start, batches, mode):
    """The seconds that the loop took, and its last loss."""
    state = start()
    began = time.perf_counter()
    with mode():
        for batch in batches:
            state, loss = step(state, batch)
    jax.block_until_ready(state)
    return time.perf_counter() - began, loss


def step_time(*chosen):
    feeds = slices, shuffled, on_device
    print(f"{'':44}{'times the plain loop, with batches that are':>42}")
    print(f"{'':24}{'arrays':>8}{'plain, µs':>12}" + "".join(f"{f.__name__:>14}" for f in feeds))
    for name, donate in itertools.product(chosen or SIZES, (False, True)):
        step, start = training(*SIZES[name], donate)
        plain, ratios = [], []
        for feed in feeds:
            for mode in reversed(MODES):
                seconds, _ = train(step, start, feed(30), mode)
            steps = max(int(30 * ROUND_SECONDS / seconds), FEWEST_STEPS)
            rounds = [[train(step, start, feed(steps), m)[0] for m in MODES] for _ in range(ROUNDS)]
            plain.append(statistics.median(a for a, _ in rounds) / steps)
            ratios.append(statistics.median(b / a for a, b in rounds))
        label, arrays = name + ", donated" * donate, len(jax.tree.leaves(start()))
        row = f"{label:24}{arrays:8}{plain[0] * 1e6:12.0f}"
        print(row + "".join(f"{ratio:14.2f}" for ratio in ratios), flush=True)


def child(function, *args):
    """What a function of this module returns in a new process."""
    command = [sys.executable, "-m", __spec__.name, "--child", function.__name__, *args]
    return [float(word) for word in subprocess.check_output(command).split()]


def peak_of_live_arrays(mode):
    step, start = training(3072, 10, donate=True)
    state, peak = start(), 0
    with toolkit.lazy() if mode == "lazy" else contextlib.nullcontext():
        for batch in on_device(16):
            state, _ = step(state, batch)
            peak = max(peak, sum(x.nbytes for x in jax.live_arrays()))
    return [peak]


def device_memory():
    (eager,), (lazy,) = (child(peak_of_live_arrays, mode) for mode in ("eager", "lazy"))
    print(f"live arrays, with {eager / 2**30:.2f} GiB of donated state: {lazy / eager:.3f} times")


def growth_in_mib(budget, steps):
    step, start = training(*SIZES["tiny"], donate=True)
    train(step, start, shuffled(100), toolkit.lazy)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _, loss = train(
        step, start, shuffled(int(steps)), lambda: toolkit.lazy(history=int(budget) << 20)
    )
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    run = toolkit.history(loss)
    return grown / 1024, len(run), len(run.steps)


def host_memory(budget="512", steps="1000000"):
    grown, counted, kept = child(growth_in_mib, budget, steps)
    print(f"{counted:,.0f} steps, each with a new batch, within {budget} MiB: ", end="")
    print(f"the process grew by {grown:.0f} MiB, and {kept:,.0f} can be opened")


def for_a_minute(batches):
    end = time.perf_counter() + 60
    return itertools.takewhile(lambda _: time.perf_counter() < end, batches)


def opening(*chosen):
    for name in chosen or ("tiny", "large"):
        step, start = training(*SIZES[name], donate=True)
        took, loss = train(step, start, for_a_minute(slices(1 << 40)), toolkit.lazy)
        began = time.perf_counter()
        run = toolkit.history(loss)
        found, times = time.perf_counter() - began, []
        for number in [0, *np.random.default_rng(3).integers(len(run), size=12)]:
            began = time.perf_counter()
            jax.block_until_ready(run[number].graph.arguments)
            times.append(time.perf_counter() - began)
        worst = max(times[1:])  # The first one compiles.
        print(f"{name}, {len(run):,} steps in {took:.0f} s: {found:.2f} s to number them,", end=" ")
        print(f"and at worst {worst:.2f} s to open one: {(found + worst) / took:.1%} of the run")


PARTS = {"time": step_time, "device": device_memory, "host": host_memory, "open": opening}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(*globals()[sys.argv[2]](*sys.argv[3:]))
    else:
        for part in sys.argv[1:2] or PARTS:
            PARTS[part](*sys.argv[2:])
