"""Remembered rules of `vmap`, `jvp` and `grad` nest in any order, and do what JAX's own do."""

import functools
import itertools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import toolkit
from tests.runtime.support import assert_same, counting

X = np.array([0.5, -1.25, 2.0], np.float32)
W = np.arange(6, dtype=np.float32).reshape(3, 2) / 7


def mapped(f):
    return lambda x: jax.vmap(f, 1, -1)(jnp.stack([x, x / 2], 1))


def pushed(f):
    return lambda x: jax.jvp(f, [x], [jnp.cos(x)])[1]


def pulled(f):
    return jax.grad(lambda x: jnp.sum(f(x) ** 2))


TRANSFORMATIONS = mapped, pushed, pulled, jax.jacrev


@jax.custom_jvp
def doubled_slope(x):
    return jnp.sin(x)


doubled_slope.defjvps(lambda g, _, x: 2 * g * jnp.cos(x))


def remembered(x):
    """Only JAX's own operations, with its own custom rules, constants and integers among them."""
    h = jax.nn.softplus(x @ W).reshape(1, 2).astype(jnp.float32)
    first, rest = jnp.split(x, [1])
    top = jnp.take(x, jnp.argmax(x)) * lax.stop_gradient(x[1])
    return jnp.einsum("ab,b->a", h, rest) * first**2 + jnp.clip(top, max=0.5) + jnp.floor(x[2])


def handed_over(x):
    """Each call here is one that only JAX can transform."""
    y = lax.scan(lambda c, v: (c * jnp.tanh(v), c), x[0], x)[1]
    return jax.checkpoint(jnp.sin)(doubled_slope(y) * jax.jit(lambda v: v * v)(x))


def assert_like_jax(fn, *args):
    """`jit` is the oracle for speed: eager JAX would compile every operation."""
    expected = jax.jit(fn)(*args)
    with toolkit.lazy():
        got = fn(*map(jnp.asarray, args))
    assert_same(got, expected, rtol=2e-4, atol=1e-5)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(TRANSFORMATIONS, repeat=2)))
def test_each_pair_of_transformations(outer, inner):
    assert_like_jax(outer(inner(remembered)), X)


@pytest.mark.parametrize(
    "order", [(pulled, mapped, pulled), (jax.hessian,), (mapped, pushed, pushed)]
)
def test_what_is_handed_over_to_jax(order):
    assert_like_jax(functools.reduce(lambda f, t: t(f), order[::-1], handed_over), X)


def through_a_ref(x):
    ref = jax.new_ref(x)
    ref[...] = ref[...] * x
    return ref[...].sum()


@pytest.mark.parametrize(
    "fn",
    [
        jax.vmap(jax.grad(lambda v: v * lax.psum(v, "i") * lax.axis_index("i")), axis_name="i"),
        jax.vmap(lambda v: jax.nn.standardize(v[None]) + lax.pmean(v, "i"), axis_name="i"),
        lambda x: jax.vmap(lambda u: jax.vmap(lambda v: jnp.maximum(u, v) - 1)(x))(x),
        lambda x: jax.vmap(lambda v: (v * 2, jnp.tanh(x) + 1.0), out_axes=(0, None))(x),
        lambda x: jax.vmap(lambda k: x * jax.random.normal(k))(jax.random.split(jax.random.key(0))),
        lambda x: jax.jvp(lambda v: v * 2, [1.0], [x[0]]),
        lambda x: jax.vmap(jax.grad(lambda u, v: jnp.tanh(u @ v)), (None, 1))(x, W.astype(float)),
        lambda x: jax.jvp(lambda v: jnp.sin(v) * x, [X], [X]),
        jax.jacrev(lambda x: ({"a": x, "b": x, "c": jnp.ones(2)}, x + 1), has_aux=True),
        lambda x: jax.grad(lambda u: u * jax.grad(lambda v: u + v)(u))(x[0]),
        lambda x: jax.hessian(lambda v: jnp.sqrt(jnp.stack([v[0], 0.0]))[0] + v[1])(x[::2]),
        *[jax.vmap(jax.grad(through_a_ref))] * (jax.__version_info__ >= (0, 10)),
        jax.vmap(jax.grad(jax.grad(lambda v: jax.nn.relu(v) ** 3))),
    ],
)
def test_particular_cases(fn):
    assert_like_jax(fn, X)


