"""How often `run.why()` names the step and the cause of a finite fault, and what that costs.

The runs are the project's own, and their labels are model-labelled. Give `score` or `cost` to run
one half.
"""

import subprocess
import sys
import time

import jax
import numpy as np
import optax

import toolkit
from tests.analysis.spikes import other_styles, runs  # noqa: F401

from . import workloads

STEPS, FAULT = 2000, 1500


def score():
    right = wrong = alarms = 0
    for name, case in runs.FAULTS.items():
        found = runs.run_of(case.train).why()
        mistakes = case.faults_in(found)
        right, wrong = right + (not mistakes), wrong + bool(mistakes and found and found.sure)
        print(f"{name:40}{'; '.join(mistakes)[:200] or 'right'}", flush=True)
    for name, train in runs.HEALTHY.items():
        found = runs.run_of(train).why()
        alarms += found is not None
        print(f"{name:40}{found.document.title if found else 'no alarm'}", flush=True)
    print(f"Of {len(runs.FAULTS)} faults, {right} are right, and {wrong} are wrong though sure.")
    print(f"Of {len(runs.HEALTHY)} healthy runs, {alarms} raise an alarm.")


def explain(fault, steps=STEPS):
    """The seconds of the first jit call, of a replay to the spike, and of its diagnosis."""
    model, at, rng = workloads._Transformer(), steps * FAULT // STEPS, np.random.default_rng(0)
    centres, labels = 0.1 * rng.normal(size=(10, 1, 128)), rng.integers(0, 10, (32, 16))
    pool = (centres[labels] + rng.normal(size=(32, 16, 64, 128))).astype(np.float32)
    pool[:, 2:4] = pool[:, :2]
    labels[:, 2:4] = (
        labels[:, :2] + 1
    ) % 10  # The same rows with two labels keep the loss above 0.
    optimizer = optax.adam(
        optax.piecewise_constant_schedule(1e-4, {at: 300} if fault == "rate" else {})
    )

    def loss_fn(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    @jax.jit
    def train_step(params, opt_state, x, y):
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    params = jax.jit(model.init)(jax.random.key(0), pool[0])
    opt_state = jax.block_until_ready(optimizer.init(params))
    start = time.perf_counter()
    jax.block_until_ready(train_step(params, opt_state, pool[0], labels[0]))
    first_call = time.perf_counter() - start
    with toolkit.lazy():
        for i in range(steps):
            x, y = pool[i % 32], labels[i % 32].copy()
            y[[5, 9, 12]] = (y[[5, 9, 12]] + 3 * (fault == "rows" and i == at)) % 10
            params, opt_state, loss = train_step(params, opt_state, x, y)
    jax.block_until_ready(loss)
    start = time.perf_counter()
    found = toolkit.history(loss).why()
    explaining = time.perf_counter() - start
    assert found.sure and found.step == at, found
    start = time.perf_counter()
    toolkit.history(loss)[at]
    return first_call, time.perf_counter() - start, explaining


def cost():
    print(f"\nA Transformer, {STEPS:,} steps  first jit call, s  opening, s  why, s  ratio")
    for fault, title in ("rows", "wrong labels"), ("rate", "a learning rate that jumps"):
        command = [sys.executable, "-m", __spec__.name, "--child", fault]
        first, opening, why = map(float, subprocess.check_output(command).split())
        print(f"{title:28}{first:17.1f}{opening:12.1f}{why:8.1f}{why / first:7.1f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(*explain(sys.argv[2], *map(int, sys.argv[3:])))
    for half in score, cost:
        if sys.argv[1:] in ([], [half.__name__]):
            half()
