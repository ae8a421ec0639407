"""An input's name is a path that led to that very array when the operation read it."""

import collections
import dataclasses
import types

import equinox as eqx
import flax.core
import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import toolkit
from toolkit._source import Variables
from toolkit.runtime._record import _input_names
from toolkit.runtime._state import RUNTIME

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    count: object
    weights: object


def inputs_of(array):
    debugger = toolkit.debug(array)
    return {t.node.name: np.asarray(debugger.value(t)) for t in debugger.graph.inputs}


def by_path(**variables):
    leaves = jax.tree.leaves_with_path(variables)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: {"z": a, "a": b},
    lambda a, b: collections.OrderedDict(z=a, a=b),
    lambda a, b: flax.core.FrozenDict(kernel=a, bias=b),
    Pair,
    Record,
]
KINDS = {"jax": lambda n: jnp.full(2, n), "numpy": lambda n: np.full(2, n), "number": float}
shapes = st.recursive(
    st.sampled_from(list(KINDS)),
    lambda parts: st.tuples(st.sampled_from(CONTAINERS), parts, parts),
    max_leaves=5,
)


def build(shape, numbers):
    if isinstance(shape, str):
        return KINDS[shape](float(next(numbers)))
    return shape[0](build(shape[1], numbers), build(shape[2], numbers))


def halve(state, batch):
    scale = jnp.sum(batch)
    return jax.tree.map(lambda x: jnp.multiply(x, 0.5) + scale, state)


@pytest.mark.filterwarnings("ignore::toolkit.RecompileWarning")
@hypothesis.settings(max_examples=25)
@hypothesis.given(shapes, st.sampled_from([halve, jax.jit(halve)]), st.booleans())
def test_each_name_leads_to_its_input(shape, step, swapping):
    RUNTIME.sites.clear()  # Each example is a program of its own.
    numbers = iter(range(1, 100))
    states = {"first": build(shape, numbers), "second": build(shape, numbers)}
    batches = [KINDS[kind](n / 8) for n, kind in enumerate(["jax", "numpy", "jax", "numpy"])]
    with toolkit.lazy():
        for i in range(len(batches)):
            key = "second" if swapping and i % 2 else "first"
            before = jax.tree.map(lambda x: np.array(x).item(0), (states, batches))
            states[key] = step(states[key], batches[i])
            toolkit.barrier()
            named = inputs_of(states[key])
            expected = by_path(states=before[0], batches=before[1])
            expected |= by_path(state=before[0][key], batch=before[1][i])  # As the step calls them.
            assert f"batches/{i}" in named
            given = {name: x.item(0) for name, x in named.items() if not name.startswith("input")}
            assert given.items() <= expected.items()


def test_a_train_state_whose_step_starts_as_a_python_int():
    model, x = nn.Sequential([nn.Dense(7), nn.relu, nn.Dense(3)]), jnp.ones((4, 5))
    params = model.init(jax.random.key(0), x)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01))

    @jax.jit
    def train_step(state, x):
        objective = jax.value_and_grad(lambda p: state.apply_fn({"params": p}, x).var())
        loss, grads = objective(state.params)
        return state.apply_gradients(grads=grads), loss

    with toolkit.lazy():
        for _ in range(3):
            expected = jax.tree.map(np.array, by_path(state=state, x=x))
            state, loss = train_step(state, x)
    named = inputs_of((state, loss))
    assert named.keys() == expected.keys()
    assert all(np.array_equal(named[name], expected[name]) for name in named)


