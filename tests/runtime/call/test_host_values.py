"""NumPy arguments, floats, and values that pass through Python, in a debugged function."""

import collections
import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit.errors import UnavailableError

W = np.float32([[0.3, -0.8], [0.9, 0.1], [-0.6, 0.7]])
X = np.float32([[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]])


def port(w, x):
    h = x @ w
    centred = h - h.mean(-1, keepdims=True)
    scaled = centred.T[::-1].reshape(-1) / (x * x).sum()
    return (scaled**2).sum() + jnp.tanh(h).sum()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_operations_on_numpy_arguments_are_recorded_as_trace_does(dtype):
    args = W.astype(dtype), X.astype(dtype)
    debugger, traced = toolkit.debug(port, *args), toolkit.debug(toolkit.trace(port, *args), *args)
    assert [tensor.name for tensor in debugger.graph.inputs] == ["w:0", "x:0"]
    for name in "h", "centred", "scaled":
        assert debugger.graph.node(name).line == traced.graph.node(name).line
        np.testing.assert_allclose(debugger.value(name), traced.value(name), 1e-5)
    for name, expected in zip("wx", jax.grad(port, (0, 1))(*args)):
        np.testing.assert_allclose(debugger.gradient(name), expected, 1e-4)


def test_numpys_own_functions_are_recorded():
    def written_for_numpy(w, x):
        h = np.tanh(np.dot(x, w))
        h += 1
        h[0] = 2
        both = np.concatenate([h, np.where(h > 1, h, 0)])
        return np.linalg.norm(both)

    debugger = toolkit.debug(written_for_numpy, W, X)
    np.testing.assert_allclose(debugger.recording.results[0], written_for_numpy(W, X), 1e-5)
    np.testing.assert_array_equal(debugger.value("both")[0], [2, 2])


def test_why_and_diff_see_inside():
    def normalized(x, floor=0.0):
        shifted = x - floor
        logs = np.log(shifted)
        return logs.sum()

    with np.errstate(invalid="ignore"):
        assert "logs" in str(toolkit.why(normalized, X))

    def first(x):
        h = x * 2
        return h + 1

    def second(x):
        h = x * 3
        return h + 1

    assert "h:0" in str(toolkit.diff(toolkit.debug(first, X), toolkit.debug(second, X)))


CONVERSIONS = {
    "operator": lambda x: jnp.ones(3) * x,
    "reflected": lambda x: x * jnp.ones(3),
    "function": jnp.tanh,
    "lax": jax.lax.sin,
    "asarray": jnp.asarray,
    "asarray with a dtype": lambda x: jnp.asarray(x, jnp.float32),
    "reshape": lambda x: jnp.reshape(x, -1),
    "grad": jax.grad(lambda x: jnp.sin(x).sum()),
    "captured": lambda x: jax.jit(lambda v: v * x)(jnp.ones(3)),
    "array": jnp.array,
    "stack": lambda x: jnp.stack([x, x]),
    "device_put": jax.device_put,
    "custom_jvp": jax.nn.relu,
    "jit": jax.jit(lambda x: x * x),
    "vmap": jax.vmap(jnp.sin),
    "scan": lambda x: jax.lax.scan(lambda c, row: (c * row, None), jnp.ones(3), x)[0],
    "scalar": lambda x: jnp.ones(3) * x.max(),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_the_gradient_follows_a_numpy_argument_into_jax(convert):
    def loss(x):
        return jnp.sum(convert(x / 4 - 0.1) ** 2) + jnp.sum(convert(x))

    debugger = toolkit.debug(loss, X)
    got = debugger.gradient("x", of=debugger.graph.outputs[0])
    np.testing.assert_allclose(got, jax.grad(loss)(X), 1e-4)


def test_numpy_data_that_a_jitted_function_captured_is_refused():
    def loss(x):
        squares = np.asarray(x) ** 2
        return jax.jit(lambda v: (v * squares).sum())(x)

    with pytest.raises(UnavailableError, match="Python or NumPy had"):
        toolkit.debug(loss, X).gradient("x")


def test_a_number_that_the_graph_folds_away():
    debugger = toolkit.debug(lambda x: (x * jnp.asarray(2).astype(jnp.float32)).sum(), X)
    np.testing.assert_array_equal(debugger.gradient("x"), np.full_like(X, 2))


def test_updates_in_place_reach_the_caller():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        total: np.ndarray

    def step(x, held, log, state):
        x *= 2
        view = x[0]
        view += 1
        held["w"][0] = 7
        held["new"] = x + 1
        log.append(log.pop(0))
        state.total = state.total + x.sum()
        return jnp.sum(x) + jnp.sum(held["w"])

    def arguments():
        held = collections.defaultdict(list, w=W.copy(), kept=jnp.ones(2))
        return X.copy(), held, [W, X], State(np.zeros(1, np.float32))

    ours, theirs = arguments(), arguments()
    w, kept = ours[1]["w"], ours[1]["kept"]
    with pytest.warns(RuntimeWarning, match="could not be recorded"):
        debugger = toolkit.debug(step, *ours)
    np.testing.assert_allclose(debugger.recording.results[0], step(*theirs), 1e-6)
    assert ours[1]["w"] is w and ours[1]["kept"] is kept and ours[2][0] is X
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert type(got) is type(expected)
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda t: jnp.sum((t - t[0]) * 1000),
        lambda t: jnp.sum(np.trim_zeros(np.char.str_len(t.astype(str))) * 1.0),
        lambda t: np.asarray(t).std(keepdims=True),
    ],
    ids=["64 bits", "only NumPy has it", "asarray"],
)
def test_what_cannot_be_recorded_is_computed_as_usual_and_said(fn):
    times = 1.7e9 + np.array([0.0, 0.001, 0.004])
    with pytest.warns(RuntimeWarning, match="NumPy arguments could not be recorded"):
        debugger = toolkit.debug(fn, times)
    np.testing.assert_allclose(debugger.recording.results[0], fn(times), 1e-6)
    with pytest.raises(UnavailableError, match="Python or NumPy had"):
        debugger.gradient("t", of=debugger.graph.outputs[0])


