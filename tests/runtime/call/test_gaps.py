"""Values that reach a loss off the record, and arguments that are also captured."""

import copy
import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit.errors import UnavailableError

X = np.float32([2, 4])
MODES = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])


def assert_right_or_refused(debugger, name, expected):
    try:
        got = debugger.gradient(name)
    except UnavailableError:
        return
    np.testing.assert_allclose(got, expected, 1e-5)


def on_a_thread(h):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(jnp.sin, h).result()


def accumulated(h):
    total = jax.new_ref(jnp.zeros(2))
    for _ in range(2):
        total[...] += jnp.sin(h) / 2
    return total[...]


def accumulated_in_a_scan(h):
    total = jax.new_ref(jnp.zeros(2))

    def add(carry, _):
        total[...] += jnp.sin(h) / 2
        return carry, None

    jax.lax.scan(add, 0, length=2)
    return total[...]


REFS = {  # Each of these, and of the next, computes a sine.
    "new ref": lambda h: jax.new_ref(jnp.sin(h))[...],
    "frozen ref": lambda h: jax.ref.freeze(jax.new_ref(jnp.sin(h))),
    "written ref": accumulated,
    "ref in a scan": accumulated_in_a_scan,
}
OFF_THE_RECORD = {
    "materialize": lambda h: jnp.sin(toolkit.materialize(h)),
    "moved": lambda h: jnp.sin(jax.device_put(toolkit.materialize(h), jax.devices()[0])),
    "captured": lambda h: jax.jit(functools.partial(jnp.sin, toolkit.materialize(h)))(),
    "shard": lambda h: jnp.sin(h.addressable_shards[0].data),
    "copy": lambda h: jnp.sin(copy.copy(h)),
    "ahead of time": lambda h: jax.jit(jnp.sin).lower(X).compile()(h),
    "thread": on_a_thread,
    "pmap": lambda h: jax.pmap(jnp.sin)(h[None]).sum(0),
}


@pytest.mark.parametrize("after", [lambda y: y, np.asarray], ids=["array", "numpy"])
@pytest.mark.parametrize("sine", OFF_THE_RECORD.values(), ids=OFF_THE_RECORD)
def test_a_gap_is_not_taken_for_zero(sine, after):
    debugger = toolkit.debug(lambda x: (x + after(sine(x))).sum(), jnp.asarray(X))
    assert_right_or_refused(debugger, "x", np.cos(X) + 1)


THROUGH_PYTHON = {
    "numpy": lambda h: np.sin(np.asarray(h)),
    "uploaded": lambda h: jnp.asarray(np.sin(np.asarray(h))),
    "floats": lambda h: jnp.stack([math.sin(float(h[0])), math.sin(h[1].item())]),
    "traced": lambda h: jax.jit(lambda y=np.sin(jax.device_get(h)): jnp.asarray(y) * 1)(),  # noqa: B008
    "captured later": lambda h: jax.jit(functools.partial(jnp.add, on_a_thread(h), 0))(),
}


def history(loss, x):
    with toolkit.lazy():
        result = loss(x)
    return toolkit.debug(result)


@MODES
@pytest.mark.parametrize("way", [*OFF_THE_RECORD, *THROUGH_PYTHON])
def test_a_gap_in_history_is_not_taken_for_zero(way, mode):
    double, sine = mode(lambda x: x * 2), (OFF_THE_RECORD | THROUGH_PYTHON)[way]

    def loss(x):
        h = double(x)
        total = h + sine(h)
        return (total * 3).sum()

    debugger = history(loss, jnp.asarray(X))
    assert_right_or_refused(debugger, "h", 3 * np.cos(2 * X) + 3)
    assert_right_or_refused(debugger, "x", 6 * np.cos(2 * X) + 6)
    np.testing.assert_array_equal(debugger.gradient("total"), [3, 3])


@pytest.mark.parametrize("way", ["materialize", "ahead of time", "thread", "floats"])
def test_a_gap_before_the_first_operation_of_a_history(way):
    sine = (OFF_THE_RECORD | THROUGH_PYTHON)[way]
    debugger = history(lambda x: (x + sine(x)).sum(), jnp.asarray(X))
    assert_right_or_refused(debugger, "x", np.cos(X) + 1)


