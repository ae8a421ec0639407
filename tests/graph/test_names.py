"""Names come from variables, scopes and argument paths."""

import functools
import math
import operator
import os
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolkit
from toolkit.errors import SlotError, UnknownNameError

X = jnp.arange(1.0, 5.0).reshape(2, 2)


def recorded(fn, *args):
    return toolkit.debug(fn, *args).graph


@pytest.fixture(params=[toolkit.trace, recorded], ids=["trace", "lazy"])
def build(request):
    return request.param


def ops(graph, *names):
    return [graph.node(name).op for name in names]


def names(graph):
    return [node.name for node in graph.nodes if node.op not in ("constant", "input")]


def test_a_variable_names_the_last_operation_of_its_call(build):
    def f(z, b):
        h = jnp.tanh(z + b)
        h = h * 2
        h += 1
        return jnp.sin(h)

    graph = build(f, X, X)
    assert names(graph) == ["add", "h", "h_1", "h_2", "sin"]
    assert graph.inputs_of("h") == ["add:0"]
    assert graph.node("h").line == f.__code__.co_firstlineno + 1
    assert graph.node("h").file == __file__


def test_the_innermost_variable_is_the_name_and_outer_ones_are_aliases(build):
    def inner(x):
        y = jnp.exp(x)
        unused = jnp.cos(x)  # noqa: F841
        return y

    def f(x):
        outer = inner(x)
        return outer + 1

    graph = build(f, X)
    assert graph.node("outer").name == "y"


def test_a_suffix_never_takes_a_real_variable(build):
    def f(x):
        h = jnp.sin(x)
        h = jnp.cos(h)
        h_1 = jnp.exp(h)
        return h_1

    assert ops(build(f, X), "h", "h_1", "h_2") == ["sin", "exp", "cos"]


