"""A library's function is one node that opens, whether or not JAX has jitted it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import toolkit

from .test_modules import close

X = jnp.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]])
LABELS = jnp.array([2, 0])


def objective(x):
    h = jax.nn.gelu(x * 2)
    probs = jax.nn.softmax(h)
    return optax.softmax_cross_entropy_with_integer_labels(probs + x, LABELS).sum()


@pytest.mark.parametrize(
    "fn",
    [
        objective,
        jax.grad(objective),
        jax.jit(jax.grad(objective)),
        jax.jit(jax.grad(jax.checkpoint(objective))),
    ],
    ids=["forward", "grad", "jit", "checkpoint"],
)
def test_each_function_is_one_node_with_the_right_value_and_gradient(fn):
    debugger = toolkit.debug(fn, X)
    graph, loss = debugger.graph, optax.softmax_cross_entropy_with_integer_labels
    forward = (
        n for n in graph.nodes if n.phase == "forward" and not n.name.startswith("recomputed")
    )
    assert [node.op for node in forward if node.op not in ("constant", "reduce_precision")] == [
        *("mul", "gelu", "softmax", "add", loss.__name__, "reduce_sum")
    ]
    h = jax.nn.gelu(X * 2)
    assert graph.node("softmax") is graph.node("probs")
    assert graph.node("gelu").line == objective.__code__.co_firstlineno + 1
    close(debugger.value("softmax"), jax.nn.softmax(h))
    close(debugger.value("softmax/exp"), jnp.exp(h - h.max(-1, keepdims=True)))
    close(debugger.gradient("h"), jax.grad(lambda h: loss(jax.nn.softmax(h) + X, LABELS).sum())(h))
    close(graph(), fn(X))


def test_a_chosen_name_goes_to_the_node_and_it_can_be_fed():
    graph = toolkit.trace(lambda x: toolkit.name(jax.nn.softmax(x), "p") * 2, X)
    assert graph.node("p").op == "softmax"
    close(graph.subgraph(["p"], ["mul"])(X), (2 * X,))
    close(graph.subgraph(["x"], ["p/exp"])(X), (jnp.exp(X - X.max(-1, keepdims=True)),))


def test_in_a_loop_under_grad():
    def f(x):
        return jax.lax.scan(lambda c, row: (jax.nn.softmax(c * row), None), x[0], x)[0][0]

    debugger = toolkit.debug(jax.jit(jax.grad(f)), X)
    close(debugger.value("softmax", iteration=1), jax.nn.softmax(jax.nn.softmax(X[0] ** 2) * X[1]))
    close(debugger.graph(X), jax.grad(f)(X))


def test_jnp_and_an_optimizer_stay_operations():
    def f(x):
        adam = optax.adam(0.1)
        return adam.update(x.mean(0), adam.init(x[0]))[0]

    assert {"reduce_sum", "sqrt"} <= {node.op for node in toolkit.trace(f, X).nodes}


def test_a_function_in_a_function():
    def f(q):
        return jax.nn.dot_product_attention(q, q, q).sum()

    q = X[:, None]
    debugger = toolkit.debug(jax.jit(jax.grad(f)), q)
    assert debugger.graph.node("softmax").parent.op == "dot_product_attention"
    close(debugger.value("softmax").reshape(2, 2), jax.nn.softmax(X @ X.T / 3**0.5))
    close(debugger.graph(), jax.grad(f)(q))


def test_an_edit_of_the_result_leaves_the_functions_own_derivative_alone():
    def f(x, change=lambda y: y):
        y = jax.scipy.stats.norm.pdf(x)  # It ends in `exp`, whose derivative reads its result.
        return jnp.sin(change(y)).sum()

    step = jax.grad(lambda x: f(x))
    debugger = toolkit.debug(jax.jit(step), X)
    assert debugger.graph.node("y").op == "pdf"
    expected = jax.grad(f)(X, jnp.cos)
    close(toolkit.intervene(step, {"pdf": jnp.cos})(X)[0], expected)
    edited = debugger.edit("y", jnp.cos)
    close(edited.replay.results()[0], expected)
    close(edited.value("pdf"), jnp.cos(jax.scipy.stats.norm.pdf(X)))
    with pytest.raises(toolkit.errors.UsageError, match="Edit it there, as x:0"):
        debugger.edit("y/x", jnp.cos)
