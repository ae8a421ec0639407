"""Series, against the values that plain JAX gives for the same loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from tests.debugger.series.loops import (
    LAYERS,
    STEPS,
    batch,
    evaluate,
    expected,
    start,
    train,
    update,
)
from toolkit import _progress
from toolkit.debugger._series import REDUCTIONS, _reading
from toolkit.errors import ArgumentTypeError, NoHistoryError, UnknownNameError, UsageError
from toolkit.runtime._log import Replayer
from toolkit.runtime._state import RUNTIME

close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-6)


@pytest.fixture(scope="module", params=["jit", "eager"])
def run(request):
    step = jax.jit(update, donate_argnums=0) if request.param == "jit" else update
    return toolkit.history(train(step))


@pytest.fixture
def replayed(monkeypatch):
    """The numbers of the entries that are run again."""
    numbers, run = [], Replayer._run

    def counted(self, entry, *args):
        numbers.append(entry.number)
        return run(self, entry, *args)

    monkeypatch.setattr(Replayer, "_run", counted)
    return numbers


def test_numbers_that_the_steps_gave_take_no_replay(run, replayed):
    series = run.series("loss")
    assert series.steps.tolist() == list(range(STEPS)) and series.values.dtype == np.float32
    close(series.values, expected("loss"))
    close(run.series("loss", jnp.sqrt, steps=slice(-3, None)), np.sqrt(expected("loss")[-3:]))
    assert list(run.curves) == ["loss", "val/loss"] and "val/loss" in str(run)
    assert replayed == []


def test_a_validation_loss_is_not_the_training_loss(run):
    series = run.series("val/loss")
    assert series.steps.tolist() == [3, 7, 11]
    close(series.values, expected("val"))
    close(run.curves["val/loss"].values, np.mean(expected("val"), axis=1))
    close(run.series("val/out", "max").values, np.max(expected("val_out"), axis=(2, 3)))


def test_a_validation_tensor_with_no_name_is_followed_from_its_debugger():
    step = jax.jit(update)
    with toolkit.lazy():
        params = start()
        for i in range(8):
            params, _ = step(params, *batch(i))
            if i % 4 == 3:
                val = evaluate(params, *batch(100))
    series = toolkit.debug(val).command("plot evaluate/abs -r mean").data
    assert series.steps.tolist() == [3, 7]
    close(series.values, [pair[0] for pair in expected("val")[:2]])


def test_any_tensor_is_read_in_one_pass_whatever_its_shape(run, replayed):
    series = run.series(["out", "params/head", "gradients/params/head"], jnp.max)
    assert len(replayed) < 2 * len(set(replayed))  # The coarse curve may repeat a few.
    for i, name in enumerate(["out", "head", "head_gradient"]):
        close(series.values[:, i], [x.max() for x in expected(name)])
    whole = run.series("out").values  # The last batch of each epoch is short.
    assert [x.shape for x in whole] == [x.shape for x in expected("out")]
    close(np.concatenate(whole), np.concatenate(expected("out")))


def test_a_tensor_in_a_scan_has_an_axis_for_its_layers(run):
    series = run.series(["h", "gradients/h"], jnp.sum)
    assert series.values.shape == (STEPS, 2, LAYERS)
    close(series["h"], [x.sum((1, 2)) for x in expected("h")])
    close(series["gradients/h"], [x.sum((1, 2)) for x in expected("h_gradient")])
    assert [curve.label for curve in series["h"].drawn().curves] == ["[0]", "[1]", "[2]"]


def test_a_gradient_that_the_run_did_not_compute(run):
    errors = [batch(i)[1] - expected("out")[i] for i in (0, 5)]
    close(run.series("gradients/y", steps=[0, 5]).values, [2 * x / x.size for x in errors])


@pytest.mark.parametrize("name", ["params/", "params/[a-z]+", re.compile("params/(head|w)")])
def test_a_tree_or_a_pattern_has_a_line_for_each_tensor(run, name):
    series = run.series(name, "norm", steps=range(2, 6))
    assert sorted(series.names) == ["params/head", "params/w"]
    close(series["params/w"], [np.linalg.norm(x) for x in expected("w")[2:6]])


def test_every_tensor_of_a_debugger_is_followed_to_itself(run):
    """Those without a name are numbered by what else their graph holds."""
    debugger = run[5]
    tensors = {
        t.name: t
        for node in debugger.graph.nodes
        for t in node.outputs
        if node.inputs and node.op != "convert_element_type" and t.shape
    }
    found = run.across.finder.follow(debugger.recording, tensors)
    series = run.across.series("all", found, True, toolkit.debugger._series.reduction(None), [5])
    assert len(tensors) > 30
    for name, tensor in tensors.items():
        close(series[name].values[0], debugger.value(tensor), err_msg=name)


def test_a_series_converts_to_pandas_and_draws_with_matplotlib(run):
    from matplotlib.figure import Figure

    close(run.series("loss").to_pandas().loc[4], expected("loss")[4])
    frame = run.series(["loss", "val/loss"]).to_pandas()
    assert list(frame) == ["loss", "val/loss[0]", "val/loss[1]"] and frame.index.name == "step"
    assert frame["val/loss[1]"].dropna().index.tolist() == [3, 7, 11]
    first, _ = run.series("val/loss").plot(Figure().subplots()).lines
    assert np.flatnonzero(np.isfinite(first.get_ydata())).tolist() == [3, 7, 11]
    assert run.series("loss")._repr_mimebundle_()["image/svg+xml"].startswith("<svg")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        (["los"], UnknownNameError, "Did you mean .*loss"),
        (["zz.*"], UnknownNameError, "No tensor matches"),
        (["(("], UsageError, "not a regular expression"),
        ([[]], UsageError, "empty"),
        ([3], ArgumentTypeError, "name such as"),
        (["out", "maxx"], UsageError, "Did you mean max"),
        (["out", 3], ArgumentTypeError, "JAX function"),
        (["out", lambda x: float(x.sum())], UsageError, "`reduce` failed on .*out"),
        (["out", None, [99]], NoHistoryError, "no step 99"),
        (["out", None, [1.5]], UsageError, "whole number"),
        (["out", None, slice(5, 2)], UsageError, "picks none"),
        (["out", None, slice(0, 2, 0)], UsageError, "picks no steps"),
        (["out", lambda x: jnp.zeros((9000, 9000)) + x.sum()], UsageError, "`reduce`.*`steps`"),
    ],
)
def test_bad_input_is_refused_before_any_replay(run, replayed, arguments, kind, words):
    with pytest.raises(kind, match=words):
        run.series(*arguments)
    assert replayed == []


def test_reductions_do_not_overflow():
    x = jnp.full(1000, 3e37, jnp.bfloat16)
    close(jax.jit(REDUCTIONS["rms"])(x), float(x[0]), rtol=1e-4)
    close(jax.jit(REDUCTIONS["norm"])(x[:4]), 2 * float(x[0]), rtol=1e-4)


def test_branches_have_gaps_and_loops_keep_their_order():
    @jax.jit
    def step(w, i):
        def body(c, row):
            running = c + row
            return running, None

        w = jax.lax.cond(i % 2 == 0, lambda: toolkit.name(w + 1, "even"), lambda: w)
        total = jax.lax.scan(body, w, jnp.arange(3.0), reverse=True)[0]
        return jax.lax.fori_loop(0, i, lambda _, c: toolkit.name(c + 1, "turn"), total)

    with toolkit.lazy():
        w = jnp.zeros(())
        for i in range(1, 5):
            w = step(w, i)
    run = toolkit.history(w)
    assert run.series("even").steps.tolist() == [1, 3]
    assert run.series("even").values.tolist() == [5, 17]
    assert run.series("running").values[0].tolist() == [2, 3, 3]
    assert [x.tolist() for x in run.series("turn").values[:2]] == [[4], [9, 10]]


def test_a_step_that_also_logs_has_the_same_tensors():
    """Its results are a flat list, as in Equinox, so the loss is not always in the same place."""

    @functools.partial(jax.jit, static_argnums=1)
    def step(w, logs):
        extra = [toolkit.name(w.max() + 100, "peak")] if logs else []
        cost, slope = jax.value_and_grad(lambda w: jnp.sum((w * 2) ** 2))(w)
        return [w - slope / 16, *extra, cost]

    with toolkit.lazy():
        w = jnp.asarray(np.ones(2, np.float32))
        for i in range(8):
            w, *numbers = step(w, i % 3 == 0)
    run = toolkit.history(numbers)
    close(run.curves["cost"], 8 / 4 ** np.arange(8))
    close(run.series("loss"), 8 / 4 ** np.arange(8))
    assert run.curves["peak"].steps.tolist() == run.series("peak").steps.tolist() == [0, 3, 6]


def test_a_whole_loop_in_a_scan_is_drawn_by_iteration():
    def step(w, x):
        loss, slope = jax.value_and_grad(lambda w: (w - x) ** 2)(w)
        return w - slope / 4, loss

    with toolkit.lazy():
        _, losses = jax.lax.scan(step, 8.0, np.zeros(4, np.float32))
    run = toolkit.history(losses)
    assert run.curves["losses"].values.tolist() == [64, 16, 4, 1]
    for plot in run.series("loss").drawn(), run[0].command("plot losses").blocks[0]:
        assert plot.axis == "iteration" and plot.curves[0].values.tolist() == [64, 16, 4, 1]


@jax.jit
def descend(w, x):
    hidden = jnp.tanh(x @ w)
    return w - 0.01 * x.T @ hidden, hidden.sum()


def long_run(step=descend, **budgets):
    """A run with a checkpoint every ten steps, and the sum of `hidden` in each."""
    sums = []
    with toolkit.lazy(**budgets):
        w = jnp.asarray(np.eye(4, dtype=np.float32))
        for i in range(60):
            if i % 10 == 9:
                toolkit.barrier()
                RUNTIME.log.begin_stretch()
            w, total = step(w, batch(i, 4096 if budgets else 8)[0])
            sums.append(total)
    return toolkit.history(w), np.array(sums)


@pytest.mark.parametrize("step", [descend, descend.__wrapped__], ids=["jit", "eager"])
@pytest.mark.parametrize("rounds_otherwise", [False, True])
def test_a_long_series_computes_each_step_once(monkeypatch, replayed, step, rounds_otherwise):
    monkeypatch.setattr(_reading, "_LONG", 20)
    run, sums = long_run(step)
    if rounds_otherwise:
        adopt = Replayer.adopt
        monkeypatch.setattr(
            Replayer, "adopt", lambda self, x: adopt(self, {at: v * 1.01 for at, v in x.items()})
        )
    close(run.series("hidden", jnp.sum), sums)
    if step is descend:  # Lazy mode rounds as eager JAX does, so its bits may differ anyway.
        assert len(replayed) > 40 if rounds_otherwise else len(replayed) < 15


def test_a_series_is_kept_unless_its_function_is_the_users(replayed):
    (run, sums), factor = long_run(), 1
    run.series("hidden", "sum")
    replayed.clear()
    close(run.series("hidden", "sum"), sums)
    assert replayed == []
    close(run.series("hidden", "sum", steps=[3]), sums[3:4])

    def scaled(x):
        return factor * x.sum()

    run.series("hidden", scaled, steps=[3])
    factor = 2
    close(run.series("hidden", scaled, steps=[3]), 2 * sums[3:4])


def test_a_coarse_curve_comes_first_and_the_rest_can_be_cancelled():
    (run, sums), views = long_run(), []

    def watch(what, done, total):
        if what == "Reading steps" and done == 6:
            raise _progress.Cancelled

    with (
        pytest.raises(_progress.Cancelled),
        _progress.watching(watch, lambda make: views.append(make())),
    ):
        run.series("hidden", jnp.sum)
    (curve,) = views[-1].blocks[0].curves
    assert len(curve.steps) <= 6 and curve.steps[-1] >= 30
    close(curve.values, sums[curve.steps])
    close(run.series("hidden", jnp.sum), sums)


def test_steps_that_were_let_go_are_shown_as_such(tmp_path):
    toolkit.runtime.reset()
    run, sums = long_run(history=1_500_000, disk=0)
    series = run.series("hidden", jnp.sum)
    assert series.steps.tolist() == run.steps and 0 < len(series) < 60
    assert {step for gone in series.let_go for step in gone} == set(range(60)) - set(run.steps)
    close(series, sums[series.steps], rtol=1e-3, atol=1e-2)
    assert "were let go" in repr(series) and "were let go" in str(run)
    close(run.series("total"), sums)
    with pytest.warns(UserWarning, match="The rest were let go"):
        run.to_tensorboard(tmp_path)
    with pytest.raises(NoHistoryError, match="were let go"):
        run.series("hidden", jnp.sum, steps=series.let_go[0])
