"""One graph with symbolic sizes agrees with its function at every size."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit


def spec(text, dtype=jnp.float32, **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(text, **options), dtype)


def sample(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def agree(graph, fn, *args):
    def check(got, expected):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got, expected, 1e-4, 1e-5)

    jax.tree.map(check, graph(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize(
    ("reductions", "shapes"),
    [
        ("sum mean prod var std all any count_nonzero", [(0, 3), (1, 1), (4, 5)]),
        ("max min argmax argmin ptp cumsum nanmean", [(1, 1), (2, 3), (7, 2)]),
    ],
)
def test_whole_tensor_reductions(reductions, shapes):
    def f(x):
        return {word: getattr(jnp, word)(x) for word in reductions.split()}

    graph = toolkit.trace(f, spec("a, b"))
    for shape in shapes:
        agree(graph, f, sample(*shape))


@pytest.mark.parametrize("extreme", [jnp.max, jnp.min])
def test_the_extreme_of_no_elements_is_refused_as_in_jax(extreme):
    with pytest.raises(toolkit.errors.UsageError, match="reduces an empty axis"):
        toolkit.trace(extreme, spec("n, 3"))(sample(0, 3))

    def defined(x):
        return extreme(x, initial=2.0), extreme(x, axis=1), jax.nn.logsumexp(x)

    agree(toolkit.trace(defined, spec("n, 3")), defined, sample(0, 3))


@jax.custom_vjp
def scaled_back(x):
    return x.sum(0)


scaled_back.defvjp(lambda x: (x.sum(0), x), lambda x, g: (x * g / x.shape[0],))


def control(x):
    total, rows = jax.lax.scan(lambda c, row: (c * 0.5 + row, jnp.tanh(c)), x[0], x)
    flat = jax.lax.cond(total[0] > 0, jnp.ravel, lambda r: r.T.reshape(-1), rows)
    return jax.lax.fori_loop(0, x.shape[0], lambda i, s: s + x[i, 0], flat @ jnp.arange(flat.size))


FUNCTIONS = {
    "control flow": control,
    "gradient of a scan": jax.grad(
        lambda x: jax.lax.scan(lambda c, r: (c * r, None), x[0], x)[0].sum()
    ),
    "indexing": lambda x: jnp.concatenate([x[1:], x[::-1], jnp.pad(x, ((1, 0), (0, 0)))])[:, ::2],
    "library": lambda x: jnp.sort(jnp.where(x > 0, jax.nn.log_softmax(x, 0), x.shape[0]), 0),
    "solve": lambda x: jnp.linalg.solve(x @ x.T + jnp.eye(x.shape[0]), x),
    "random": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_other_functions(function):
    graph = toolkit.trace(FUNCTIONS[function], spec("n, 3"))
    for rows in 1, 4:
        agree(graph, FUNCTIONS[function], sample(rows, 3))


def test_custom_rules_survive_in_a_symbolic_graph():
    def f(x):
        return (scaled_back(jax.nn.relu(x)) ** 2).sum() + jax.nn.relu(x).sum()

    x = sample(4, 3) * np.float32([1, 0, 1])
    graph = toolkit.trace(f, spec("n, 3"))
    agree(jax.grad(graph), jax.grad(f), x)
    agree(jax.vmap(graph), jax.vmap(f), sample(2, 5, 3))


def test_a_transformers_loss_and_gradient():
    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(7, 8)(tokens)
            mask = nn.make_causal_mask(tokens)
            x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
            return nn.Dense(7)(nn.gelu(nn.Dense(8)(x)))

    @jax.value_and_grad
    def f(params, tokens):
        logs = jax.nn.log_softmax(Transformer().apply(params, tokens))
        return -jnp.take_along_axis(logs, tokens[..., None], -1).mean()

    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), jnp.zeros((1, 2), int))
    graph = toolkit.trace(f, shapes, spec("batch, length", jnp.int32))
    assert graph.tensor("logs").type == "f32[batch,length,7]"
    params = jax.tree.map(lambda s: sample(*s.shape), shapes)
    for batch, length in (1, 1), (2, 5), (3, 2):
        agree(graph, f, params, np.arange(batch * length, dtype=np.int32).reshape(batch, -1) % 7)


def test_sizes_that_do_not_fit():
    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 2"])
    specs = (jax.ShapeDtypeStruct((size,), jnp.float32) for size in (2 * n, n + 1))
    graph = toolkit.trace(lambda x, y: x.reshape(-1, 2).sum(1) + y[1:], *specs)
    assert graph(np.ones(4), np.ones(3)).tolist() == [3, 3]
    with pytest.raises(toolkit.ToolkitError, match=r"must be f32\[.*with n = \d, but has shape"):
        graph(np.ones(4), np.ones(4))
    with pytest.raises(toolkit.ToolkitError, match="breaks `n >= 2`"):
        graph(np.ones(2), np.ones(2))


def test_a_symbolic_subgraph_exports():
    def f(x):
        h = jnp.tanh(x)
        return h.mean()

    exported = toolkit.trace(f, spec("n")).subgraph(["h"], ["div"]).export()
    assert [exported.call(np.float32(h))[0] for h in ([1, 3], [1, 2, 6])] == [2, 3]
