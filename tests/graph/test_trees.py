"""A variable that holds a pytree gives the pytree, and never one leaf of it."""

import collections
import os
import sysconfig

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit
from toolkit.errors import UnknownNameError

from . import models
from .test_modules import close

X = jnp.arange(6.0).reshape(3, 2) / 6
PARAMS = {
    "dense": {"bias": jnp.array([0.1, 0.2]), "kernel": jnp.array([[1.0, 2.0], [0.5, -1.0]])},
    "out": [jnp.array([[0.3, 0.1], [0.2, 0.4]]), jnp.array([0.7, 0.9])],
}
ADAM = optax.adam(0.1)
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])


def objective(params, x):
    h = jnp.tanh(x @ params["dense"]["kernel"] + params["dense"]["bias"])
    return jnp.square(h @ params["out"][0] + params["out"][1]).mean()


def library(text):
    """The names that some code defines, as if it were installed."""
    scope = {"jax": jax, "jnp": jnp, "collections": collections}
    exec(compile(text, os.path.join(sysconfig.get_path("purelib"), "made_up.py"), "exec"), scope)
    return scope


@WRAPS
def test_the_result_of_tree_map(wrap):
    def step(params):
        half = jax.tree.map(lambda p: p * 0.5, params)
        new = jax.tree.map(jnp.add, half, half)
        return new

    debugger = toolkit.debug(wrap(step), PARAMS)
    close(debugger.value("new"), PARAMS)
    close(debugger.value("half/dense"), jax.tree.map(lambda p: p / 2, PARAMS["dense"]))
    close(debugger.value("params/out"), PARAMS["out"])
    assert debugger.graph.outputs[1].name == "new/dense/kernel:0"
    assert debugger.graph.node("kernel").op == "input"
    with pytest.raises(UnknownNameError, match=r"tree of 4 arrays.*new/dense/bias"):
        debugger.gradient("new")


def test_leaves_that_changed_places_do_not_take_their_old_keys():
    def f(p):
        doubled = jax.tree.map(lambda x: x * 2, {"a": p["b"], "b": p["a"]})
        return doubled["a"] - doubled["b"]

    close(toolkit.debug(f, {"a": X, "b": -X}).value("doubled"), [-2 * X, 2 * X])


def training_step(params, opt_state, x):
    loss, grads = jax.value_and_grad(objective)(params, x)
    updates, opt_state = ADAM.update(grads, opt_state)
    params = optax.apply_updates(params, updates)
    return params, opt_state, loss


@WRAPS
def test_the_variables_of_a_training_step(wrap):
    debugger = toolkit.debug(wrap(training_step), PARAMS, ADAM.init(PARAMS), X)
    grads = jax.grad(objective)(PARAMS, X)
    updates, opt_state = ADAM.update(grads, ADAM.init(PARAMS))
    close(debugger.value("grads"), grads)
    close(debugger.value("updates"), updates)
    close(debugger.value("opt_state_1"), opt_state)
    close(debugger.value("params"), PARAMS)
    close(debugger.value("params_1"), optax.apply_updates(PARAMS, updates))
    assert debugger.graph.outputs[1].name == "params_1/dense/kernel:0"


@WRAPS
def test_a_train_state_in_a_lazy_loop(wrap):
    def step(state, x):
        loss, grads = jax.value_and_grad(objective)(state.params, x)
        return state.apply_gradients(grads=grads), {"loss": loss, "peak": x.max()}

    state, step = TrainState.create(apply_fn=None, params=PARAMS, tx=ADAM), wrap(step)
    kept = []
    with toolkit.lazy():
        for _ in range(3):
            before = jax.tree.map(np.array, state.params)
            kept.append(before["dense"])
            state, metrics = step(state, X)
    kept.append(toolkit.materialize(state.params["dense"]))
    for n in range(3):  # The weights are not among the arrays that are asked about.
        earlier = toolkit.history(metrics["loss"])[n]
        close(earlier.value("state/params/dense"), kept[n])
        close(earlier.value("state_1/params/dense"), kept[n + 1])
    debugger = toolkit.debug((state, metrics))
    close(debugger.value("grads/dense"), jax.grad(objective)(before, X)["dense"])
    close(debugger.value("state/params/dense"), before["dense"])
    close(debugger.value("state_1/params/dense"), kept[3])
    assert debugger.graph.outputs[-1].name.endswith("metrics/peak:0")
    close(debugger.value("metrics"), {"loss": objective(before, X), "peak": X.max()})


