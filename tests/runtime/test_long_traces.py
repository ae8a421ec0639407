"""Loops that Python unrolls into one trace, which XLA would take minutes to compile."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import toolkit
from tests.runtime.support import assert_same, counting
from toolkit.runtime._compile import _periods, _policy, _program


@pytest.fixture
def compiled(monkeypatch):
    """The number of operations in each program that is built."""
    sizes, original = [], _program._fused

    def fused(group, *rest):
        sizes.append(len(group))
        return original(group, *rest)

    monkeypatch.setattr(_program, "_fused", fused)
    return sizes


@pytest.fixture
def always_fused(monkeypatch):
    monkeypatch.setattr(_policy, "_LAUNCH", 1e6)


def unseen_loop(step, state, turns):
    """Like a loop in a library, a comprehension has no steps to be cut at."""
    return [state := step(state) for _ in range(turns)][-1]


def spring(state):
    x, v = state
    return x + 0.01 * v, v - 0.01 * x * x * x


def walk(state):
    key, used = jax.random.split(state[0])
    return key, state[1] + jax.random.normal(used, (3,))


@pytest.mark.parametrize("committed", [False, True])
def test_the_turns_of_a_loop_share_one_program(compiled, committed):
    x = jax.device_put(jnp.ones(3), jax.devices()[1]) if committed else jnp.ones(3)
    with counting() as counts, toolkit.lazy():
        got = unseen_loop(spring, (x, jnp.zeros(3)), 1500)
    assert counts.ops > 9000 and counts.compiles <= 10 and sum(compiled) < 1500
    expected = unseen_loop(spring, (x, jnp.zeros(3)), 1500)
    assert_same(got, expected, rtol=1e-3, atol=1e-3)
    assert [(a.sharding, a.committed) for a in got] == [(b.sharding, b.committed) for b in expected]


def test_a_few_costly_turns_share_one_too(compiled, always_fused):
    with toolkit.lazy():
        got = unseen_loop(walk, (jax.random.key(0), jnp.zeros(3)), 40)[1]
    assert max(compiled) < 20
    assert_same(got, unseen_loop(walk, (jax.random.key(0), jnp.zeros(3)), 40)[1])


def test_a_small_jitted_step_in_such_a_loop(compiled):
    step = jax.jit(lambda state: spring(spring(spring(state))))
    with toolkit.lazy():
        got = unseen_loop(step, (jnp.ones(3) * 1, jnp.zeros(3)), 300)
    assert sum(compiled) < 50
    assert_same(got, unseen_loop(step, (jnp.ones(3), jnp.zeros(3)), 300), rtol=1e-3, atol=1e-3)


def test_the_gradient_of_a_long_recurrence(compiled):
    xs = list(np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32))

    def loss(w, scan=False):
        def cell(h, x):
            return 0.9 * jnp.tanh(h @ w + x) + 0.1 * h

        h = jnp.ones(4)
        if scan:
            return jax.lax.scan(lambda h, x: (cell(h, x), None), h, np.stack(xs))[0].sum()
        return [h := cell(h, x) for x in xs][-1].sum()

    with counting() as counts, toolkit.lazy():
        got = jax.grad(loss)(jnp.eye(4))
    assert sum(compiled) < counts.ops / 3
    assert_same(got, jax.grad(loss)(jnp.eye(4), scan=True), rtol=1e-4)


def test_a_costly_trace_with_no_period_is_not_fused_until_it_repeats(compiled):
    sizes = np.random.default_rng(0).integers(1, 4, 80).tolist()
    with toolkit.lazy():
        got = [jax.random.uniform(jax.random.key(i), (n,)) for i, n in enumerate(sizes)]
    assert not compiled
    assert_same(got[-1], jax.random.uniform(jax.random.key(79), (sizes[-1],)))


def test_a_deep_chain_leaves_xla_nothing_to_complain_of(capfd):
    a = b = jnp.ones(3)
    with toolkit.lazy():
        a, b = unseen_loop(lambda s: (jnp.maximum(*s) - s[1], jnp.abs(sum(s)) * 0.5), (a, b), 80)
    assert np.isfinite(b).all() and "simplifier" not in capfd.readouterr().err


class Fake:
    def __init__(self, label, cost):
        self.label, self.derived = label, {"cost": cost}


FAKES = [Fake(label, cost) for label, cost in zip("abcde", (1, 1, 2, 30, 200))]
stretches = st.tuples(st.lists(st.sampled_from(FAKES), min_size=1, max_size=9), st.integers(1, 300))


@hypothesis.given(st.lists(stretches, min_size=1, max_size=4))
def test_pieces_cover_a_trace_in_order_and_few_of_them_differ(loops):
    ops = [op for body, turns in loops for op in body * turns]
    pieces = _periods.pieces(ops)
    assert [at for piece in pieces for at in piece] == list(range(len(ops)))
    assert all(pieces)
    assert len({tuple(ops[p.start : p.stop]) for p in pieces}) <= 4 * len(loops) + 1


def test_iterating_a_long_array(compiled, always_fused):
    with toolkit.lazy():
        x = jnp.arange(1550.0) % 7
        total, rows = sum(v * v for v in x), list(x[:230] * 2)
    assert max(compiled) < 700 and len(compiled) <= 5
    if jax.__version_info__ >= (0, 12):  # Older JAX records a slice for each row.
        assert sum(compiled) < 1500
    assert total == sum(i % 7 * (i % 7) for i in range(1550))
    assert np.stack(rows).tolist() == [i % 7 * 2 for i in range(230)]