def test_unpacking(build):
    def swapped(x):
        first = jnp.sin(x)
        return jnp.cos(x), (first, jnp.tan(x))

    def f(x):
        q, r = jnp.linalg.qr(x)
        a, b = jnp.exp(q), jnp.log(r)
        c, (d, e) = swapped(a)
        u, (v, w) = jax.jit(swapped)(b)
        top, bottom = x
        return c + d + e + u + v + w + top - bottom

    graph = build(f, X)
    assert [graph.tensor(name).name for name in "qr"] == ["qr:0", "qr:1"]
    assert ops(graph, *"abcdeuvw") == ["exp", "log", *["cos", "sin", "tan"] * 2]
    top, bottom = graph.subgraph(["x"], ["top", "bottom"])(X)
    assert (top.tolist(), bottom.tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_the_results_of_grad(build, wrap):
    def objective(w):
        return jnp.sqrt((w * w).sum()), w.max()

    def step(w):
        (loss, peak), grads = jax.value_and_grad(objective, has_aux=True)(w)
        again, top = jax.grad(objective, has_aux=True)(w)
        return loss, peak, grads, again, top

    graph = build(wrap(step), X)
    assert [graph.tensor(n) for n in ("loss", "peak", "grads", "again", "top")] == [*graph.outputs]
    assert graph.node("grads").name.startswith("gradients/")


def test_the_value_of_a_library_function(build):
    def f(w):
        loss, g = jax.value_and_grad(jnp.sum)(w)
        return loss, g

    graph = build(f, X)
    assert (graph.tensor("loss"), graph.tensor("g")) == graph.outputs


def test_each_turn_of_a_python_loop_is_named(build):
    def f(x):
        for _ in range(3):
            h = jnp.tanh(x)
            x = h
        for _ in range(2):
            s = jnp.stack([x, x])
            x = s.sum(0)
        return x

    graph = build(f, X)
    assert ops(graph, "h", "h_1", "h_2") == ["tanh"] * 3
    assert graph.tensor("s").shape == graph.tensor("s_1").shape == (2, 2, 2)
    with pytest.raises(UnknownNameError):
        graph.node("s_2")


def square(w):
    return jnp.sum(w**2)


def squares(ws):
    for w in ws:
        yield square(w)


def extended(ws):
    terms = []
    terms.extend(map(square, ws))
    return sum(terms)


FOLDS = {
    "extend": extended,
    "alias": lambda ws, fold=functools.reduce: fold(lambda total, w: total + square(w), ws, 0.0),
    "generator": lambda ws: sum(jnp.sum(w**2) for w in ws),
    "generator function": lambda ws: sum(squares(ws)),
    "one term": lambda ws: sum((square(w) for w in ws[:1]), ws[1][0]),
    "one call": lambda ws: sum(map(square, ws[:1]), ws[1][0]),
    "comprehension": lambda ws: sum([square(w) for w in ws]),
    "map": lambda ws: sum(map(square, ws)),
    "product": lambda ws: math.prod([square(w) for w in ws]),
    "reduce": lambda ws: functools.reduce(lambda total, w: total + square(w), ws, 0.0),
    "operator": lambda ws: functools.reduce(operator.add, squares(ws)),
    "tree": lambda ws: jax.tree.reduce(lambda total, w: total + square(w), ws, 0.0),
    "tree of sums": lambda ws: jax.tree.reduce(jnp.add, jax.tree.map(square, ws)),
}


@pytest.mark.filterwarnings("ignore::toolkit.RecompileWarning")  # Each case has its own `step`.
@pytest.mark.parametrize("mode", ["jit", "lazy", "debug"])
@pytest.mark.parametrize("fold", FOLDS.values(), ids=FOLDS)
def test_a_fold_does_not_call_the_function_around_it_again(fold, mode):
    def objective(ws):
        mse = jnp.mean(ws[0] * ws[1])
        penalty = fold(ws)
        return mse + 0.01 * penalty

    def step(ws):
        loss, grads = jax.value_and_grad(objective)(ws)
        return jax.tree.map(lambda w, g: w - 0.1 * g, ws, grads), loss

    def train(step):
        for _ in range(1):
            _, last = step(ws)
        return last

    ws = [X[0], X[1], X[0] + 4]
    if mode == "debug":
        debugger = toolkit.debug(lambda: train(step))
    else:
        with toolkit.lazy():
            last = train(jax.jit(step) if mode == "jit" else step)
        debugger = toolkit.debug(last)
    assert debugger.value("loss") == pytest.approx(float(objective(ws)))
    assert debugger.value("penalty") == pytest.approx(float(fold(ws)))
    for name in ("loss_1", "penalty_1"):
        with pytest.raises(UnknownNameError):
            debugger.graph.tensor(name)


def test_each_turn_of_a_loop_around_a_fold_is_named(build):
    def f(x):
        for _ in range(2):
            total = sum(x * k for k in (2, 3, 4))
            x = jnp.sin(total)
        return x

    graph = build(f, X)
    assert [graph.inputs_of(name) for name in ("x_1", "x_2")] == [["total:0"], ["total_1:0"]]


def test_names_need_no_source(build):
    scope = {"jnp": jnp}
    exec("def f(x):\n  with open('/dev/null'): y = jnp.exp(x) if x.ndim else x\n  return y", scope)
    assert ops(build(scope["f"], X), "y") == ["exp"]


def test_scopes_of_named_scope_and_jit(build):
    @jax.jit
    def layer(x):
        y = jnp.tanh(x)
        return y

    layer(X)  # It is in jit's cache already.

    @jax.jit
    def f(x):
        with jax.named_scope("encoder"):
            h = layer(layer(x)) * 2
        with jax.named_scope("decoder"):
            h = jnp.einsum("ij,jk->ik", h, h)
        return h

    graph = build(f, X)
    assert names(graph) == ["encoder/layer/y", "encoder/layer_1/y", "encoder/h", "decoder/h"]
    assert graph.node("layer_1/y").op == "tanh"
    with pytest.raises(UnknownNameError, match="encoder/h, decoder/h"):
        graph.node("h")


def test_linen_scopes(build):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.relu(nn.Dense(3)(x))
            return nn.Dense(1)(h)

    params = jax.tree.map(
        lambda s: jnp.ones(s.shape), jax.eval_shape(Net().init, jax.random.key(0), X)
    )
    graph = build(lambda params, x: Net().apply(params, x), params, X)
    assert graph.inputs_of("Net/Dense_1/dot_general") == [
        "Net/h:0",
        "params/params/Dense_1/kernel:0",
    ]
    assert graph.node("h").op == "relu"


def test_equinox_layers_get_distinct_scopes(build):
    class Block(eqx.Module):
        linear: eqx.nn.Linear

        def __call__(self, x):
            h = jnp.tanh(self.linear(x))
            return h

    def f(blocks, x):
        for block in blocks:
            x = block(x)
        return x

    blocks = [Block(eqx.nn.Linear(2, 2, key=jax.random.key(0)))] * 2
    graph = build(f, blocks, X[0])
    assert graph.inputs_of("Block_1/Linear/dot_general")[1] == "blocks/0/h:0"
    assert graph.node("blocks/0/linear/weight").op == "input"
    assert names(toolkit.trace(blocks[0], X[0])) == ["linear/dot_general", "linear/add", "h"]


@pytest.mark.nnx
def test_nnx_layers_get_distinct_scopes(build):
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(2, 3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)

        def __call__(self, x):
            return self.second(self.first(x))

    graph = build(lambda model, x: model(x), Net(nnx.Rngs(0)), X)
    assert graph.inputs_of("Net/Linear_1/dot_general")[1] == "model/second/kernel:0"


def test_loops_and_branches(build):
    def f(w, xs):
        def step(h, row):
            h = jnp.tanh(h * w + row)
            return h, h.sum()

        last, sums = jax.lax.scan(step, xs[0], xs)
        total = jax.lax.fori_loop(0, 3, lambda i, t: t * 2, last)
        return jax.lax.cond(sums[0] > 0, jnp.sin, lambda t: -t, total)

    graph = build(f, X[0], X)
    assert [graph.tensor(name).name for name in ("last", "sums")] == ["scan:0", "scan:1"]
    assert [node.name for node in graph.node("scan").inner.body.parameters] == [
        *("scan/w", "scan/h_in", "scan/row")
    ]
    assert ops(graph, "h", "w", "cond/true/sin", "false/neg") == ["tanh", "input", "sin", "neg"]
    assert graph.tensor("total").shape == (2,)


def test_a_library_call_is_one_node_on_the_line_of_the_call(build):
    jnp.linalg.norm(X)

    def f(x):
        return jnp.where(x > 0, jnp.linalg.norm(x), 0.5)

    graph = build(f, X)
    assert names(graph) == ["gt", "norm", "where"]
    assert graph.node("norm/sqrt").line == f.__code__.co_firstlineno + 1


def test_trace_and_lazy_mode_build_the_same_graph():
    def f(x):
        y = jnp.maximum(x * 2, 0.5) / 3 + 1
        return (y**2).mean()

    first, second = ([(n.name, n.op) for n in b(f, X).nodes] for b in (toolkit.trace, recorded))
    assert first == second


def test_names_are_the_same_in_every_process():
    code = (
        "import jax, toolkit\n"
        "def f(p):\n  h = jax.nn.softmax(p['a'] * p['b'])\n  return (h * h).sum()\n"
        "x = jax.ShapeDtypeStruct((2,), 'float32')\n"
        "graph = toolkit.trace(jax.grad(f), dict(a=x, b=x))\n"
        "print([(n.name, [t.name for t in n.inputs]) for n in graph.nodes])"
    )
    runs = [
        subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    assert runs[0] == runs[1]
    assert b"gradients/h/" in runs[0]


def test_lookup():
    def f(x):
        a, b = toolkit.name((x + 1, x * 2), "a:b")
        return toolkit.name(a - b, "y_0/gradient_debug_0968")

    graph = toolkit.trace(f, X)
    assert graph.tensor("a:b:1").slot == 1
    assert graph.node("^a:b") is graph.node("a:b:0")
    assert graph.consumers_of("a:b:1") == ["y_0/gradient_debug_0968"]
    with pytest.raises(SlotError, match="2 outputs"):
        graph.node("a:b:" + "9" * 5000)
    with pytest.raises(UnknownNameError, match="Did you mean mul"):
        graph.node("mull")


SMALL = toolkit.trace(lambda x: jnp.split(x, 2), X)


@given(st.lists(st.sampled_from([*"x:/^01 \n\0²٣", "split"]), max_size=6).map("".join))
def test_any_text_finds_a_tensor_or_gets_our_own_error(text):
    try:
        assert SMALL.tensor(text).name in ("x:0", "split:0", "split:1")
    except (SlotError, UnknownNameError) as error:
        assert str(error)


def test_a_long_chain():
    def f(x):
        for _ in range(3000):
            x = jax.lax.sin(x)
        return x

    graph = toolkit.trace(f, X)
    assert graph.inputs_of("x_3000") == ["x_2999:0"]


def test_the_value_of_a_differentiated_library_function_is_not_the_first_cotangent():
    w = jnp.full(3, 2.0)
    with toolkit.lazy():
        loss, slope = jax.value_and_grad(jnp.sum)(w)
    graph = toolkit.history(slope)[0].graph
    assert (graph.node("loss").op, loss, slope.sum()) == ("reduce_sum", 6, 3)