@pytest.mark.parametrize("build", [models.in_equinox, models.in_linen])
def test_gradients_come_in_the_models_own_containers(build):
    apply, weights = build()

    def norm(weights, x):
        grads = jax.grad(lambda weights: apply(weights, x).var())(weights)
        return optax.tree.norm(grads)

    expected = jax.jit(jax.grad(lambda weights: apply(weights, models.X).var()))(weights)
    close(toolkit.debug(jax.jit(norm), weights, models.X).value("grads"), expected)


def test_the_gradients_of_scanned_layers():
    def objective(layers):
        def layer(x, p):
            return jnp.tanh(x @ p["w"] @ p["v"] * p["gain"] + p["bias"]) + layers["shift"], None

        return jax.lax.scan(jax.checkpoint(layer), X, layers["rows"])[0].var()

    def f(layers):
        grads = jax.grad(objective)(layers)
        return optax.tree.norm(grads)

    w, row = jnp.stack([PARAMS["dense"]["kernel"]] * 3) / 2, X + 1
    layers = {"rows": {"w": w, "v": -w.mT, "gain": row, "bias": -row}, "shift": X[0]}
    close(toolkit.debug(jax.jit(f), layers).value("grads"), jax.jit(jax.grad(objective))(layers))


def test_results_that_no_variable_holds():
    graph = toolkit.trace(lambda x: ({"mean": x.mean(), "rows": [x + 1]}, x * 2), X)
    names = [tensor.node.name for tensor in graph.outputs]
    assert names == ["result/0/mean", "result/0/rows/0", "mul"]
    assert graph.tensor("result/1") is graph.outputs[2]


def test_a_comprehension_has_the_same_names_on_every_python():
    def f(x):
        heads = [x * i for i in range(2)]
        grid = [[x + i * j for j in range(2)] for i in (2, 3)]
        pairs = [(x - i, x / i) for i in (1, 2)]
        return heads, grid[1][1] + pairs[1][0]

    debugger = toolkit.debug(f, X)
    names = [node.name for node in debugger.graph.nodes if node.op not in ("input", "constant")]
    assert names == [
        *("heads", "heads_1", "grid", "grid_1", "grid_2", "grid_3"),
        *("pairs/0/0", "pairs/0/1", "pairs/1/0", "pairs/1/1", "add"),
    ]
    close(debugger.value("heads"), [X * 0, X])
    close(debugger.value("heads:0"), X * 0)
    close(debugger.value("pairs"), [(X - 1, X), (X - 2, X / 2)])


def test_the_outputs_of_one_operation():
    def f(x):
        parts = jnp.split(x, 2, axis=1)
        carry, rows = jax.lax.scan(lambda c, r: ((c[0] + r, c[1] * r), r), (x[0], x[1]), x)
        return parts[0] + parts[1], carry[0], rows

    debugger = toolkit.debug(f, X)
    close(debugger.value("parts"), jnp.split(X, 2, axis=1))
    close(list(debugger.value("carry")), [X[0] + X.sum(0), X[1] * X.prod(0)])
    assert debugger.graph.tensor("parts").name == "parts:0"


def test_the_results_of_a_librarys_jitted_function():
    step = library(
        "State = collections.namedtuple('State', 'theta theta_dot')\n"
        "@jax.jit\n"
        "def step(state, push):\n"
        "    return state[0] * 2, State(state[0] + state[1], state[1] + push), {'cost': push**2}"
    )["step"]

    def f(before):
        obs, after, *_ = step(before, 0.5)  # noqa: RUF059
        return obs

    debugger = toolkit.debug(f, (X, -X))
    names = [tensor.name for tensor in debugger.graph.node("step").outputs]
    assert names == ["obs:0", "after/theta:0", "after/theta_dot:0", "step/result/2/cost:0"]
    assert set(names) <= {tensor.name for tensor in debugger.command("lt").data}
    close(debugger.value("theta_dot"), 0.5 - X)
    close(debugger.value("after"), {"theta": X * 0, "theta_dot": 0.5 - X})


