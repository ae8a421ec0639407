"""Where traces are cut, what is compiled, and how that is explained."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import toolkit
from benchmarks import workloads
from tests.runtime.support import assert_same, counting
from toolkit.runtime import RecompileWarning


def descend(w, x, rate=0.1):
    loss, slope = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
    return w - rate * slope, loss


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.normal(size=(3, 2)), "f"), jnp.asarray(rng.normal(size=(100, 4, 3)), "f")


def test_a_step_with_a_barrier_is_one_execution_and_compiles_stop():
    step, state = workloads.mlp()
    expected = state
    with counting() as whole, toolkit.lazy():
        for number in range(100):
            state = step(state)
            toolkit.barrier()
            if number == 2:
                early, third = toolkit.metrics().compiles, state
    assert whole.executions == 100
    assert toolkit.metrics().compiles == early
    for _ in range(3):
        expected = step(expected)
    assert_same(third, expected, rtol=1e-3, atol=1e-4)


def test_a_training_loop_with_no_barrier_is_cut_at_each_step(data):
    w, batches = data
    with counting() as counts, toolkit.lazy():
        for i in range(100):
            w, loss = descend(w, batches[i])
    assert counts.executions == 100
    assert counts.compiles <= 3
    assert toolkit.runtime.recall(loss).step == 99


def test_a_short_last_batch_costs_one_compile_and_no_notice():
    data, w = np.ones((100, 3), np.float32), jnp.ones(3)
    with warnings.catch_warnings(action="error"), counting() as counts, toolkit.lazy():
        for _ in range(6):
            for batch in np.split(data, [32, 64, 96]):
                w = w - 0.1 * jax.grad(lambda w, x: ((x @ w) ** 2).mean())(w, batch)
                toolkit.barrier()
    assert (counts.compiles, counts.executions) == (2, 24)


def test_a_long_chain_runs_in_pieces_that_repeat():
    with counting() as counts, toolkit.lazy():
        x = jnp.zeros(3)
        for _ in range(100_000):
            x = x + 1
    assert x.tolist() == [100_000] * 3
    assert counts.compiles <= 4
    assert len(toolkit.graph_of(x).nodes) < 5


def test_a_loop_that_python_cannot_see_is_cut_too(monkeypatch):
    monkeypatch.setattr("toolkit.runtime._record._session.LONGEST", 64)
    with counting() as counts, toolkit.lazy():
        total = sum([jnp.ones(3)] * 5000)
    assert total.tolist() == [5000] * 3
    assert counts.compiles <= 4


def test_layers_are_not_steps():
    def model(x):
        for _ in range(12):
            x = jnp.tanh(x * 2)
        return x

    with counting() as counts, toolkit.lazy():
        y = model(jnp.ones(3))
    assert counts.executions == 1
    assert [node.op for node in toolkit.graph_of(y).nodes].count("tanh") == 12


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x * (0.1 * i) + i,
        lambda x, i: (x + 1)[i % 40] * 2,
        lambda x, i: x[i : i + 3] * 2,
        lambda x, i: x[i : i + 9 : 2] * 2,
        lambda x, i: jnp.roll(x, i) * 2,
        lambda x, i: jnp.roll(x.reshape(5, 8), (-i, 3 * i), (0, 1)) * 2,
        lambda x, i: jax.grad(lambda v: jnp.roll(v, i) @ v**2)(x),
        lambda x, i: (x / 40) ** i + 1,
        lambda x, i: jnp.arange(3) ** (i % 19) + 1,
        lambda x, i: jnp.power(0.9, i) * x,
        lambda x, i: x.at[i].set(i) * 2,
        lambda x, i: jnp.zeros(9000).at[i : i + 8000].set(jnp.tile(x, 200))[:50],
        lambda x, i: sum((x + 2.0) * (2.0 if k % 2 else float(i)) for k in range(24)),
        lambda x, i: x * np.float32(i) + np.int32(i),
        lambda x, i: jax.random.normal(jax.random.fold_in(jax.random.key(0), i), (2,)),
        lambda x, i: jax.lax.scan(lambda c, v: (c + v, c), x[0] * i, x)[0] + 1,
    ],
)
def test_a_changing_scalar_costs_at_most_two_more_compiles(use):
    x, got = jnp.arange(40.0), []
    with counting() as counts, toolkit.lazy():
        for i in range(2, 30):
            got.append(use(x, i))
            toolkit.barrier()
    assert counts.compiles <= 3
    assert_same(got[::9], [use(x, i) for i in range(2, 30, 9)])


def test_reading_shapes_and_graphs_forces_nothing():
    with toolkit.lazy(), counting() as counts:
        x = jnp.ones((2, 3)) * 2
        _, key = jax.random.split(jax.random.key(0))
        facts = x.shape, x.dtype, x.ndim, x.size, x.nbytes, len(x), x.device, key.shape
        jnp.zeros_like(x), jax.eval_shape(jnp.sin, x), toolkit.trace(lambda v: v + x, x)
        assert all(node.pending for node in toolkit.graph_of(x).nodes)
        assert not x.is_ready()
    assert counts.executions == 0
    assert facts[:6] == ((2, 3), np.float32, 2, 6, 24, 2)


def test_a_jitted_step_is_dispatched_as_it_is(data):
    w, batches = data
    traces, x = [], batches[0]
    step = jax.jit(lambda w: traces.append(1) or descend(w, x)[0])
    expected = step(step(w))
    with counting() as counts, toolkit.lazy():
        got = step(step(w))
    assert (counts.compiles, counts.executions, len(traces)) == (0, 2, 1)
    assert_same(got, expected)


def test_a_trace_that_never_repeats_stops_compiling_and_says_why():
    rng, x = np.random.default_rng(0), jnp.ones(7)
    with warnings.catch_warnings(record=True) as caught, counting() as counts, toolkit.lazy():
        warnings.simplefilter("always")
        for _ in range(60):
            for choice in rng.integers(3, size=20):
                x = (jnp.sin, jnp.cos, jnp.tanh)[choice](x)
            toolkit.barrier()
    assert counts.compiles <= 6
    assert [w.category for w in caught] == [RecompileWarning]
    assert caught[0].filename == __file__


def test_metrics_name_the_line_of_a_cut_and_the_cause_of_a_compile():
    optimizer, w = optax.sgd(0.1), jnp.ones(64)
    with toolkit.lazy():
        for rows in 128, 37:
            batch = np.ones((rows, 64), np.float32)
            loss = optimizer.update(jnp.tanh(batch @ w).sum(), optimizer.init(w))[0]
            print(loss)
    text = str(toolkit.metrics())
    assert "`print(loss)` in test_cuts.py, line" in text
    assert "`batch` went from f32[128,64] to f32[37,64]" in text


def test_a_nested_trace_leaves_pending_work_alone():
    with toolkit.lazy():
        x = jnp.exp(jnp.arange(3.0))
        with counting() as counts:
            graph = toolkit.trace(lambda v: jnp.sin(v) * 2, jnp.ones(3))
        assert counts.executions == 0
        assert_same(graph(x), np.sin(np.exp(np.arange(3, dtype="f"))) * 2, rtol=1e-4)