def test_a_second_call_applies_no_rule_and_still_runs_the_users_python(monkeypatch):
    scale = [1.0]

    def second_slopes():
        return jax.vmap(jax.hessian(lambda v: scale[0] * jnp.exp(v)))(jnp.zeros(2))

    with toolkit.lazy():
        first = second_slopes()
        scale[0] = 3.0
        monkeypatch.setattr(jax, "make_jaxpr", None)
        monkeypatch.setattr("jax._src.interpreters.ad.primitive_jvps", {})
        second = second_slopes()
        monkeypatch.undo()
    assert (first.tolist(), second.tolist()) == ([1, 1], [3, 3])


@pytest.mark.parametrize("transform", [mapped, lambda f: mapped(pulled(f)), jax.hessian])
def test_a_changing_index_or_exponent_compiles_only_once_more(transform):
    def entry(x, i):
        return x[i] ** (i + 2)

    x = jnp.linspace(0.5, 1, 6)
    with toolkit.lazy(), counting() as counts:
        for i in range(6):
            got = transform(functools.partial(entry, i=i))(x)
            toolkit.barrier()
    assert counts.compiles <= 2
    expected = jax.jit(transform(functools.partial(entry, i=5)))(x)
    assert_same(got, expected)
    assert_same(toolkit.graph_of(got)(), expected)


def leak(x):
    kept = []
    jax.vmap(lambda v: kept.append(v + 1))(x)
    return (kept[0] * 2).tolist()


@pytest.mark.parametrize(
    "fn",
    [
        jax.vmap(lambda v: v if v * 2 > 0 else -v),
        jax.vmap(jax.grad(lambda v: float(v + 1))),
        jax.vmap(lambda v: jnp.stack([v, v]) + jnp.ones(3)),
        jax.vmap(lambda v: (v + 1).reshape(2)),
        jax.vmap(lambda v: v + 1, out_axes=None),
        lambda x: jax.jvp(lambda v: (v * 2) @ jnp.ones(2), [x], [x]),
        jax.jacrev(lambda v: v > 0),
        leak,
    ],
)
def test_errors_are_jaxs(fn):
    with pytest.raises(Exception) as eager:
        fn(jnp.asarray(X))
    with toolkit.lazy():
        for _ in range(2):
            with pytest.raises(eager.type) as lazy:
                fn(jnp.asarray(X) + 0)
            assert "toolkit/_" not in str(lazy.value)
            if "Tracer" not in eager.type.__name__ + str(eager.value):
                assert str(lazy.value) == str(eager.value)


def model(w):
    z = jnp.sqrt(w * 2)
    with jax.named_scope("head"):
        h = jnp.tanh(z)
    out = jnp.mean(h)
    return out


def with_a_loop(w):
    z = jnp.sin(w)
    h = lax.scan(lambda c, v: (c * v, None), z[0], z)[0]
    out = jnp.exp(h)
    return out


def with_value(w):
    return jax.hessian(lambda w: (model(w),) * 2, has_aux=True)(w)


@pytest.mark.parametrize(
    "fn",
    [
        jax.vmap(model),
        jax.vmap(jax.value_and_grad(model)),
        jax.value_and_grad(lambda w: jax.vmap(model)(w).sum()),
        lambda w: jax.jvp(model, [w], [w + 1]),
        lambda w: jax.jvp(with_a_loop, [w], [w + 1]),
        with_value,
    ],
)
def test_the_graph_has_the_names_lines_and_phases_of_a_traced_one(fn):
    def summary(graph):
        nodes = [node for node in toolkit.graph.walk(graph.body) if node.primitive]
        own = [node for node in nodes if node.frame.function in ("model", "with_a_loop")]
        forward = [n for n in own if n.phase == "forward"]
        named = {(n.name, n.op, n.line, frozenset(n.transforms)) for n in forward}
        results = (n.outputs[0] for n in forward)
        linked = {t.name for t in results if t.cotangent and t.cotangent.shape == t.shape}
        return named, {n.line for n in own if n.phase == "backward"}, linked

    w = jnp.abs(jnp.asarray(X))
    with toolkit.lazy():
        got = fn(w)
    graph = toolkit.graph_of(got)
    *lazily, linked = summary(graph)
    *traced, traced_links = summary(toolkit.trace(fn, w))
    assert lazily == traced
    assert linked >= traced_links
    assert_same(graph(), jax.jit(fn)(w))


def test_a_leaked_tracer_given_to_a_jitted_function_harms_nothing_later():
    kept, double = [], jax.jit(lambda v: v * 2)
    jax.jit(lambda v: kept.append(v + 1))(X)
    with toolkit.lazy():
        for x in *[jnp.asarray(X)] * 4, *kept:
            with pytest.raises(jax.errors.UnexpectedTracerError) if x is kept[0] else nullcontext():
                double(x)
    with toolkit.lazy():
        got = double(X) + 1
    assert_same(toolkit.graph_of(got)(), X * 2 + 1)