def test_a_saved_run_keeps_its_scopes_and_trees(tmp_path):
    apply, model = models.in_equinox()

    def f(model, x):
        grads = jax.grad(lambda model: apply(model, x).var())(model)
        return grads.head.bias

    (debugger := toolkit.debug(jax.jit(f), model, models.X)).save(tmp_path / "run")
    loaded = toolkit.load(tmp_path / "run")
    assert loaded.graph.scopes == debugger.graph.scopes
    close(loaded.value("Block_1/Attention"), models.outputs()["blocks/1/attn"])
    close(loaded.value("grads/head")["bias"], debugger.value("grads/head/bias"))


def test_a_subgraph_keeps_the_leaves_that_it_has():
    graph = toolkit.trace(training_step, PARAMS, ADAM.init(PARAMS), X)
    part = graph.subgraph(graph.inputs, ["updates/out/1"])
    assert list(part.find("updates").named()) == ["updates/out/1"]


trees = st.recursive(
    st.just(0),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3)
        | st.tuples(parts, parts)
        | st.dictionaries(st.sampled_from("abc"), parts, min_size=1)
    ),
    max_leaves=5,
)


@settings(max_examples=30)
@given(trees, st.booleans())
def test_any_tree_comes_back_whole(shape, jitted):
    structure = jax.tree.structure(shape)
    tree = structure.unflatten([X + i for i in range(structure.num_leaves)])

    def f(tree):
        moved = jax.tree.map(lambda x: x * 2 + 1, tree)
        return sum(leaf.sum() for leaf in jax.tree.leaves(moved))

    graph = toolkit.trace(jax.jit(f) if jitted else f, tree)
    found = graph.find("moved")
    if structure.num_nodes == 1:
        assert found.node.op == "add"
        return
    sources = graph.unflatten(found, lambda tensor: tensor.node.inputs[0].node.inputs[0])
    assert sources == structure.unflatten(graph.inputs)


def pair(x):
    out = {}
    out["a"] = x + 1
    out["b"] = x * 3
    return out


def appended(x, wanted):
    rows = []
    for is_wanted in wanted:
        x = jnp.sin(x)
        if is_wanted:
            rows.append(x)
    return rows


def hidden_states(x):
    states = [x := x + 1]
    for _ in range(3):
        x = jnp.tanh(x * 2)
        states.append(x)
    return states


def shifted(x):
    h = x * 1.5
    for _ in range(3):
        before = h
        h = jnp.tanh(h)
    return {"a": h, "b": before}


def both(tree):
    return {"a": tree["a"] + 1, "b": tree["b"] * 2}


MAKE_TREES = {
    "apply_updates": lambda x: optax.apply_updates(PARAMS["dense"], PARAMS["dense"]),
    "filled": pair,
    "appended": hidden_states,
    "vmap": lambda x: jax.vmap(pair)(x),
    "checkpoint": lambda x: jax.checkpoint(pair)(x),
    "shifted": shifted,
    "split": lambda x: tuple(jnp.split(x, 3)),
    "scan": lambda x: jax.lax.scan(lambda c, row: (both(c), pair(row)), pair(x), x),
    "while": lambda x: jax.lax.while_loop(lambda c: c["a"].sum() < 20, both, pair(x)),
    "fori": lambda x: jax.lax.fori_loop(0, 2, lambda _, c: both(c), pair(x)),
}
MAY_BE_REFUSED = {
    "sometimes": lambda x: appended(x, [True, False, True]),
    "cond": lambda x: jax.lax.cond(x.sum() > 0, pair, lambda x: both(pair(x)), x),
    "map": lambda x: jax.lax.map(pair, x),
    "meshgrid": lambda x: jnp.meshgrid(x[0], x[1]),
    "state": lambda x: TrainState(0, None, PARAMS, ADAM, ADAM.init(PARAMS)).apply_gradients(
        grads=PARAMS
    ),
}


