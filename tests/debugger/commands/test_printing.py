"""Every kind of tensor prints, and its health is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax

import toolkit
from toolkit._values import Health, has_inf_or_nan, health


def on(value):
    return toolkit.debug(lambda x: x, value)


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda: jnp.zeros((0, 3)), "[]"),
        (lambda: jnp.float32(1.5), "1.5"),
        (lambda: jnp.array([True, False]), "[ True False]"),
        (lambda: jnp.array([1 + 2j]), "[(1+2j)]"),
        (lambda: jnp.array([1.5, jnp.nan], jnp.bfloat16), "[1.5 nan]"),
        (lambda: jnp.array([1.5, jnp.nan], jnp.float8_e4m3fn), "[1.5 nan]"),
        (lambda: jnp.array([-3, 7], jnp.int4), "[-3  7]"),
        (lambda: jax.random.key(7), "[0 7]"),
        (lambda: jax.random.key(7)[None], "[[0 7]]"),
    ],
)
def test_every_dtype(make, shown, tmp_path):
    debugger = on(make())
    assert str(debugger.command("pt x")).endswith(shown)
    for line in "pt x[..., None] -s -a", "ni x -d", "ev `x`", "lt -f has_inf_or_nan":
        assert debugger.command(line)._repr_html_()
    array = debugger.command(f"pt x -w {tmp_path}/x").data
    saved = np.load(tmp_path / "x")
    np.testing.assert_array_equal(saved, array.astype(saved.dtype))
    assert saved.dtype.kind != "V"


def test_elides_past_2000_elements_and_changes_nothing_global():
    options = np.get_printoptions()
    debugger = on(jnp.arange(2001))
    assert str(debugger.command("pt x")).endswith("[   0    1    2 ... 1998 1999 2000]")
    assert " 1000" in str(debugger.command("pt x[:2000]"))
    assert " 1000" in str(debugger.command("pt x -a"))
    assert " 1000" in str(debugger.command("ev `x` -a"))
    assert np.get_printoptions() == options


@pytest.mark.parametrize("shape", [(2, 3), (2, 2, 2), (50, 7, 8)])
def test_the_layout_is_numpys(shape):
    array = (np.arange(np.prod(shape), dtype=np.int32) % 10).reshape(shape)
    assert str(on(array).command("pt x")).endswith(str(array))


def test_many_axes_stay_short():
    assert on(np.zeros((2,) * 20, np.int8)).command("pt x").length < 3000


def test_a_range_includes_its_ends_as_they_round():
    assert "2 of 3" in str(on(jnp.array([0.1, 0.05, 0.100001])).command("pt x -r [0,0.1]"))


@given(arrays(np.float32, st.integers(0, 20)))
def test_health_counts_as_numpy_does(x):
    found, finite = health(x), x[np.isfinite(x)].astype(np.float64)
    kinds = np.isnan(x), np.isneginf(x), finite < 0, finite == 0, finite > 0, np.isposinf(x)
    assert found.counts == tuple(kind.sum() for kind in kinds)
    assert has_inf_or_nan(None, x) == (found.bad > 0)
    if finite.size:
        expected = finite.min(), finite.max(), finite.mean(), finite.std()
        assert (found.min, found.max, found.mean, found.std) == pytest.approx(expected)


def test_health_at_the_edges():
    assert health(np.array([2.0**1008, 2.0**1008])).mean == 2.0**1008
    assert health(np.array([complex(np.inf, np.nan), 3 + 4j])) == Health(
        1, 0, 0, 0, 1, 0, 5, 5, 5, 0
    )
    assert health(jax.random.key(0)) is None


UNARY = [lax.neg, lax.log, lax.exp, lax.sqrt, lax.tanh, lax.sin, jnp.square, jnp.flip]
UNARY += [lambda x: x**0, lambda x: x**-1, lambda x: x[:0].sum() + x, lambda x: x @ x + x]
UNARY += [lambda x: x.astype(jnp.int32).astype(x.dtype), lambda x: toolkit.name((x, -x), "n")[1]]
BINARY = [lax.add, lax.sub, lax.mul, lax.div, lax.max, lambda a, b: jnp.where(a > b, a, b)]
SPECIAL = st.sampled_from([0, 1, -2, 2.0**100, np.inf, -np.inf, np.nan])
PICKS = st.tuples(st.sampled_from(UNARY + BINARY), st.integers(0, 30), st.integers(0, 30))


@settings(max_examples=60)
@given(st.lists(PICKS, max_size=12), arrays(np.float32, (2, 2), elements=SPECIAL))
def test_the_sweep_agrees_with_reading_every_tensor(program, start):
    def fn(a, b):
        made = [a, b]
        for op, i, j in program:
            operands = made[i % len(made)], made[j % len(made)]
            made.append(op(*operands[: 1 + (op in BINARY)]))

    debugger = toolkit.debug(toolkit.trace(fn, *start), *start)
    expected = [t for t in debugger.command("lt -a").data if has_inf_or_nan(t, debugger.value(t))]
    assert debugger.command("lt -f has_inf_or_nan").data == expected


def test_a_long_loop_is_swept_by_one_program():
    def fn(x):
        def body(x, i):
            late = lax.cond(i == 120, lambda: jnp.log(x - x), lambda: x)
            inner = lax.while_loop(lambda y: jnp.isfinite(y) & (y < 3), lambda y: y + 1, late)
            return x + 1, inner

        return lax.scan(body, x, jnp.arange(150))

    debugger = toolkit.debug(fn, jnp.float32(0))
    bad = debugger.command("lt -f has_inf_or_nan").data
    assert debugger.replay.memory.computed < 10
    debugger.add_tensor_filter("stepwise", lambda *args: has_inf_or_nan(*args))
    assert bad == debugger.command("lt -f stepwise").data
    assert debugger.graph.tensor("late") in bad
