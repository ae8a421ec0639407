"""`name` changes nothing but names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import toolkit
from toolkit import name

X = jnp.arange(1.0, 9.0)


def plain(x):
    return jnp.sin(x) * jnp.cos(x) + x


def named(x):
    a, b = name((jnp.sin(x), jnp.cos(x)), "pair")
    return name(a * b, "product") + x


def sharded(f):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "d")
    return jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"))


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "vmap": jax.vmap,
    "checkpoint": lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).sum()),
    "shard_map": lambda f: jax.jit(sharded(f)),
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, None, 2)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, jnp.abs, x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_each_transformation(transform):
    wrap = TRANSFORMS[transform]
    np.testing.assert_allclose(wrap(named)(X), wrap(plain)(X), 1e-6)
    graph = toolkit.trace(wrap(named), X)
    assert (graph.node("product").op, graph.node("pair").op) == ("mul", "identity")
    assert [name.rpartition("/")[2] for name in graph.inputs_of("product")] == ["pair:0", "pair:1"]
    np.testing.assert_allclose(graph(X), wrap(plain)(X), 1e-5)


def test_it_costs_nothing_and_exports():
    first, second = (jax.jit(lambda x, f=f: f(x)).lower(X).as_text() for f in (plain, named))
    assert first == second
    np.testing.assert_allclose(jax.export.export(jax.jit(named))(X).call(X), plain(X), 1e-6)


@pytest.mark.parametrize("lazily", [False, True])
def test_a_chosen_name_wins(lazily):
    def f(x):
        h = jnp.sin(x)
        with jax.named_scope("block"):
            y = name(jnp.cos(h), "h")
        return name([y, 2.0, y + 1], "x")

    graph = toolkit.debug(f, X).graph if lazily else toolkit.trace(f, X)
    assert [graph.node(n).op for n in ("h", "y", "h_1", "x", "x_1")] == [
        *("cos", "cos", "sin", "identity", "input")
    ]
    assert graph.inputs_of("x")[::2] == ["block/h:0", "add:0"]


def test_what_cannot_be_renamed_gets_a_node():
    def f(x):
        first, second = jnp.split(name(x, "data"), 2)
        return name(name(first + name(second, "half"), "sum"), "total")

    graph = toolkit.trace(f, X)
    assert [graph.inputs_of(n) for n in ("data", "half", "total")] == [
        ["x:0"],
        ["split:1"],
        ["sum:0"],
    ]


def test_other_trees_are_named_by_path():
    def f(x):
        tree = name({"a": x + 1, "b": [x * 2, None], "note": "text"}, "state")
        assert tree["note"] == "text"
        return tree["a"], tree["b"][0]

    assert [t.name for t in toolkit.trace(f, X).outputs] == ["state/a:0", "state/b/0:0"]


def test_slots_are_pruned_one_by_one():
    def f(a, b):
        return name((a + 1, b + 2), "x")[1] * 2

    assert (
        toolkit.trace(f, X, X).subgraph(["b"], ["mul"])(1.0 * X)[0].tolist() == (2 * X + 4).tolist()
    )
    with toolkit.lazy():
        graph = toolkit.graph_of(f(X, -X))
    assert len(graph.inputs) == 1
    assert graph.inputs_of("mul")[0] == "x:1"


@pytest.mark.parametrize("bad", ["", "x:1", "^x", "a//b", 3])
def test_bad_names(bad):
    with pytest.raises(toolkit.ToolkitError, match="name"):
        name(X, bad)