@pytest.mark.parametrize("kind", [*MAKE_TREES, *MAY_BE_REFUSED])
def test_a_tree_is_not_taken_for_the_one_leaf_that_is_used(kind):
    make = (MAKE_TREES | MAY_BE_REFUSED)[kind]

    def f(x):
        made = make(x)
        return jax.tree.leaves(made)[-1] * 2

    debugger = toolkit.debug(f, X)
    try:
        found = debugger.value("made")
    except UnknownNameError:
        assert kind in MAY_BE_REFUSED
    else:
        is_exact = kind in MAKE_TREES and kind not in ("split", "appended", "fori")
        flatten = (lambda tree: tree) if is_exact else jax.tree.leaves
        close(flatten(found), flatten(make(X)))


PRUNED = {
    "eigh": lambda x: jnp.linalg.eigh(x.T @ x),
    "top_k": lambda x: jax.lax.top_k(x, 1),
    "broadcast": lambda x: jnp.broadcast_arrays(x[0], x[:, :1]),
    "tree.map": lambda x: jax.tree.map(jnp.sin, (x, x * 2)),
    "generator": lambda x: tuple(jnp.sin(x * i) for i in (1, 2)),
    "library": library("both = jax.jit(lambda x: (jnp.sin(x), jnp.cos(x)))")["both"],
    "fori": MAKE_TREES["fori"],
    **{kind: MAY_BE_REFUSED[kind] for kind in ("cond", "map", "meshgrid")},
}


@pytest.mark.parametrize("kind", PRUNED)
def test_a_tree_is_not_taken_for_the_one_leaf_that_grad_kept(kind):
    def f(x):
        made = PRUNED[kind](x)
        soft = jax.nn.softmax(jax.tree.leaves(made)[0])
        chosen = jax.lax.cond(x[0, 0] < 1, jnp.sin, jnp.cos, soft)
        mapped = jax.tree.map(jnp.exp, chosen)
        return mapped.sum()

    graph = toolkit.trace(jax.grad(jax.jit(f)), X)
    with pytest.raises(UnknownNameError):
        graph.tensor("made")
    ops = [graph.tensor(name).node.op for name in ("soft", "chosen", "mapped")]
    assert ops[1:] == ["cond", "exp"]


@WRAPS
def test_a_list_that_starts_empty(wrap):
    def f(x):
        states, some, layered = [], [], []
        for i in range(3):
            x = jnp.tanh(x)
            states.append(x)
            if i:
                some.append(x * 2)
        for layer in lambda x: x, lambda x: x * 3:
            y = layer(x)
            layered.append(y)
        return jnp.stack(states).sum() + sum(some) + sum(layered)

    debugger = toolkit.debug(wrap(f), X)
    close(debugger.value("states/1"), jnp.tanh(jnp.tanh(X)))
    assert len(debugger.value("states")) == 3
    with toolkit.lazy():
        result = f(X)
    history = toolkit.debug(result).graph
    for graph, name in (debugger.graph, "some"), (debugger.graph, "layered"), (history, "states"):
        with pytest.raises(UnknownNameError):
            graph.find(name)


def test_a_container_that_is_indexed_is_not_taken_for_an_array():
    def f(x):
        binned = jnp.histogram(x)
        return binned[0] * 2

    with pytest.raises(UnknownNameError):
        toolkit.trace(f, X).tensor("binned")


def test_gradients_of_which_one_is_used_and_a_dict_that_is_changed():
    def f(params):
        grads = jax.grad(objective)(params, X)
        stats = {"bias": grads["dense"]["bias"] + 1}
        stats["bias"] = stats["bias"] * 2
        stats["x"] = jnp.sin(X)
        return stats["bias"].sum()

    debugger, grads = toolkit.debug(jax.jit(f), PARAMS), jax.grad(objective)(PARAMS, X)
    close(debugger.value("grads"), grads)
    close(debugger.value("stats"), {"bias": 2 * grads["dense"]["bias"] + 2, "x": jnp.sin(X)})