def test_in_history_what_was_there_before_a_read_allows_gradients():
    labels, scale, compiled = jnp.asarray(X), float(X[0]), jax.jit(jnp.abs).lower(X).compile()
    with ThreadPoolExecutor(1) as pool:
        prefetched = pool.submit(jax.device_put, X).result()
    with toolkit.lazy():
        w, weights = labels + 1, compiled(labels)
        for _ in range(4):
            batch = jnp.asarray(X)
            h = w * 3
            seen = float((h > 0).mean())
            g = h * prefetched
            seen += float(g.mean())
            loss = (g * labels * batch * weights * scale * 0.5).sum()
            w = w - 0.01 * w / float(loss)
    np.testing.assert_allclose(toolkit.debug(loss).gradient("h"), X**4)


@MODES
@pytest.mark.parametrize("sine", REFS.values(), ids=REFS)
def test_a_ref_is_not_taken_for_zero(sine, mode):
    def loss(x):
        return (x + sine(x)).sum()

    assert_right_or_refused(toolkit.debug(mode(loss), jnp.asarray(X)), "x", np.cos(X) + 1)
    x = jnp.asarray(X)
    with toolkit.lazy():
        result = mode(loss)(x)
    assert_right_or_refused(debugger := toolkit.debug(result), "x", np.cos(X) + 1)
    if mode is jax.jit:  # Its history keeps the writes.
        np.testing.assert_allclose(debugger.graph(*debugger.graph.arguments), result, 1e-5)


@MODES
def test_captured_weights_new_constants_and_refs_off_the_way_allow_gradients(mode):
    weights, scale, seen = jnp.asarray(X), jax.new_ref(jnp.float32(3)), jax.new_ref(jnp.zeros(2))
    with toolkit.lazy():
        pending = weights * 2

        def loss(x):
            seen[...] = x * x
            h = jax.jit(lambda v: v * weights * jnp.array([1.0, 2.0]))(x) * scale[...]
            return (h * jnp.array([1.0, 2.0]) + x * pending + x * jnp.asarray(X)).sum()

        debugger = toolkit.debug(mode(loss), jnp.asarray(X + 1))
    np.testing.assert_allclose(debugger.gradient("x"), X * [3, 12] + 3 * X)


def test_an_array_that_is_filled_on_a_device():
    x = jax.device_put(X, jax.devices()[0])
    debugger = toolkit.debug(lambda x: (x * x * jnp.ones_like(x)).sum(), x)
    np.testing.assert_array_equal(debugger.gradient("x"), 2 * X)
    assert_right_or_refused(toolkit.debug(lambda x: jnp.full_like(x, x.sum()).sum(), x), "x", 2)


def test_the_gradient_after_a_gap_is_given():
    def loss(x):
        h = on_a_thread(x) + x
        return (h * h).sum()

    got = toolkit.debug(loss, jnp.asarray(X)).gradient("h")
    np.testing.assert_allclose(got, 2 * (np.sin(X) + X), 1e-5)


def test_why_says_that_it_could_not_follow_a_ref():
    def logs(x):
        total = jax.new_ref(jnp.zeros(2))
        total[...] += jnp.log(-x)
        return total[...].sum()

    diagnosis = toolkit.why(logs, jnp.asarray(X))
    assert "read from a ref, whose earlier writes could not be followed" in diagnosis.reason
    assert "an input" not in str(diagnosis)
    assert "`log`" in toolkit.why(jax.jit(logs), jnp.asarray(X)).reason


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Holder:
    w: jax.Array


@MODES
@pytest.mark.parametrize("pack", [lambda w: w, lambda w: {"w": w}, lambda w: [w], Holder])
def test_an_argument_that_is_also_captured_or_given_twice(pack, mode):
    target = pack(jnp.asarray(X))

    def loss(params, again):
        w, same, captured = jax.tree.leaves((params, again, target))
        return (w * same * captured + jax.jit(lambda v: v * w * captured)(captured)).sum()

    debugger = toolkit.debug(mode(loss), target, target)
    np.testing.assert_allclose(debugger.gradient(debugger.graph.inputs[0]), 2 * X * X)


@MODES
@pytest.mark.parametrize(
    "convert", [lambda x: x, jnp.asarray, lambda x: jnp.asarray(x, jnp.float32), jax.device_put]
)
def test_a_numpy_argument_that_is_also_captured(convert, mode):
    debugger = toolkit.debug(mode(lambda x: (jnp.sin(x) * convert(X)).sum()), X)
    assert_right_or_refused(debugger, "x", np.cos(X) * X)


def watched(fn, *args):
    with pytest.raises(toolkit.Alarm) as caught:
        toolkit.watch(fn, until=lambda tensor, value: True)(*args)
    return caught.value.debugger


