"""A pattern runs unfused until that has cost what compiling would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from tests.runtime.support import assert_same, both, counting


def fused_sizes(program):
    before = toolkit.metrics().compiled
    with toolkit.lazy():
        program()
    return [x.ops for x in toolkit.metrics().compiled if not any(x is y for y in before)]


def test_a_short_loop_over_elements_compiles_only_its_few_operations():
    def solve():
        a, b = jnp.full(150, -1.0), jnp.full(150, 4.0)
        for i in range(1, 150):
            b = b.at[i].add(-a[i] / b[i - 1] * a[i - 1])
        return b

    with counting() as counts:
        assert fused_sizes(solve) == []
    assert counts.compiles <= 10
    assert_same(*both(solve))


def test_a_long_pattern_is_fused_once_it_has_run_often_enough():
    def steps(count):
        x = jnp.ones(11)
        for _ in range(count):
            for _ in range(60):
                x = jnp.sin(x) * 1.01
            toolkit.barrier()

    assert fused_sizes(lambda: steps(10)) == []
    assert fused_sizes(lambda: steps(100)) == [120]


def test_large_arrays_earn_their_program_at_once():
    def step(x=np.ones(2_000_000, "f")):  # noqa: B008
        x = jnp.asarray(x)
        return [x := jnp.sin(x) * 1.01 for _ in range(50)][-1]

    results = []
    assert fused_sizes(lambda: results.append(step())) == [100]


def test_a_loop_that_sometimes_does_more_has_one_pattern():
    def program():
        x = jnp.ones(13)
        for i in range(15_000):
            x = jnp.tanh(x * 1.01 + 0.1)
            if i % 7 == 0:
                x = x - 0.2

    assert len(fused_sizes(program)) == 1


def test_a_tiny_jitted_step_runs_as_it_is():
    advance = jax.jit(lambda x: x * 0.5 + 1)

    def program():
        x = jnp.ones(17)
        for _ in range(50):
            x = advance(x)
        assert not toolkit.runtime.is_lazy(x)

    with counting() as counts:
        assert len(fused_sizes(program)) <= 1
    assert counts.executions == 50


def test_the_warning_about_ragged_batches_names_their_shapes():
    with pytest.warns(toolkit.RecompileWarning, match=r"`batch` went from f32\[22\] to f32\[23\]"):
        fused_sizes(
            lambda: ragged([jnp.asarray(np.ones(rows, "f")) for rows in range(20, 25)]),
        )


def ragged(batches):
    for batch in batches:
        float(jnp.sum(jnp.tanh(batch)))
