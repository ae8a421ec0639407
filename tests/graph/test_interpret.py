"""The evaluator and its taps, and dataflow analysis. Plain JAX is the oracle."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import toolkit
from toolkit import name
from toolkit.graph import PureBody, Tap, evaluate
from toolkit.graph._interpret import propagate

X = np.arange(1.0, 9.0, dtype=np.float32)


def in_call(x, mark):
    call = jax.custom_jvp(lambda x: mark(x * 2) + 1)
    call.defjvp(lambda xs, tangents: (call(*xs), tangents[0]))
    return call(x)


def in_scan(x, mark):
    return lax.scan(lambda total, row: (mark(total * row) + 1, total), x[0] ** 0, x, reverse=True)


def in_while(x, mark):
    return lax.while_loop(lambda x: x.sum() < 500, lambda x: mark(x * 2) + 1, x)


def in_batched_while(x, mark):
    return jax.vmap(lambda x: in_while(x, mark))(x)


def in_branch(x, mark):
    return lax.cond(x[0] > 0, lambda: mark(x * 2) + 1, lambda: x)


def in_shards(x, mark):
    def local(block):
        return lax.psum(in_scan(block, mark)[1].sum(), "data")

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    return jax.shard_map(local, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())(x)


def in_loop_on_ref(x, mark):
    total = jax.new_ref(jnp.zeros(()))

    def add(_, row):
        total[...] += mark(row * 2)
        return None, None

    lax.scan(add, None, x)
    return total[...]


PROGRAMS = [in_call, in_scan, in_while, in_batched_while, in_branch, in_shards, in_loop_on_ref]


def marked(program):
    graph = toolkit.trace(lambda x: program(x, lambda y: name(y, "marked")), X)
    return graph, graph.tensor("marked")


def run(graph, tap, effects):
    def flat(x):
        results, outputs = evaluate(graph.body, [x], tap=tap, effects=effects)
        return results, [outputs.get(tensor) for tensor in tap.tensors]

    return jax.jit(flat)(X)


def assert_leaves_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


class Triple(Tap):
    def __call__(self, tensor, value, iteration):
        return value * 3, None


class FlagAbove(Tap):
    folds = True

    def __init__(self, tensor, limit):
        super().__init__([tensor])
        self.limit = limit

    def __call__(self, tensor, value, iteration):
        return value, jnp.any(value > self.limit)[None]


@pytest.mark.parametrize("effects", [True, False])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_tap_replaces_a_value(program, effects):
    graph, tensor = marked(program)
    assert_leaves_close(run(graph, Triple([tensor]), effects)[0], program(X, lambda y: y * 3))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_flag_is_set_by_any_run_of_its_tensor(program):
    graph, tensor = marked(program)
    flags = [run(graph, FlagAbove(tensor, limit), False)[1][0].item() for limit in (15, 1e9)]
    assert flags == [True, False]


@pytest.mark.parametrize("effects", [True, False])
def test_outputs_are_stacked_over_shards_and_iterations(effects):
    graph, tensor = marked(in_shards)
    (stacked,) = run(graph, Tap([tensor]), effects)[1]
    np.testing.assert_allclose(stacked, [[33, 32, 15, 4], [1925, 384, 63, 8]])


def test_iterations_count_in_the_order_of_running():
    class Number(Tap):
        def __call__(self, tensor, value, iteration):
            return value, iteration[0]

    graph, tensor = marked(in_scan)
    assert run(graph, Number([tensor]), True)[1][0].tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


def test_a_graph_runs_a_while_loop_that_was_traced_under_vmap():
    graph, _ = marked(in_batched_while)
    assert_leaves_close(graph(X), in_batched_while(X, lambda y: y))


def with_callback(calls):
    def ask(x):
        calls.append(x)
        return x

    def f(x):
        def body(carry, row):
            asked, _, clean = carry
            return (
                jax.pure_callback(ask, jax.ShapeDtypeStruct((), row.dtype), row),
                asked,
                clean + row,
            ), None

        return lax.scan(body, (x[0], x[0], x[0]), x)[0]

    return toolkit.trace(f, X)


def test_without_effects_what_follows_a_callback_is_none():
    graph = with_callback(calls := [])
    assert (run(graph, Tap(), False)[0], calls) == ([None, None, 37], [])
    assert (run(graph, Tap(), True)[0], len(calls)) == ([8, 7, 37], 8)


def test_facts_go_round_a_loop_until_they_settle():
    def follows_callback(pure, inputs):
        if pure.node.inner:
            return None
        return [pure.node.is_callback or any(inputs)] * len(pure.outputs)

    graph = with_callback([])
    facts = propagate(PureBody.of(graph.body), [False], follows_callback, operator.or_)
    assert [facts[tensor] for tensor in graph.outputs] == [True, True, False]


def test_tracing_a_graph_gives_the_parameters_of_its_scan_plain_names():
    xs = jnp.ones(3)
    graph = toolkit.trace(lambda xs: jax.lax.scan(lambda c, x: (c + x, c), 0.0, xs), xs)
    names = {node.name for node in toolkit.trace(graph, xs).nodes}
    assert {"scan/carry/0", "scan/row/0"} <= names
