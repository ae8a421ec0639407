"""`edit`, `set`, `values` and the gradient of a slice, on a debugger."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import toolkit
from tests.graph.edit_programs import PARAMS, X, normal
from tests.graph.test_edits import assert_close, layers, model
from toolkit import debug
from toolkit.errors import UnavailableError, UnknownNameError, UsageError

W = normal(0, 4, 4)


def test_the_old_debugger_is_untouched_and_the_new_one_is_whole(tmp_path):
    def step(w, x, scale=1):
        def loss(w):
            hidden = jnp.tanh(x @ w)
            return jnp.sin((hidden if scale == 1 else hidden * scale) @ w).sum()

        grads = jax.grad(loss)(w)
        return optax.apply_updates(w, optax.sgd(0.1).update(grads, optax.sgd(0.1).init(w))[0])

    before = debug(jax.jit(step), W, X)
    after = before.edit("hidden", lambda h: h * 3)
    assert_close(after.value("hidden"), 3 * before.value("hidden"))
    assert_close(after.replay.results(), step(W, X, 3))
    assert_close(after.gradient("w"), (W - step(W, X, 3)) * 10)
    assert_close(after.gradient("hidden"), jnp.cos(after.value("hidden") @ W) @ W.T)
    assert_close(before.replay.results(), step(W, X))
    assert_close(after.edit("hidden", lambda h: h * 2).replay.results(), step(W, X, 6))
    assert toolkit.diff(before, after).tensor.endswith("hidden:0")
    for line in "lt", "ni hidden", "li -r hidden", "pt hidden", "grad", "lp", "ri -c", "why":
        assert "does not reproduce" not in str(after.command(line))
    after.save(tmp_path / "edited.run")
    loaded = toolkit.load(tmp_path / "edited.run")
    assert_close(loaded.edit("hidden", lambda h: h / 3).replay.results(), step(W, X))


def test_the_history_of_a_lazy_array():
    with toolkit.lazy():
        w = W
        for _ in range(3):
            loss, grads = jax.value_and_grad(model)(w, X)
            old, w = w, w - 0.01 * grads
        edited = debug((loss, grads)).edit("hidden", jnp.ones((2, 4)))
    assert_close(edited.replay.results(), (2 * old.sum(), jnp.full((4, 4), 2.0)))


def test_why_blames_an_edit_and_finds_nothing_once_the_cause_is_edited_away():
    def f(x):
        logs = jnp.log(x)
        return logs.sum()

    assert debug(f, X).why() and not debug(f, X).edit("x", jnp.abs).why()
    assert not debug(f, X).edit("logs", jnp.nan_to_num).why()
    assert (
        debug(f, jnp.abs(X)).edit("logs", lambda h: h * jnp.nan).why().tensor == "logs/edit/mul:0"
    )


def test_a_callbacks_result_is_kept_only_if_the_edit_does_not_reach_it():
    def f(x, y):
        doubled = jax.pure_callback(lambda x: x * 2, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        total = doubled + y
        return total

    run = debug(f, X, X)
    assert_close(run.edit("y", 1).value("total"), 2 * X + 1)
    assert_close(run.edit("doubled", 1).value("total"), X + 1)
    with pytest.raises(UnavailableError, match="callback"):
        run.edit("x", 1).value("total")


def test_what_python_computed_from_the_old_value_is_not_shown():
    def f(x):
        h = x * 2
        other = x + 1
        scaled = other / float(h.max())
        return scaled

    run = debug(f, X)
    with pytest.raises(UnavailableError, match="Python had"):
        run.edit("h", 1).value("scaled")
    assert_close(run.edit("other", 1).value("scaled"), np.full(X.shape, 0.5 / X.max()))


def lazily(fn, *args):
    with toolkit.lazy():
        result = fn(*args)
    return debug(result)


@pytest.mark.parametrize("record", [debug, lazily])
@pytest.mark.parametrize(
    "is_positive",
    [
        lambda h: h.max() > 0,
        lambda h: float(h.max()) > 0,
        lambda h: np.asarray(h).max() > 0,
        lambda h: jax.device_get(h).max() > 0,
        lambda h: int(h.max() > 0),
        lambda h: jax.jit(lambda h: h.max())(h).item() > 0,
        lambda h: np.asarray(jax.jit(lambda h: h.max())(h)) > 0,
    ],
)
def test_nothing_is_shown_of_a_branch_that_python_may_not_take(record, is_positive, tmp_path):
    def f(x):
        h = x * 2
        before = h + 1
        out = jnp.sin(before) if is_positive(h) else jnp.cos(before)
        return out

    record(f, X).save(tmp_path / "a.run")
    for run in record(f, X), toolkit.load(tmp_path / "a.run"):
        assert not run.edit("h", -1).value("before").any()
        with pytest.raises(UnavailableError, match="Python had"):
            run.edit("h", -1).value("out")
        assert_close(run.edit("before", 1).value("out"), jnp.sin(jnp.ones(X.shape)))


@pytest.mark.parametrize("record", [debug, lazily])
def test_a_branch_that_stays_and_a_printed_value_take_nothing_away(record):
    def f(x):
        h = x * 2
        print(h, f"{h.max():.3f}")
        is_positive = h.max() > 0
        out = (jnp.sin(h) if is_positive else jnp.cos(h)) * is_positive
        return out

    assert_close(record(f, X).edit("h", 1).value("out"), jnp.sin(jnp.ones(X.shape)))


def scaled_by(x, rate):
    return x * rate


def scaled_or_not(x, rate):
    return x * rate if rate > 1 else x - rate


def with_alias(x, options):
    rate = options["rate"]
    print(f"{rate:.2f}", options["mode"] == "quiet")
    return jax.vmap(lambda row: scaled_by(row, rate=rate))(x)


@pytest.mark.parametrize(
    ("fn", "decides"),
    [
        (lambda x, options: x * options["rate"], False),
        (with_alias, False),
        (lambda x, options: scaled_or_not(x, options["rate"]), True),
        (lambda x, options: x * max(options["rate"], 1), True),
        (lambda x, options: x * options["rate"] if options.get("rate") > 1 else x, True),
        (lambda x, options: jax.vmap(lambda row: scaled_or_not(row, options["rate"]))(x), True),
    ],
)
def test_a_float_that_python_may_have_tested(fn, decides):
    edited = debug(fn, X, {"rate": 2.0, "mode": "loud"}).edit("rate", 0.5)
    if decides:
        with pytest.raises(UnavailableError, match="Python had"):
            edited.value(edited.graph.outputs[0])
    else:
        assert_close(edited.replay.results(), fn(X, {"rate": 0.5, "mode": "loud"}))


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_of_a_lazy_run(wrap, scaled):
    step, w, weights, losses = wrap(jax.value_and_grad(model)), W, [], []
    with toolkit.lazy():
        for _ in range(8):
            weights.append(w)
            loss, grads = step(w, X)
            w = w - (0.01 / float(loss) if scaled else 0.01) * grads
            losses.append(float(loss))
    for run in toolkit.history(w)[5], debug(w, step=5):
        edited = run.command("set hidden 1").data
        with pytest.raises(UsageError, match="An edit is of one step"):
            edited.command("step +1")
        if scaled:
            assert_close(edited.value("grads"), jnp.full((4, 4), 2.0))
            with pytest.raises(UnavailableError, match="Python had"):
                edited.value(edited.graph.outputs[0])
        else:
            assert_close(edited.replay.results(), weights[5] - 0.02)
        assert_close(run.replay.results(), weights[6])


def test_a_tensor_that_a_jitted_loop_captured_is_edited_there_too():
    def f(x):
        step = x * 2
        return jax.jit(lambda: lax.scan(lambda c, _: (c + step, None), X * 0, length=3)[0])()

    assert_close(debug(f, X).edit("step", 1).replay.results(), jnp.full(X.shape, 3.0))


def test_a_saved_run_shows_no_element_that_it_lacks(tmp_path):
    def f(table, i):
        row = table[i] * 2
        return row

    debug(f, normal(0, 50, 4), jnp.array([3])).save(tmp_path / "a.run")
    run = toolkit.load(tmp_path / "a.run")
    with pytest.raises(UnavailableError, match="only the elements"):
        run.edit("i", jnp.array([4])).value("row")
    with pytest.raises(UnavailableError):
        run.edit("table", jnp.flip)
    assert (run.edit("table", 1).value("row") == 2).all()


def test_set():
    run = debug(model, W, X)
    hidden = run.value("hidden")
    shown = run.command("set hidden[:, 1] 0")
    assert_close(shown.data.value("hidden"), hidden.at[:, 1].set(0))
    assert f"to {shown.data.replay.results()[0]!s}" in str(shown)
    for line, wanted in {
        "set hidden -1": hidden * 0 - 1,
        "set hidden[0] old * 2 + `x[1]`": hidden.at[0].set(hidden[0] * 2 + X[1]),
        "set hidden `hidden` > 0": (hidden > 0) * 1.0,
        "set hidden[1, :2] [7, 8]": hidden.at[1, :2].set([7, 8]),
    }.items():
        assert_close(run.command(line).data.value("hidden"), wanted)
    assert_close(run.command("set hidden old * 2").data.gradient("x"), 2 * run.gradient("x"))
    assert "No result" in str(run.command("set hidden old"))
    assert run.complete("set hid") == ["hidden"]


def test_set_in_a_loop():
    run = debug(layers, PARAMS["layers"], X)
    values = run.command("set mixed 1 -n -2").data.value("mixed")
    assert_close(values[:2], np.stack([run.value("mixed", 0), np.ones(X.shape)]))
    assert run.command("set mixed[0, 0] iteration").data.value("mixed")[:, 0, 0].tolist() == [
        0,
        1,
        2,
    ]
    with pytest.raises(UsageError, match="no iteration 3"):
        run.command("set mixed 1 -n 3")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("set hidden", "EXPRESSION is missing"),
        ("set hidden jnp.ones(3)", r"f32\[2,4\], but its new value is f32\[3\]"),
        ("set hidden[0] 1j", r"f32\[4\], but its new value is c64"),
        ("set hidden[5] 0", "outside axis 0"),
        ("set hidden x", "backticks"),
        ("set hidden np.sin(old)", "Use jnp"),
        ("set hidden None", "NoneType"),
        ("set hidden 0 -n 1", "inside no loop"),
    ],
)
def test_a_bad_set(line, words):
    with pytest.raises(UsageError, match=words):
        debug(model, W, X).command(line)


def test_a_tensor_of_another_run_is_refused():
    with pytest.raises(UsageError, match="another run"):
        debug(model, W, X).edit(debug(model, W, X).graph.tensor("hidden"), 0)


def test_values():
    def f(x):
        for i in range(2):
            with jax.named_scope(f"block_{i}"):
                h = lax.cond(x.sum() < 100, jnp.sin, jnp.cos, x)
                x = h * 2
        return x

    run = debug(f, X)
    assert_close(run.values(r"block_\d/h$|block_0/x")["block_1/h"], jnp.sin(2 * jnp.sin(X)))
    found = run.values("block_0")
    assert any("sin" in name for name in found) and not any("cos" in name for name in found)
    with pytest.raises(UnknownNameError, match="No tensor matches"):
        run.values("attention")
    gradients = debug(jax.grad(model), W, X).values("gradients/hidden")
    assert_close(gradients["gradients/hidden"], jnp.ones((2, 4)) @ W.T)


def test_the_gradient_of_a_slice():
    def out(x):
        return jnp.tanh(x @ W) @ W

    for run in debug(model, W, X), debug(jax.jit(jax.grad(model)), W, X):
        assert_close(run.gradient("x", of="out[0, -1]"), jax.grad(lambda x: out(x)[0, -1])(X))
        shown = run.command("grad x --of out[:, 1:3]")
        assert_close(shown.data, jax.grad(lambda x: out(x)[:, 1:3].sum())(X))
        assert (
            "out:0[:, 1:3]" in shown.title and "out:0[1]" in run.command("grad --of out[1]").title
        )
    with pytest.raises(UsageError, match="outside axis 1"):
        run.gradient("x", of="out[0, 4]")


def test_a_slice_of_a_loss_that_the_run_differentiated_whole():
    def loss(w, row):
        hidden = jnp.tanh(row @ w)
        each = (hidden**2).sum()
        return each

    run = debug(jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0))), W, X)
    assert_close(run.gradient("hidden", of="each[1]"), (2 * jnp.tanh(X @ W)).at[0].set(0))