def test_one_line_that_reads_one_variable_and_then_another():
    train_x, test_x, layer = jnp.ones(2), jnp.zeros(2), eqx.nn.Linear(2, 1, key=jax.random.key(0))
    with toolkit.lazy():
        scores = [float((y := layer(x)).sum()) and y for x in (train_x, test_x)]
    assert inputs_of(scores[0]).keys() == {"train_x", "layer/weight", "layer/bias"}
    assert inputs_of(scores[1]).keys() == {"test_x", "layer/weight", "layer/bias"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_numpy_arrays_do_not_take_each_others_names(dtype):
    RUNTIME.sites.clear()
    b1, b2, x = np.zeros(2, dtype), np.zeros(2, dtype), jnp.ones(2)
    with toolkit.lazy():
        y = jnp.tanh(x + b2) + b1
    assert list(inputs_of(y)) == ["x", "b2", "b1"]


def test_of_two_variables_that_hold_an_array_the_one_in_the_call_names_it():
    w = jnp.ones(2)
    state, step = {"weights": w}, jax.jit(lambda tree: tree["weights"] * 2)
    with toolkit.lazy():
        by_state = step(
            state,
        )
        by_itself = jnp.tanh(w)
    assert [*inputs_of(by_state), *inputs_of(by_itself)] == ["state/weights", "w"]


def test_an_argument_that_no_variable_holds_takes_the_parameter():
    step = jax.jit(lambda weights, batch: weights * batch["pixels"])
    w, data = jnp.ones(2), np.ones((3, 2), np.float32)
    with toolkit.lazy():
        for i in range(3):
            w = step(w, {"pixels": data[i]})
    assert inputs_of(w).keys() == {"w", "batch/pixels"}


def test_a_batch_that_is_converted_on_its_way_in_takes_the_parameter():
    step = jax.jit(lambda w, batch: jax.lax.scan(lambda c, row: (c + row @ w, None), 0.0, batch)[0])
    w, batches = jnp.ones(3), iter([np.ones((2, 3), "f")])
    with toolkit.lazy():
        loss = step(w, next(batches))
    assert inputs_of(loss).keys() == {"w", "batch"}


def test_the_attributes_of_a_plain_object():
    class Net:
        def __init__(self):
            self.layers, self.owner = [types.SimpleNamespace(w=jnp.ones(2))], self

        def __call__(self, x):
            return self.layers[0].w * x

    net, x = Net(), jnp.ones(2)
    with toolkit.lazy():
        y = net(x)
    assert inputs_of(y).keys() == {"net/layers/0/w", "x"}
    assert toolkit.trace(lambda net, x: net(x), net, x).inputs_of("mul")[0] == "net/layers/0/w:0"


@pytest.mark.libraries
def test_the_weights_of_a_keras_model():
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="head")], name="net")
    x = jnp.ones((1, 2))
    with toolkit.lazy():
        y = model(x)
    assert inputs_of(y).keys() == {"model/net/head/kernel", "model/net/head/bias", "x"}
    assert toolkit.debug(y).graph.node("net/head/dot_general")


@pytest.mark.parametrize("convert", [jnp.asarray, jnp.array, jax.device_put])
def test_converted_numpy_data_keeps_the_name_of_its_original(convert):
    left, right = np.ones(2), np.zeros(2)
    with toolkit.lazy():
        sums = [jnp.sin(convert(x)).block_until_ready() for x in (left, right)]
    assert [list(inputs_of(y)) for y in sums] == [["left"], ["right"]]


@pytest.mark.parametrize("step", [1, 20, 45])
def test_small_steps_that_run_together_name_what_they_carry(step):
    start = jnp.ones(2)
    state = {"fast": start, "slow": jnp.zeros(2)}
    with toolkit.lazy():
        for _ in range(50):
            state = {"fast": state["fast"] + 1, "slow": state["slow"] + 1}
    graph = toolkit.runtime.recall(state, step=step).graph
    named = {t.node.name: x[0] for t, x in zip(graph.inputs, graph.arguments)}
    assert named == {"state/fast": step + 1, "state/slow": step}


def test_the_search_passes_over_refs_and_tokens():
    host = np.zeros(3, np.float32)
    with toolkit.lazy():
        ref, token = jax.new_ref(host), jax.lax.create_token()
        ref[0] = 1.0
        jax.lax.after_all(token)
    assert ref[...].tolist() == [1, 0, 0]


def test_a_state_that_moves_to_another_variable_is_searched_for_once_more(monkeypatch):
    searches = []
    monkeypatch.setattr(
        _input_names, "Variables", lambda depth: searches.append(depth) or Variables(depth)
    )
    step = jax.jit(lambda tree: [x + 1 for x in tree])
    with toolkit.lazy():
        first = [jnp.full(2, float(i)) for i in range(12)]
        toolkit.barrier()
        searches.clear()
        state = first
        for i in range(12):
            state = step(state if i else first)
            toolkit.barrier()
    assert len(searches) == 2
    assert toolkit.debug(state).value("state/11").tolist() == [22, 22]
