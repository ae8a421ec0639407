"""An edit gives what the program gives with that edit written in, backward pass included."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import toolkit
from tests.graph import models
from tests.graph.edit_programs import PARAMS, PROGRAMS, X, by_hand, normal, steep, unchanged
from toolkit import debug, intervene
from toolkit.errors import ArgumentTypeError, UnavailableError, UnknownNameError, UsageError

W = normal(0, 4, 4)


def assert_close(got, wanted):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-5)


def random_edits(rng, outer, inner):
    edits = {}
    for name in rng.sample([*outer, *inner], 2) + rng.sample(inner or outer, 1):
        k = rng.uniform(0.5, 1.5)
        edits[name] = rng.choice(changes(k, name in inner))
    return edits


def changes(k, in_loop):
    def at_one_iteration(h, iteration):
        return jnp.where(iteration == 1, jnp.cos(h), h * (k + iteration))

    everywhere = [
        lambda h: jnp.sin(h) * k + 0.1,
        lambda h: h * jnp.flip(h, -1) if h.ndim else h * h,
        lambda h: h * k,
        k / 2,
    ]
    return everywhere + [at_one_iteration] * 3 * in_loop


def edited_results(debugger, edits):
    for name, change in edits.items():
        debugger = debugger.edit(name, change)
    return debugger.replay.results()


@pytest.mark.parametrize("key", PROGRAMS)
def test_random_edits_match_the_program_rewritten_by_hand(key):
    program, outer, inner = PROGRAMS[key]
    loss, rng = program(unchanged), random.Random(key)
    step = jax.value_and_grad(loss)
    runs = [debug(step, PARAMS, X), debug(jax.jit(step), PARAMS, X)]
    rng.shuffle(runs)
    for run in runs:
        edits = random_edits(rng, outer, inner)

        @jax.jit
        def each_way(*args, edits=edits):
            outside = jax.value_and_grad(intervene(loss, edits), has_aux=True)(*args)
            written = jax.value_and_grad(program(by_hand(edits)))(*args)
            return written, outside, intervene(step, edits)(*args)

        wanted, outside, inside = each_way(PARAMS, X)
        assert_close(outside, wanted)
        assert_close(inside, wanted)
        assert_close(edited_results(run, edits), wanted)


@pytest.mark.parametrize("key", ["scanned", "scan_in_checkpoint"])
def test_what_jax_lifts_out_of_a_loop_does_not_take_a_variables_name(key):
    graph = toolkit.trace(jax.grad(PROGRAMS[key][0](unchanged)), PARAMS, X)
    assert graph.tensor("biased").node.op == "add"


def model(w, x):
    hidden = jnp.tanh(x @ w)
    out = hidden @ w
    return out.sum()


def layers(ws, x, reverse=False):
    def layer(h, w):
        mixed = h @ w
        return jnp.tanh(mixed), None

    return lax.scan(layer, x, ws, reverse=reverse)[0]


def test_it_is_plain_jax():
    edited = intervene(model, {"hidden": lambda h: h.at[..., 0].set(0)}, collect="hidden|out")

    def written(w, x):
        hidden = jnp.tanh(x @ w).at[..., 0].set(0)
        return (hidden @ w).sum(), {"hidden": hidden, "out": hidden @ w}

    assert_close(edited(W, x=X), written(W, X))
    assert_close(edited(W, normal(1, 5, 3, 4)), written(W, normal(1, 5, 3, 4)))
    assert_close(jax.vmap(edited, (None, 0))(W, X), jax.vmap(written, (None, 0))(W, X))
    assert_close(jax.jvp(edited, (W, X), (W, X)), jax.jvp(written, (W, X), (W, X)))
    assert edited(W, X)[1].keys() == {"hidden", "out"} and intervene(model)(W, X)[1] == {}


def test_an_edit_may_close_over_traced_values_and_compiles_once():
    traces = []

    def scaled(layer, scale):
        traces.append(1)
        edits = {"mixed": lambda h, iteration: jnp.where(iteration == layer, h * scale, h)}
        return intervene(layers, edits)(PARAMS["layers"], X)[0].sum()

    def written(layer, scale):
        h = X
        for i, w in enumerate(PARAMS["layers"]):
            h = jnp.tanh(h @ w * (scale if i == layer else 1))
        return h.sum()

    compiled = jax.jit(jax.value_and_grad(scaled, 1))
    for layer in range(3):
        assert_close(compiled(layer, 0.5), jax.value_and_grad(written, 1)(layer, 0.5))
    assert len(traces) == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_collected_values_are_the_debuggers_and_can_be_patched_in(reverse):
    args = PARAMS["layers"], X, reverse
    wanted, collected = intervene(layers, collect="mixed")(*args)
    ((name, stacked),) = collected.items()
    assert_close(stacked, debug(layers, *args).value(name))
    other = PARAMS["layers"], X + 1, reverse
    assert_close(intervene(layers, collected)(*other)[0], wanted)
    assert_close(debug(layers, *other).edit(name, stacked).replay.results(), wanted)


def test_nested_loops_and_while_loops():
    def nested(x):
        def outer(x, _):
            def inner(state):
                doubled = state[0] * 2
                return doubled, state[1] + 1

            return lax.while_loop(lambda state: state[1] < 2, inner, (x, 0))[0], None

        return lax.scan(outer, x, length=2)[0]

    def until(x):
        def grow(x):
            grown = x + 1
            return grown

        return lax.while_loop(lambda x: x < 5, grow, x)

    edits = {"doubled": lambda h, iteration: h + iteration}
    assert (
        intervene(nested, edits)(1.0)[0]
        == debug(nested, 1.0).edit(*edits.popitem()).replay.results()[0]
        == 21
    )
    edits = {"grown": lambda h, iteration: h + iteration}
    assert intervene(jax.vmap(until), edits)(jnp.array([0.0, 3.5]))[0].tolist() == [6, 6.5]


def test_inputs_constants_slots_and_python_arguments():
    def f(x, scale, times, mode="double"):
        left, right = jnp.split(x @ W * scale, 2, axis=1)
        assert mode == "double" and type(times) is int
        return {"sum": (left - right) * times, "mode": mode}

    edits = {"x": jnp.ones_like, "W": np.eye(4), "scale": 3, "left": 5.0, "right": lambda r: r - 2}
    result, collected = intervene(f, edits, ["left", "right"])(X, 2.0, 2)
    assert result["mode"] == "double" and (result["sum"] == 8).all()
    assert [float(value[0, 0]) for value in collected.values()] == [5, 1]


def test_custom_derivatives_and_effects_behave_as_in_the_function():
    seen = []

    @jax.custom_vjp
    def ruled(x):
        inside = jnp.sin(x)
        return inside * 2

    ruled.defvjp(lambda x: (ruled(x), None), lambda _, g: (g * 7,))

    def f(x):
        h = x * 2
        jax.debug.callback(lambda h: seen.append(float(h)), h)
        return ruled(h)

    gradient, collected = jax.grad(intervene(f, {"h": lambda h: h * 3}, "inside"), has_aux=True)(
        1.0
    )
    assert (gradient, seen) == (42, [6])
    assert_close(collected, jnp.sin(6.0))
    assert intervene(f, {"inside": 4.0})(1.0)[0] == 8
    with pytest.raises(UnavailableError, match="custom derivative"):
        jax.grad(intervene(f, {"inside": lambda y: y * 2}), has_aux=True)(1.0)


def test_the_result_of_a_custom_function_keeps_its_rule_in_a_debugger():
    def f(x):
        bent = steep(x)
        return (bent**2).sum()

    edited = debug(f, X).edit("bent", lambda y: y * 2)
    assert_close(edited.gradient("x"), jax.grad(lambda x: ((steep(x) * 2) ** 2).sum())(X))
    assert_close(edited.value("bent"), 2 * jnp.sin(X))


def test_a_replaced_tensor_sends_no_nan_backwards():
    def loss(w):
        root = jnp.sqrt(w * 1.0)
        return (root * w).sum()

    w = jnp.array([0.0, 4.0])
    assert jnp.isnan(jax.grad(loss)(w)).any()
    assert intervene(jax.grad(loss), {"root": 3.0})(w)[0].tolist() == [3, 3]
    assert debug(jax.grad(loss), w).edit("root", 3.0).replay.results()[0].tolist() == [3, 3]


def test_a_gradient_is_changed_only_for_those_it_is_returned_to():
    def step(w, b):
        dw, db = jax.grad(lambda w, b: jnp.sin(X @ w + b).sum(), (0, 1))(w, b)
        return w - dw, b - db

    name = toolkit.trace(step, W, X).outputs[1].node.inputs[1].name
    new_w, new_b = intervene(step, {name: 0.0})(W, X)[0]
    assert_close((new_w, new_b), (step(W, X)[0], X))


@pytest.mark.parametrize(
    "transform",
    [jax.jacfwd, jax.hessian, lambda f: lambda w, x: jax.jvp(lambda w: f(w, x), (w,), (w,))],
)
def test_other_derivatives_inside_the_function_are_refused(transform):
    with pytest.raises(UnavailableError, match=r"hidden:0 cannot be edited.*`jax.grad` of"):
        intervene(transform(model), {"hidden": lambda h: h * 2})(W, X)


def test_what_has_no_fixed_number_of_values_is_not_collected():
    def f(x):
        def branch(x):
            inside = x * 2
            return inside

        outside = lax.cond(x > 0, branch, jnp.sin, x)
        return outside

    with pytest.raises(UsageError, match="no fixed number"):
        intervene(f, collect="inside")(1.0)
    with pytest.warns(UserWarning, match="cannot be collected"):
        assert intervene(f, collect="outside")(1.0)[1]["outside"] == 2


@pytest.mark.parametrize(
    ("edits", "collect", "error", "words"),
    [
        ({"hiden": 0}, None, UnknownNameError, "Did you mean hidden"),
        ({"hidden": jnp.ones(4)}, None, UsageError, r"f32\[2,4\], but its edit is f32\[4\]"),
        (
            {"hidden": lambda h: h[0]},
            None,
            UsageError,
            r"f32\[2,4\], but its edit returned f32\[4\]",
        ),
        ({"hidden": lambda h: h > 0}, None, ArgumentTypeError, r"f32\[2,4\].*bool\[2,4\]"),
        ({"hidden": 1j}, None, ArgumentTypeError, "keeps the dtype"),
        ({"hidden": lambda h: None}, None, ArgumentTypeError, "returned NoneType"),
        ({"hidden": lambda h: np.sin(h)}, None, UsageError, "hidden:0 needs a concrete value"),
        ({"hidden": "zero"}, None, ArgumentTypeError, "is str"),
        ({"hidden": lambda h, iteration: h}, None, UsageError, "in no `scan`"),
        ({"hidden": 0, "hidden:0": 1}, None, UsageError, "same tensor"),
        ([("hidden", 0)], None, ArgumentTypeError, "is a dict"),
        (None, "hiden", UnknownNameError, "No tensor matches 'hiden'. Did you mean hidden"),
        (None, ["out", "nothing.*"], UnknownNameError, "nothing"),
        (None, "*", UsageError, r"write `\.\*`"),
        (None, 3, ArgumentTypeError, "not int"),
    ],
)
def test_bad_input(edits, collect, error, words):
    with pytest.raises(error, match=words):
        toolkit.intervene(model, edits, collect)(W, X)


def test_a_name_that_holds_a_tree():
    def step(params, x):
        grads = jax.grad(lambda params: jnp.sin(x @ params["w"] + params["b"]).sum())(params)
        return jax.tree.map(jnp.subtract, params, grads)

    def doubled(tree):
        return jax.tree.map(lambda leaf: leaf * 2, tree)

    params = {"w": W, "b": W[0]}
    run, new = debug(step, params, X), step(params, X)
    for change in doubled, doubled(params):
        assert_close(intervene(step, {"params": change})(params, X)[0], step(doubled(params), X))
    assert_close(run.edit("grads", 0).replay.results(), params)
    frozen = run.edit("grads", lambda grads: grads | {"b": 0.0})
    assert_close(frozen.replay.results(), new | {"b": params["b"]})
    with pytest.raises(UsageError, match="from other leaves"):
        run.edit("grads", lambda grads: grads | {"b": grads["w"][0]})
    with pytest.raises(UsageError, match="has the structure"):
        run.edit("grads", lambda grads: grads["w"])


@pytest.mark.parametrize(
    "library",
    [models.in_linen, models.in_equinox, pytest.param(models.in_nnx, marks=pytest.mark.nnx)],
)
def test_a_layer_by_its_path(library):
    apply, weights = library()

    def loss(weights, x):
        return apply(weights, x).var()

    edits = {"blocks/1/attn": lambda out: out.at[:, :2].set(0), "blocks/0": jnp.sin}
    _, collected = intervene(apply, edits, "blocks/1/attn")(weights, models.X)
    edited = next(value for name, value in collected.items() if name.endswith("attn"))
    assert not edited[:, :2].any() and edited[:, 2:].all()
    wanted = jax.jit(jax.value_and_grad(intervene(loss, edits), has_aux=True))(weights, models.X)
    run = debug(jax.jit(jax.value_and_grad(loss)), weights, models.X)
    assert_close(edited_results(run, edits), wanted)
