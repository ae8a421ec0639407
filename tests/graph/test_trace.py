"""A traced graph is the function."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit

X = jnp.arange(1.0, 4.0)


def test_trees_keywords_and_fixed_arguments():
    def f(params, x, *, mode, times, scale):
        for _ in range(times):
            x = x * params["w"] * scale
        return {"y": x if mode == "plain" else -x, "mode": mode}

    graph = toolkit.trace(f, {"w": X}, X, mode="plain", times=2, scale=0.5)
    assert [t.node.name for t in graph.inputs] == ["params/w", "x", "scale"]
    result = graph({"w": X}, 2 * X, mode="plain", times=2, scale=2.0)
    assert (result["y"].tolist(), result["mode"]) == ([8, 64, 216], "plain")
    with pytest.raises(ValueError, match="traced with 2 where it is now given 3"):
        graph({"w": X}, X, mode="plain", times=3, scale=2.0)


def test_a_number_is_an_input_where_it_can_be():
    assert toolkit.trace(lambda x, i: x[i], X, 0)(X, 2) == 3


def test_an_equinox_model_as_argument_and_as_function():
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    graph = toolkit.trace(eqx.filter_jit(lambda model, x: (model(x), model)), model, X)
    result, same = graph(model, X)
    np.testing.assert_allclose(result, model(X), 1e-6)
    assert same.activation is model.activation
    assert graph.node("MLP/Linear_1/dot_general").inputs[0].name == "model/layers/1/weight:0"
    assert toolkit.trace(model, X).node("layers/0/weight").op == "constant"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_captured_values_are_captured_by_value(wrap):
    table, scale = np.ones(3, np.float32), np.array(2.0, np.float32)
    graph = toolkit.trace(wrap(lambda x: x * table * scale), X)
    table[:], scale[...] = 0, 0
    assert graph(X).tolist() == [2, 4, 6]


def test_tracing_leaves_pending_work_alone():
    with toolkit.lazy():
        pending, scalar = X * 2, X.sum()
        before = toolkit.metrics().executions
        graph = toolkit.trace(lambda x: x + pending * scalar, pending)
        assert toolkit.metrics().executions == before
        assert not pending.is_ready()
        result = graph(X)
    assert result.tolist() == [13, 26, 39]


def test_a_graph_composes():
    def f(x):
        return jax.lax.scan(lambda c, v: (c * jax.nn.relu(v) + v, None), 1.0, x)[0]

    graph, batch = toolkit.trace(f, X), jnp.stack([X, X - 2])
    for transform, x in (jax.jit, X), (jax.grad, X - 2), (jax.vmap, batch), (jax.hessian, X):
        np.testing.assert_allclose(transform(graph)(x), transform(f)(x))
    assert toolkit.trace(graph, X)(X) == f(X)


def test_repeated_calls_compile_once(caplog):
    graph = toolkit.trace(lambda x: jnp.tanh(x).sum() * 3, X)
    with jax.log_compiles():
        for _ in range(3):
            graph(X)
    assert sum("Compiling" in record.message for record in caplog.records) == 1


def test_a_graph_from_lazy_mode_runs():
    with toolkit.lazy():
        graph = toolkit.graph_of(jnp.square(X) + 1)
    assert (graph().tolist(), graph(2 * X).tolist()) == ([2, 5, 10], [5, 17, 37])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X,), "takes 2 positional arguments, not 1. Its inputs are p/w, x"),
        (({"v": X}, X), "Argument 0 of this graph must have the structure"),
        (({"w": X}, X[:2]), r"x must be f32\[3\], but has shape \(2,\)"),
        (({"w": X}, jnp.arange(3)), r"x must be f32\[3\], not i32\[3\]"),
        (({"w": "text"}, X), "p/w must be an array"),
    ],
)
def test_wrong_arguments(args, message):
    graph = toolkit.trace(lambda p, x: p["w"] * x, {"w": X}, X)
    with pytest.raises(toolkit.ToolkitError, match=message):
        graph(*args)


def test_the_functions_own_error_is_raised():
    with pytest.raises(TypeError, match="incompatible shapes"):
        toolkit.trace(lambda x, k: x * k + x[:2], X, 2)
    with pytest.raises(toolkit.ToolkitError, match="graph_of"):
        toolkit.trace(X)


@pytest.mark.parametrize("fn", [lambda x: jnp.log(x), jax.nn.log_softmax])
def test_a_function_that_is_jitted_with_compiler_options(fn):
    jitted = jax.jit(fn, compiler_options={"xla_embed_ir_in_executable": False})
    x = jnp.array([1.0, 2.0])
    for outer in jitted, lambda x: jitted(x * 2):
        for graph in toolkit.trace(outer, x), toolkit.debug(outer, x).graph:
            np.testing.assert_allclose(graph(x), outer(x), rtol=1e-6)
        assert toolkit.why(outer, x.at[1].set(jnp.nan)).index == (1,)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.custom_jvp, jax.checkpoint])
@pytest.mark.parametrize("make", [toolkit.trace, lambda fn, x: toolkit.debug(fn, x).graph])
def test_a_later_write_to_a_captured_numpy_array_changes_no_graph(wrap, make):
    table, x = np.ones(2, np.float32), jnp.array([1.0, 2.0])

    def scale(x):
        return jax.jit(lambda x: toolkit.name(x * table, "scaled").sum())(x)

    if hasattr(fn := wrap(scale), "defjvps"):
        fn.defjvps(lambda tangent, *_: tangent.sum())
    graph = make(lambda x: fn(x), x)
    table[:] = 7
    assert graph(x) == 3
    assert toolkit.debug(graph, x).value("scaled").tolist() == [1, 2]


def test_a_number_that_a_library_refuses_as_a_tracer_is_fixed():
    attn, x = eqx.nn.MultiheadAttention(1, 2, key=jax.random.key(0)), jnp.eye(2)
    graph = toolkit.trace(lambda attn, x: attn(x, x, x), attn, x)  # Its dropout needs `p == 0`.
    assert jnp.allclose(graph(attn, x), attn(x, x, x), atol=1e-3)