def test_numpy_arguments_still_serve_as_sizes_masks_and_data():
    kept = []

    def fn(x, sizes, mask):
        assert isinstance(x, np.ndarray) and repr(x) == repr(X) and f"{x.max():.1f}" == "2.0"
        kept.append(x + 1)
        parts = jnp.split(jnp.ravel(x), sizes)
        return parts[1].sum() + jnp.arange(3.0)[mask].sum() + jnp.ones(sizes[0]).sum()

    args = X, np.array([2, 4]), np.array([True, False, True])
    assert toolkit.debug(fn, *args).recording.results[0] == fn(*args)
    assert type(kept[0] * 2) is type(pickle.loads(pickle.dumps(kept[0]))) is np.ndarray
    np.testing.assert_array_equal(jnp.sin(kept[0]), jnp.sin(X + 1))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_equal_floats_have_their_own_gradients(wrap):
    def poly(w, p):
        return (w * p["a"] + w * w * p["b"] + w * 1.0).sum()

    args = jnp.array([1.0, 2.0]), {"a": 1.0, "b": 1.0}
    debugger = toolkit.debug(wrap(poly), *args)
    assert (debugger.gradient("p/a"), debugger.gradient("p/b")) == (3, 5)


@pytest.mark.parametrize("t", [0.0, 0.5])
@pytest.mark.parametrize(
    "other",
    [
        lambda w, t: w * (1.0 - t),
        lambda w, t: w * math.exp(t),
        lambda w, t: w * jnp.array([t, 2 * t]),
        lambda w, t: jax.jit(lambda w: w * t)(w),
        lambda w, t: t * t,
    ],
)
def test_a_float_that_python_computes_with_is_refused(other, t):
    def blend(w, t):
        return (w * t + other(w, t)).sum()

    w = jnp.array([1.0, 2.0])
    debugger = toolkit.debug(blend, w, t)
    with pytest.raises(UnavailableError, match="value of t:0"):
        debugger.gradient("t")
    np.testing.assert_allclose(debugger.gradient("w"), jax.grad(blend)(w, t), 1e-6)


@pytest.mark.parametrize(
    "through",
    [
        lambda x: float(x.max()),
        lambda x: (x * 2).sum().item(),
        np.tanh,
        lambda x: jnp.asarray(jax.device_get(x * 2)),
        lambda x: jnp.array(x.tolist()),
    ],
)
def test_a_path_through_the_host_is_refused_in_a_saved_run_too(through, tmp_path):
    def loss(w, x):
        return (w * x * through(x)).sum()

    w, x = jnp.asarray(X[0]), jnp.asarray(X[1])
    toolkit.debug(loss, w, x).save(tmp_path / "step.run")
    for debugger in toolkit.debug(loss, w, x), toolkit.load(tmp_path / "step.run"):
        with pytest.raises(UnavailableError, match="Python or NumPy had"):
            debugger.gradient("x")
        np.testing.assert_allclose(debugger.gradient("w"), jax.grad(loss)(w, x), 1e-6)


def test_reading_a_value_for_a_log_refuses_nothing():
    def step(x):
        h = jnp.sin(x) * 0.5
        before = float(h[0])
        loss = (h * h).sum()
        return loss, x * (before + float(loss))

    x = jnp.asarray(X[0])
    np.testing.assert_allclose(toolkit.debug(step, x).gradient("x"), jnp.sin(2 * x) / 4, 1e-5)
