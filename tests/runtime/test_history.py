"""What lazy mode remembers, for how long, and what it lets go."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from tests.runtime.support import assert_same
from toolkit.errors import NoHistoryError
from toolkit.runtime import recall
from toolkit.runtime._state import RUNTIME


def names(x):
    return [node.name for node in toolkit.graph_of(x).nodes if node.op != "constant"]


def test_cuts_are_invisible():
    params, x = {"dense": {"kernel": jnp.ones((3, 2))}}, np.ones((4, 3))
    with toolkit.lazy():
        h = jnp.tanh(x @ params["dense"]["kernel"])
        print(h)
    with toolkit.lazy():
        loss = h.sum()
    assert sorted(names(loss)) == ["dot_general", "h", "loss", "params/dense/kernel", "x"]
    assert toolkit.graph_of(loss)() == pytest.approx(8 * np.tanh(3))


@pytest.mark.parametrize("ending", ["barrier", "read", "nothing"])
@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f], ids=["jit", "plain"])
def test_history_stops_at_the_start_of_a_step(ending, compile_):
    step = compile_(lambda w: w - 0.1 * jax.grad(lambda v: (v**2).sum())(w))
    w = jnp.ones(3)
    with toolkit.lazy():
        for _ in range(10):
            w = step(w)
            if ending == "barrier":
                toolkit.barrier()
            elif ending == "read":
                float(w.sum())
    last, third = recall(w), recall(w, step=3)
    assert (last.step, third.step) == (9, 3)
    assert [tensor.node.name for tensor in last.graph.inputs] == ["w"]
    np.testing.assert_allclose(last.graph.arguments[0], 0.8**9, rtol=1e-5)
    np.testing.assert_allclose(third.graph(), 0.8**4, rtol=1e-5)
    with pytest.raises(NoHistoryError, match="steps kept are 0 to 9"):
        recall(w, step=40)


def test_a_small_jitted_step_is_a_step_when_it_is_fused():
    step = jax.jit(lambda w: w + 1)
    with toolkit.lazy():
        w = jnp.zeros(3)
        for _ in range(5):
            w = step(w)
    assert recall(w).step == 4


def test_inputs_keep_their_names_when_the_first_trace_has_others():
    batches, seed = np.ones((5, 4, 3), "float32"), jnp.ones((3, 2))
    with toolkit.lazy():
        kernel = seed * 2
        for x in batches:
            kernel = kernel + (x @ kernel).sum()
            toolkit.barrier()
    shapes = {tensor.node.name: tensor.shape for tensor in recall(kernel).graph.inputs}
    assert shapes == {"x": (4, 3), "kernel": (3, 2)}


def test_steps_are_batches_and_not_epochs():
    w = jnp.ones(3)
    with toolkit.lazy():
        for _epoch in range(3):
            for _batch in range(5):
                w = w - 0.1 * jax.grad(lambda v: sum([v[0], v[1], v[2]]))(w)
                w = jax.tree.map(lambda v: v * 1, [w, w])[0]
    assert recall(w).step == 14


@pytest.mark.parametrize("bad_step", [0, 1, 412, 990])
@pytest.mark.parametrize("form", ["barrier", "donating", "small"])
def test_why_finds_the_step(form, bad_step):
    def update(state, divisor):
        w, best = state
        return w * 0.5 + (divisor - divisor) / divisor, jnp.minimum(best, jnp.inf)

    step = jax.jit(update, donate_argnums=0) if form == "donating" else update
    state = jnp.ones(3), jnp.full(2, jnp.inf)
    with toolkit.lazy():
        for number in range(1000):
            state = step(state, jnp.float32(number != bad_step))
            if form == "barrier":
                toolkit.barrier()
    assert toolkit.why(state[0]).step == bad_step


def test_history_keeps_to_its_budget_and_frees_the_oldest():
    x, first = jnp.zeros(1 << 16), None
    with toolkit.lazy(history=1 << 20):
        for _ in range(20):
            x = jnp.sin(x) + 1
            toolkit.barrier(wait=True)
            first = first or weakref.ref(toolkit.materialize(x))
            assert RUNTIME.log.nbytes <= 1 << 20
    assert first() is None
    assert recall(x, step=18).step == 18


def test_a_step_too_large_for_the_budget_gives_the_reason():
    with toolkit.lazy(history=1000, disk=0):
        big = jnp.asarray(np.ones(1000, np.float32))
        y = jnp.exp(big).sum()
    assert toolkit.debug(y).value("exp").shape == (1000,)
    with toolkit.lazy(history=1000, disk=0):
        del big
        gc.collect()
    with pytest.raises(toolkit.ToolkitError, match="history budget"):
        toolkit.debug(y).value("exp")


def test_no_history_frees_inputs_without_the_garbage_collector():
    gc.disable()
    try:
        x = jnp.ones(3)
        watched = weakref.ref(x)
        with toolkit.lazy(history=0):
            y = jax.grad(lambda v: jax.nn.relu(v).sum())(x) + 1
        del x
        assert watched() is None
    finally:
        gc.enable()
    with pytest.raises(NoHistoryError, match="history=0"):
        toolkit.graph_of(y)


def test_an_input_that_no_result_needs_is_let_go():
    used, unused = jnp.ones(3), jnp.ones(4)
    watched = weakref.ref(unused)
    with toolkit.lazy():
        jnp.sin(unused)
        y = used * 2
    del unused
    assert watched() is None
    assert y.tolist() == [2, 2, 2]


def test_donated_and_changed_inputs_are_snapshotted():
    step = jax.jit(lambda w, x: w * x, donate_argnums=0)
    w, x = jnp.full(3, 2.0), np.full(3, 3.0, np.float32)
    with toolkit.lazy():
        y = step(w, x).block_until_ready()
    x[:] = 0
    assert w.is_deleted()
    assert toolkit.graph_of(y)().tolist() == [6, 6, 6]


def test_a_custom_rule_survives_in_the_graph():
    @jax.custom_vjp
    def clip(x):
        return x

    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    x = jnp.full(2, 3.0)
    with toolkit.lazy():
        loss = (clip(x * 2) ** 2).sum()
    assert jax.grad(toolkit.graph_of(loss))(x).tolist() == [2, 2]


@pytest.mark.parametrize("value", [jnp.ones(2), 3.0, {"a": "text"}])
def test_something_with_no_history_gets_the_way_out(value):
    with pytest.raises(NoHistoryError, match="%lazy on"):
        toolkit.graph_of(value)


def test_what_a_jitted_function_captured_is_not_kept_by_its_result():
    table = jnp.ones(5000)
    watched = weakref.ref(table)
    with toolkit.lazy(history=0):
        total = jax.jit(lambda v, table=table: (v * table).sum())(2.0)
    del table
    gc.collect()
    assert (watched(), total) == (None, 10_000)


def test_a_bad_batch_is_blamed_as_an_input_at_its_step():
    step = jax.jit(lambda w, batch: w - 0.1 * jax.grad(lambda w: ((batch @ w) ** 2).mean())(w))
    w, batch = jnp.ones(2), np.ones((3, 2), np.float32)
    with toolkit.lazy():
        for number in range(400):
            batch[1, 0] = np.nan if number == 212 else 1
            w = step(w, batch).block_until_ready()
    diagnosis = toolkit.why(w)
    assert (diagnosis.step, diagnosis.phase, diagnosis.index) == (212, "input", (1, 0))


def test_why_finds_the_step_when_the_budget_holds_few_states():
    w = jnp.ones(100_000)
    with toolkit.lazy(history=3_000_000):
        for number in range(100):
            w = w * 0.9 + jnp.sqrt(jnp.float32(40 - number))
            toolkit.barrier()
    assert toolkit.why(w).step == 41


def test_donated_inputs_of_every_kind_come_back_as_they_were():
    def make():
        large = jnp.arange(300_000.0).reshape(3, -1)
        small = jnp.asarray(2.0), jnp.arange(6).reshape(2, 3), jnp.ones(0), jnp.ones(2, "bfloat16")
        return large, *small, jnp.arange(4.0), jnp.array([True])

    step = jax.jit(lambda state: [x[::-1] if x.ndim else -x for x in state], donate_argnums=0)
    state = make()
    with toolkit.lazy():
        after = step(state)
    graph = toolkit.graph_of(after)
    assert state[0].is_deleted() and state[2].is_deleted()
    assert_same(graph(), step(make()))
    assert list(map(jax.typeof, graph.arguments)) == list(map(jax.typeof, make()))


def test_a_step_replays_when_its_program_computes_more_than_was_held():
    w, mean, batches = jnp.ones(3), jnp.zeros(3), [jnp.full(3, float(i)) for i in range(8)]
    with toolkit.lazy():
        for i, x in enumerate(batches):
            w, new = 2 * w, mean + x
            if i >= 4:
                del new
            toolkit.barrier()
    for step in 5, 6:
        assert_same(recall(w, step).results[0], jnp.full(3, 2.0 ** (step + 1)))
