"""Gradients agree with `jax.grad` of the same function, split by hand at the tensor."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import toolkit
from toolkit.errors import UnavailableError, UsageError

W = jnp.array([[0.3, -0.8, 0.5], [0.9, 0.1, -0.4], [-0.6, 0.7, 0.2]])
X = jnp.array([0.5, -1.0, 2.0])


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))


@jax.custom_vjp
def odd_sine(x):
    return jnp.sin(x)


odd_sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * x * 3,))


@jax.custom_vjp
def blocked(x):
    """A rule that leaves no code."""
    return x


blocked.defvjp(lambda x: (x, None), lambda _, g: (None,))


# In each program, `tap(name, value)` marks a tensor. Debugging gives it the name and no more.
def dense(w, x, tap):
    z = tap("z", w @ tap("data", x * 2))
    h = tap("h", jnp.tanh(z))
    total = tap("total", h + z)
    return (tap("r", jax.nn.relu(total)) ** 2).sum() + tap("n", jnp.linalg.norm(h))


def rules(w, x, tap):
    z = tap("z", w @ x)
    h = tap("h", jnp.tanh(clip_gradient(z)))
    q = tap("q", straight_through(h * 4))
    y = tap("y", odd_sine(q))
    return (y * h * jax.lax.stop_gradient(tap("frozen", jnp.exp(z)))).sum()


def repeated(w, x, tap):
    layer = jax.jit(lambda h: jnp.sin(w @ h))
    for i in range(3):
        x = tap(f"x{i}", layer(x) * 0.5 + x)
    tap("unused", layer(x))
    return tap("last", jnp.cos(x)).mean()


def recurrent(w, x, tap):
    def step(h, i):
        z = tap("z", w @ h, i)
        h = tap("h", h + jnp.tanh(odd_sine(z)), i)
        return h, h.sum()

    return (jax.lax.scan(step, x, jnp.arange(4))[1] ** 2).sum()


def reversed_scan(w, x, tap):
    def step(h, i):
        h = tap("h", jnp.tanh(w @ h) + tap("drive", x * i, 3 - i), 3 - i)
        return h, None

    return (tap("end", jax.lax.scan(step, x, jnp.arange(4), reverse=True)[0]) ** 2).sum()


def branched(w, x, tap):
    h = jax.lax.cond(x[0] > 0, lambda z: tap("taken", jnp.sin(z)) * z, jnp.cos, tap("z", w @ x))
    return (h * h).sum()


def checkpointed(w, x, tap):
    block = jax.checkpoint(lambda h: jnp.exp(tap("inside", jnp.sin(w @ h))))
    return (tap("out", block(x)) ** 2).sum()


PROGRAMS = dense, rules, repeated, recurrent, reversed_scan, branched, checkpointed
FORMS = {
    "loss": lambda f: f,
    "grad": jax.value_and_grad,
    "jitted step": lambda f: jax.jit(jax.grad(f)),
    "grad of jit": lambda f: jax.value_and_grad(jax.jit(f)),
}


def by_hand(program):
    zeros = {}

    def note(name, value, i=None):
        zeros[name] = np.zeros(value.shape if i is None else (4, *value.shape), np.float32)
        return value

    def split(nudges):
        return program(W, X, lambda name, x, i=None: x + nudges[name][() if i is None else i])

    jax.eval_shape(lambda: program(W, X, note))
    return jax.jit(jax.grad(split))(zeros)


def debugged(program, form):
    def loss(w, x):
        return program(w, x, lambda name, value, i=None: toolkit.name(value, name))

    return toolkit.debug(FORMS[form](loss), W, X)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_match_the_split_function(program, form):
    debugger = debugged(program, form)
    for name, expected in by_hand(program).items():
        if (name, form) != ("unused", "grad of jit"):  # JAX drops it there.
            np.testing.assert_allclose(debugger.gradient(name), expected, 1e-4, 1e-6, err_msg=name)
    expected = jax.grad(program)(W, X, lambda name, value, i=None: value)
    np.testing.assert_allclose(debugger.gradient("w"), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("form", ["loss", "jitted step"])
def test_one_iteration(form):
    debugger, expected = debugged(recurrent, form), by_hand(recurrent)["h"]
    np.testing.assert_allclose(debugger.gradient("h", iteration=1), expected[1], 1e-4)
    np.testing.assert_allclose(debugger.command("grad h -n 2").data, expected[2], 1e-4)
    assert [link.runs[-1] for link in debugger.command("grad h").links()] == list("0123")
    with pytest.raises(UsageError, match="no iteration 4"):
        debugger.gradient("h", iteration=4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rule", [clip_gradient, straight_through, odd_sine, blocked])
def test_a_lost_rule_never_gives_a_wrong_number(rule, form):
    def program(w, x, tap):
        data = tap("data", jnp.cos(x))
        z = tap("z", jnp.tanh(w @ data))
        total = tap("total", z + jnp.sin(z))
        return (jnp.exp(rule(total)) * w[0]).sum()

    debugger, refused = debugged(program, form), set()
    for name, expected in by_hand(program).items():
        try:
            np.testing.assert_allclose(debugger.gradient(name), expected, 1e-4, 1e-6, err_msg=name)
        except UnavailableError as error:
            assert "custom" in str(error)
            refused.add(name)
    if form == "loss":
        assert not refused
    elif rule is blocked:  # The run sent nothing past the rule, so there is no cotangent to read.
        assert refused == {"data", "z", "total"}
    else:
        assert refused <= {"total"}


@pytest.mark.parametrize(
    "ending",
    [lambda w, a, b: b + w[0], lambda w, a, b: b + w[1] * a, lambda w, a, b: b - w[1]],
)
def test_a_rule_that_leaves_no_code_before_a_sum(ending):
    def loss(w, x):
        a = w[0] + x
        return ending(w, a, blocked(a + 1)).sum()

    debugger = toolkit.debug(jax.jit(jax.value_and_grad(loss)), (X, 2 * X), X)
    with pytest.raises(UnavailableError, match="custom rule"):
        debugger.gradient("x")


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("twins", [(X, X), (np.array(X),) * 2, (np.ones(3), np.ones(3))])
def test_one_array_given_twice_is_two_inputs(twins, jitted):
    def loss(w, x, batch):
        return jnp.sum((jnp.tanh(w @ x) - batch["y"]) ** 2)

    args = W, twins[0], {"y": twins[1]}
    debugger = toolkit.debug(jax.jit(loss) if jitted else loss, *args)
    for_x, for_batch = jax.grad(loss, (1, 2))(*args)
    np.testing.assert_allclose(debugger.gradient("x"), for_x, 1e-5)
    np.testing.assert_allclose(debugger.gradient("batch/y"), for_batch["y"], 1e-5)


def test_in_history_an_array_used_as_two_parameters_gets_the_sum():
    def tied(a, b):
        return jnp.sum(jnp.tanh(a * 2) * b)

    with toolkit.lazy():
        results = jax.value_and_grad(tied, (0, 1))(X, X)
    debugger = toolkit.debug(results)
    got = debugger.gradient(debugger.graph.inputs[0].name)
    np.testing.assert_allclose(got, sum(results[1]), 1e-5)


STEPS = [
    lambda w, a, b: w @ a + b,
    lambda w, a, b: a * b - a,
    lambda w, a, b: a + b,
    lambda w, a, b: jax.nn.softmax(a) * 3,
    lambda w, a, b: jnp.where(a > b, jnp.sin(a), b),
    lambda w, a, b: jax.jit(lambda v: jnp.tanh(w @ v))(a) + jax.lax.stop_gradient(b),
    lambda w, a, b: jax.checkpoint(lambda v: jnp.cos(v * b))(a),
    lambda w, a, b: jax.lax.scan(lambda c, _: (jnp.sin(c + b), None), a, None, 2)[0],
    lambda w, a, b: jnp.concatenate(jnp.split(a, [1])[::-1]) * 0.5,
    lambda w, a, b: clip_gradient(a) + odd_sine(b),
]


@settings(max_examples=5)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 9)] * 2), min_size=2, max_size=6)
)
def test_a_random_jitted_step_gives_the_right_gradient_or_none(steps):
    def program(w, x, tap):
        values = [tap("v0", jnp.sin(w @ x)), tap("v1", jnp.cos(x))]
        for step, i, j in steps:
            operands = values[-1 - i % len(values)], values[-1 - j % len(values)]
            values.append(tap(f"v{len(values)}", step(w, *operands)))
        return (values[-1] ** 2).sum() + (values[-2] * w[0]).sum()

    debugger = debugged(program, "jitted step")
    for name, expected in by_hand(program).items():
        try:
            np.testing.assert_allclose(debugger.gradient(name), expected, 1e-3, 1e-5, err_msg=name)
        except UnavailableError:
            assert any(step is STEPS[-1] for step, _, _ in steps)


def test_differentiated_inputs_are_linked_to_their_gradients():
    def loss(params, x):
        h = jnp.tanh(jnp.tanh(x @ params["w"] + params["b"]) @ params["w"])
        return (h[0] * params["gain"] + params["shift"]).var() + (params["w"] ** 2).sum()

    params = {"w": W, "b": X, "gain": X, "shift": X}
    graph = toolkit.trace(jax.grad(loss), params, W)
    assert [tensor.cotangent for tensor in graph.inputs] == [*graph.outputs, None]


def test_an_input_that_was_not_differentiated():
    def loss(w, x):
        return reversed_scan(w, x, lambda name, value, i=None: value)

    gradient = toolkit.debug(jax.jit(jax.grad(loss)), W, X).gradient("x")
    np.testing.assert_allclose(gradient, jax.grad(loss, 1)(W, X), 1e-4)


def test_per_example_gradients():
    def loss(w, x):
        h = jnp.sin(w * x)
        return (h * h).sum()

    debugger = toolkit.debug(jax.jit(jax.vmap(jax.grad(loss), (None, 0))), X, W[:2])
    np.testing.assert_allclose(debugger.gradient("h"), 2 * jnp.sin(X * W[:2]), 1e-5)
    np.testing.assert_allclose(debugger.gradient("x"), jax.grad(loss, 1)(X, W[:2]), 1e-5)


def test_inside_shard_map():
    def body(x):
        h = jnp.sin(x)
        return h * h

    mesh, x = jax.sharding.Mesh(np.array(jax.devices()), "d"), jnp.arange(16.0)
    sharded = jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    debugger = toolkit.debug(jax.jit(jax.grad(lambda x: sharded(x).sum())), x)
    np.testing.assert_allclose(debugger.gradient("h"), 2 * np.sin(x).reshape(8, 2), 1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_rule_on_data_that_the_step_did_not_differentiate(form):
    def loss(w, x):
        return (w @ (clip_gradient(x) + odd_sine(x))).sum()

    gradient = toolkit.debug(FORMS[form](loss), W, X).gradient("x")
    np.testing.assert_allclose(gradient, jax.grad(loss, 1)(W, X), 1e-5)


def test_a_rule_on_an_input():
    def loss(x):
        return (odd_sine(x) ** 2).sum()

    debugger = toolkit.debug(jax.jit(jax.grad(loss)), X)
    np.testing.assert_allclose(debugger.gradient("x"), jax.grad(loss)(X), 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_training_step_with_a_metric_from_the_same_code(wrap):
    def error(w, x):
        residual = w @ x - 1
        return (residual**2).mean()

    def objective(w):
        return error(w, X) + 0.1 * (w * w).sum(), error(w, 2 * X)

    def step(w):
        (loss, metric), grads = jax.value_and_grad(objective, has_aux=True)(w)
        return w - grads, metric, loss

    debugger = toolkit.debug(wrap(step), W)
    np.testing.assert_allclose(debugger.gradient("residual"), 2 * (W @ X - 1) / 3, 1e-5)
    np.testing.assert_array_equal(debugger.gradient("residual_1"), 0)
    np.testing.assert_allclose(
        debugger.gradient("residual_1", of="metric"), 2 * (2 * W @ X - 1) / 3, 1e-5
    )
    assert debugger.gradient("loss") == 1


def halved(h):
    half = h / 2
    return clip_gradient(half)


def first(pair):
    return pair[0]


def clipped(h):
    return jax.tree.map(clip_gradient, h)


METRICS = {
    "rule": lambda h: (clip_gradient(h) ** 2).sum(),
    "method": lambda h: blocked(h).sum(),
    "returned": lambda h: (halved(h) ** 2).sum(),
    "wrapped": lambda h: (clipped(h) ** 2).sum(),
    "stop_gradient": lambda h: (jax.lax.stop_gradient(h) * h).sum(),
    "no rule": lambda h: (first([jnp.asarray(h)]).astype(h.dtype).reshape(len(h)) ** 2).sum(),
}


@pytest.mark.parametrize(
    ("kind", "form"),
    [*((kind, "jitted step") for kind in METRICS), ("returned", "eager"), ("rule", "grad of jit")],
)
def test_a_rule_on_the_way_to_an_auxiliary_result(kind, form):
    def unchanged(h):
        return h

    def objective(w, x):
        h = jnp.tanh(unchanged(x) @ w)
        metric = toolkit.name(METRICS[kind](h), "metric")
        return jnp.sin(unchanged(h) + h).sum(), metric

    step = jax.grad(jax.jit(objective) if form == "grad of jit" else objective, has_aux=True)
    debugger = toolkit.debug(jax.jit(step) if form == "jitted step" else step, W, X)
    wanted = jax.jacrev(objective, 1)(W, X)
    for of, expected in zip([None, "metric"], wanted):
        try:
            np.testing.assert_allclose(debugger.gradient("x", of=of), expected, 1e-4)
        except UnavailableError as error:
            assert "custom rule" in str(error) and kind not in ("stop_gradient", "no rule")


def test_an_auxiliary_result_is_not_taken_for_a_loss_that_is_not_linked():
    def objective(w, x):
        h = jnp.tanh(x @ w)
        return h.prod(), (h * h).sum()

    debugger = toolkit.debug(jax.jit(jax.grad(objective, has_aux=True)), W, X)
    with contextlib.suppress(UsageError):
        np.testing.assert_allclose(debugger.gradient("x"), jax.jacrev(objective, 1)(W, X)[0], 1e-4)


def test_a_second_derivative():
    def penalty(w):
        slope = jax.grad(lambda x: jnp.tanh(w @ x).sum())(X)
        return (slope**2).sum()

    debugger = toolkit.debug(jax.jit(jax.grad(penalty)), W)
    np.testing.assert_allclose(debugger.gradient("w"), jax.grad(penalty)(W), 1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_under_a_gradient_penalty_the_inner_gradient_is_not_the_answer(wrap):
    def objective(w, x):
        score, slope = jax.value_and_grad(lambda x: (jnp.sin(w * x) ** 3).sum())(x)
        loss = score + (slope**2).sum()
        return loss

    debugger = toolkit.debug(wrap(jax.value_and_grad(objective)), W[0], X)
    expected = jax.grad(objective, 1)(W[0], X)
    np.testing.assert_allclose(debugger.gradient("x", of="loss"), expected, 1e-4)
    assert debugger.graph.tensor("x").cotangent is None  # Summaries would log it.
    with pytest.raises(UsageError, match="any of score:0, loss:0"):
        toolkit.debug(wrap(objective), W[0], X).gradient("x")


@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: jax.lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
        lambda f, x: jax.lax.cond(x[0] > 0, f, jnp.sin, x),
        lambda f, x: jax.jit(f)(x * 1),
    ],
    ids=["scan", "cond", "jit"],
)
def test_two_models_that_differ_only_in_a_rule(around):
    def model(factor):
        scale = jax.custom_vjp(lambda x: x)
        scale.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
        return lambda x: around(lambda c: scale(c) * 2, x).sum()

    for factor in 1.0, -3.0:
        assert toolkit.debug(model(factor), X).gradient("x").tolist() == [2 * factor] * 3


@pytest.mark.parametrize("x", [X, 0 * X], ids=["data", "zeros"])
@pytest.mark.parametrize("form", ["grad", "jitted step", "grad of jit"])
def test_a_rule_that_leaves_no_code_and_lives_only_in_the_step(form, x, tmp_path):
    def objective(w, x):
        stop = jax.custom_vjp(lambda v: v)
        stop.defvjp(lambda v: (v, None), lambda _, g: (None,))
        return jnp.sum((stop(w * x) + w) ** 2)

    debugger = toolkit.debug(FORMS[form](objective), W[0], x)
    debugger.save(tmp_path / "step.run")
    for opened in debugger, toolkit.load(tmp_path / "step.run"):
        with pytest.raises(UnavailableError, match="custom rule"):
            opened.gradient("x")


def test_a_sum_that_shares_its_tangent_is_not_given_the_cotangent_of_its_term():
    steep = jax.custom_jvp(jnp.sin)
    steep.defjvp(lambda xs, ts: (jnp.sin(xs[0]), 3 * ts[0]))

    def loss(w):
        a = w * 2
        h = a + jax.lax.stop_gradient(a * a)
        return steep(h).sum() + jnp.cos(a).sum()

    debugger = toolkit.debug(jax.jit(jax.grad(loss)), X)
    cotangent = debugger.graph.tensor("h").cotangent  # Not every JAX keeps it apart.
    assert cotangent is None or debugger.value(cotangent).tolist() == [3, 3, 3]


def test_data_that_two_sums_read_is_not_taken_for_a_rule():
    def loss(w, x):
        h = x + jnp.tanh(w @ x)
        return ((h + x) ** 2).sum()

    debugger = toolkit.debug(jax.jit(jax.grad(loss)), W, X)
    np.testing.assert_allclose(debugger.gradient("x"), jax.grad(loss, 1)(W, X), 1e-4)


def test_a_training_loop_in_a_scan():
    def loss(w):
        h = jnp.sin(w) + w
        return (h * h).sum()

    def train(w):
        return jax.lax.scan(lambda w, _: (w - 0.1 * jax.grad(loss)(w), None), w, None, 3)[0]

    debugger = toolkit.debug(train, X)
    np.testing.assert_allclose(debugger.gradient("h"), 2 * debugger.value("h"), 1e-5)


def test_a_while_loop():
    def f(x):
        def body(state):
            y = state * 2
            return y

        return jax.lax.while_loop(lambda state: state < 10, body, x) ** 2

    np.testing.assert_allclose(toolkit.debug(f, 2.0).gradient("y"), [128, 64, 32])


def test_an_example_that_left_a_while_loop_gains_no_more_gradient():
    def f(x):
        doubled = jax.vmap(lambda x: jax.lax.while_loop(lambda y: y < 10, lambda y: y * 2, x))(x)
        return doubled.sum()

    np.testing.assert_allclose(toolkit.debug(f, jnp.array([1.0, 6.0])).gradient("x"), [16, 2])


def test_a_shard_map_that_prints_is_differentiated_on_its_shards():
    calls = []

    def local(block):
        jax.debug.callback(calls.append, block)
        return block * block.sum()

    @jax.jit
    def f(x):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        return jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(x).sum()

    gradient = toolkit.debug(f, jnp.arange(4.0)).gradient("x")
    jax.effects_barrier()
    np.testing.assert_allclose(gradient, [2, 2, 10, 10])
    assert len(calls) == 2


def test_what_to_differentiate_must_be_clear():
    def f(x):
        count = x.argmax()
        first, second = x.sum(), x.prod()
        return first, second, count

    debugger = toolkit.debug(f, X)
    with pytest.raises(UsageError, match="any of first:0, second:0"):
        debugger.gradient("x")
    with pytest.raises(UsageError, match="floating point"):
        debugger.gradient("count", of="first")
    np.testing.assert_allclose(debugger.gradient("x", of="second"), [-2, 1, -0.5])


@pytest.mark.parametrize("form", ["loss", "jitted step"])
def test_sizes_by_layer(form):
    def loss(w, x):
        dead = jax.nn.relu(-(x**2))
        faint = jnp.tanh(w @ (x + dead * 0))
        hidden = jnp.sin(faint * 1e-7 + x)
        wide = hidden * 2
        out = wide * 3
        last = out * 2
        final = last + x
        return final.sum()

    view = toolkit.debug(FORMS[form](loss), W, X).command("grad")
    rows = {line.split()[0]: line for line in str(view).splitlines()[1:] if line.strip()}
    assert rows["dead:0"].endswith("zero") and rows["faint:0"].endswith("vanishing")
    assert view.data["hidden:0"].rms == pytest.approx(12)
    assert list(view.data)[:3] == ["x:0", "dead:0", "w:0"]


def test_a_tensor_inside_a_custom_function_is_refused_and_not_zero():
    @jax.custom_vjp
    def squash(x):
        inside = jnp.tanh(x)
        return inside * 2

    squash.defvjp(lambda x: (squash(x), None), lambda _, g: (g * 5,))

    def loss(x):
        h = x + 1
        return squash(h).sum()

    debugger = toolkit.debug(loss, jnp.ones(2))
    assert debugger.gradient("h").tolist() == [5, 5]
    with pytest.raises(toolkit.ToolkitError, match="custom derivative"):
        debugger.gradient("inside")
