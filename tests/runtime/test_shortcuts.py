"""Calls that lazy mode has seen before give what eager JAX gives, and run all the user's code."""

import flax.linen as nn
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import toolkit
from tests.runtime.support import assert_same, both, counting

CALLS = [
    lambda x: x.reshape(np.int64(3), -1),
    lambda x: x.reshape([3, 2], order="F"),
    lambda x: x.reshape(x.shape).transpose().swapaxes(0, 1)[None].squeeze(axis=0),
    lambda x: (x.astype(x.dtype), x.astype(int), x.astype("bfloat16"), x.astype(float, copy=True)),
    lambda x: (jnp.asarray(x), jnp.asarray(x, x.dtype), jnp.asarray(x, jnp.float16)),
    lambda x: (x**1, x**-2, x**0.5, (x > 1) ** 2, x**True),
    lambda x: (np.float32(2) * x, x / np.float64(3), x + np.int64(1), jnp.maximum(x, np.int32(3))),
    lambda x: (jnp.einsum("ab,cb->ac", x, x), jnp.einsum("ab,cb->ca", x, x + 1)),
    lambda x: (jnp.clip(x, min=x[0] + 1), jnp.clip(x, max=2), jnp.sum(x, where=x > 2)),
    lambda x: (x * np.arange(3), np.ones((4, 2)) @ x, jnp.where(np.eye(2, 3) > 0, x, np.array(2))),
]


@pytest.mark.parametrize("call", CALLS)
def test_values_and_types(call):
    strong = jnp.arange(1.0, 7.0).reshape(2, 3)
    for x in strong, jnp.full((2, 3), 2.0):
        expected = call(x)
        with toolkit.lazy():
            for got in call(jnp.copy(x)), call(jnp.copy(x)):
                assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
            assert_same(got, expected)


@pytest.mark.parametrize(
    ("cast", "warning"),
    [
        (lambda x: x.astype(np.float64), UserWarning),
        (lambda x: jnp.asarray(x, "float64"), UserWarning),
        (lambda x: (x * 1j).astype(jnp.float32), Warning),
    ],
)
def test_a_cast_warns_every_time(cast, warning):
    with toolkit.lazy():
        for _ in range(2):
            with pytest.warns(warning):
                cast(jnp.ones(2) + 1)


def test_equal_arguments_of_another_type_are_not_mistaken():
    with toolkit.lazy():
        x = jnp.ones(2) + 1
        x.reshape(2, 1)
        with pytest.raises(TypeError, match="integer"):
            x.reshape(2.0, 1)


def test_a_real_array_and_a_lazy_one_share_a_program():
    x = jnp.ones(4, jnp.float32)
    with toolkit.lazy(), counting() as counts:
        for _ in range(3):
            x = x.reshape(2, 2).astype(jnp.float16).astype(jnp.float32).reshape(4) + 17
            toolkit.barrier()
    assert (counts.compiles, x.tolist()) == (1, [52] * 4)


def test_einsum_runs_the_users_dot_general():
    calls = []

    def dot_general(*args, **kwargs):
        calls.append(scale := len(calls) + 2)
        return scale * jax.lax.dot_general(*args, **kwargs)

    with toolkit.lazy():
        x = jnp.ones(2) + 0
        assert jnp.einsum("i,i", x, x) == 2
        assert jnp.einsum("i,i", x, x, _dot_general=dot_general) == 4


@pytest.mark.parametrize("layer", [nn.Dense, nn.DenseGeneral])
def test_flax_still_checks_shapes_and_runs_the_users_initializer(layer):
    x, calls = jnp.ones(3), []
    params = {"params": {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)}}

    def counted(key, shape, dtype):
        calls.append(shape)
        return jnp.zeros(shape, dtype)

    with toolkit.lazy():
        for turn in 1, 2:
            assert layer(2).apply(params, x).tolist() == [4, 4]
            layer(2, kernel_init=counted).apply(params, x)
            assert len(calls) == turn
            with pytest.raises(nn.module.errors.ScopeParamShapeError):
                layer(4).apply(params, x)


def test_numpy_operands_and_indices_are_read_when_they_are_given():
    data, rows = np.ones(3, "f"), np.array([0, 1])
    with toolkit.lazy():
        x = jnp.arange(3.0)
        got = jnp.add(x, data), x[rows], jnp.zeros((2, 3)).at[1].set(data)[1]
        data[:], rows[:] = 7, 2
    assert [x.tolist() for x in got] == [[1, 2, 3], [0, 1], [1, 1, 1]]


ITEMS = st.one_of(
    st.integers(-5, 4),
    st.sampled_from([None, ..., slice(None), slice(1, -1), np.array([True, False, True])]),
    st.sampled_from([np.array([-1, 7]), np.array([[2], [0]], np.uint8), np.array(9)]),
    st.sampled_from([jnp.array([1, -9]), jnp.array(-2), jnp.array(6)]),
)


@hypothesis.settings(max_examples=50)
@hypothesis.given(
    st.lists(ITEMS, min_size=1, max_size=3).map(tuple),
    st.sampled_from(["get", "get", "get", "set", "add", "multiply", "min", "max"]),
    st.sampled_from([2.5, np.array([2.5])]),
    st.booleans(),
)
def test_indexing_is_eager_jaxs_and_its_graph_gives_the_same(index, method, value, is_real):
    def program():
        x = jnp.asarray(np.arange(12, dtype="f").reshape(3, 4))
        x = x if is_real else x + 1
        try:
            return -x[index] if method == "get" else getattr(x.at[index], method)(value)
        except (IndexError, ValueError) as error:
            return type(error)

    got, expected = both(program)
    assert_same(got, expected)
    if isinstance(got, jax.Array):
        assert_same(toolkit.debug(got).replay.results()[0], expected)