@jax.tree_util.register_pytree_node_class
class Layer:
    """A mutable pytree, as an nnx module is."""

    def __init__(self, w):
        self.w = w

    def tree_flatten(self):
        return [self.w], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@pytest.mark.parametrize("record", [toolkit.debug, watched])
def test_an_array_with_no_stand_in_is_not_merged_with_its_other_uses(record, tmp_path):
    model, other = Layer(jnp.asarray(X)), Layer(jnp.asarray(X) + 0)
    target = Layer(model.w)

    def bootstrap():
        return jnp.sin(target.w)

    def loss(model, again):
        h = model.w * again.w
        return (h * bootstrap()).sum()

    def gradient(debugger):
        return debugger.gradient(debugger.graph.inputs[0])

    record(loss, model, other).save(tmp_path / "a.run")
    for debugger in record(loss, model, other), toolkit.load(tmp_path / "a.run"):
        with pytest.raises(UnavailableError, match="also captures"):
            gradient(debugger)
        np.testing.assert_allclose(debugger.gradient("h"), np.sin(X), 1e-5)
    with pytest.raises(UnavailableError, match="twice"):
        gradient(record(loss, other, other))
    for debugger in record(loss, other, model), record(jax.value_and_grad(loss), model, other):
        np.testing.assert_allclose(gradient(debugger), X * np.sin(X), 1e-5)


@pytest.mark.nnx
def test_an_nnx_module_whose_clone_is_captured():
    from flax import nnx

    model = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    target, x = nnx.clone(model), jnp.asarray(X)

    def loss(model):
        return (model(x) * target(x)).sum()

    with pytest.raises(UnavailableError, match="also captures"):
        toolkit.debug(loss, model).gradient("model/kernel")
    target = jax.tree.map(jnp.copy, target)
    got = toolkit.debug(loss, model).gradient("model/kernel")
    np.testing.assert_allclose(got, jnp.outer(x, target(x)), 1e-5)


def test_changes_to_containers_reach_the_caller():
    w = jnp.asarray(X)
    state = {"w": w, "old": w, "log": (log := [w]), "holder": (holder := Holder(w))}

    def step(state):
        state["new"] = state.pop("old")
        state["log"].append(1)
        state["holder"].w = state["w"] + 1

    toolkit.debug(step, state)
    assert state.keys() == {"w", "new", "log", "holder"}
    assert state["w"] is state["new"] is log[0] is w
    assert state["log"] is log
    assert state["holder"] is holder
    assert log[1:] == [1]
    np.testing.assert_array_equal(holder.w, X + 1)


def test_a_custom_rule_on_a_float_is_not_ignored():
    reverse = jax.custom_vjp(lambda v: v)
    reverse.defvjp(lambda v: (v, None), lambda _, g: (-g,))
    steep = jax.custom_jvp(lambda v: v)
    steep.defjvp(lambda primals, tangents: (primals[0], 5 * tangents[0]))
    w = jnp.asarray(X)
    assert_right_or_refused(toolkit.debug(lambda t: (w * reverse(t)).sum(), 2.0), "t", -6)
    assert_right_or_refused(toolkit.debug(lambda t: (w * steep(t)).sum(), 2.0), "t", 30)


@MODES
@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int32, np.int64])
def test_numpy_scalars_are_inputs(kind, mode):
    x = jnp.asarray(X)
    debugger = toolkit.debug(mode(lambda x, t: (x * t).sum()), x, kind(3))
    assert [tensor.name for tensor in debugger.graph.inputs] == ["x:0", "t:0"]
    assert debugger.graph(x, kind(5)) == 30
    if issubclass(kind, np.floating):
        assert debugger.gradient("t") == 6


def test_numpy_scalars_still_serve_as_sizes_and_static_arguments():
    @functools.partial(jax.jit, static_argnums=(1, 2))
    def scaled(x, n, t):
        return x[:n].sum() * t

    def loss(x, n, t):
        return scaled(x, n, t) + x[:n].sum() + x[n] + jnp.ones(n).sum() + len(range(n))

    for _ in range(2):  # The second call finds the first one's jaxpr.
        debugger = toolkit.debug(loss, jnp.asarray(X), np.int64(1), np.float32(3))
        assert debugger.recording.results[0] == 14
        np.testing.assert_array_equal(debugger.gradient("x"), [4, 1])
        assert_right_or_refused(debugger, "t", 2)
