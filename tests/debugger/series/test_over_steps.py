"""`plot`, `stats`, the widget's time axis, and TensorBoard in hindsight."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from tests.debugger.series.loops import LAYERS, RATE, STEPS, batch, expected, start, train, update
from tests.debugger.widget.test_widget import Page
from tests.display.images import drawings_in
from tests.summary.reading import histograms, scalars
from toolkit.errors import NoHistoryError, UsageError
from toolkit.runtime._state import RUNTIME

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
STEP = jax.jit(update)


@pytest.fixture(scope="module")
def loss():
    yield train(STEP)
    toolkit.viz.close_widgets()


@pytest.fixture(scope="module")
def debugger(loss):
    return toolkit.debug(loss, step=5)


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.parametrize(
    ("line", "oracle"),
    [
        ("plot out", lambda i: [f(expected("out")[i]) for f in (np.min, np.mean, np.max)]),
        ("plot h", lambda i: list(map(rms, expected("h")[i]))),
        ("plot out[-1, 0]", lambda i: expected("out")[i][-1, 0]),
        ("plot out[1] --reduce max", lambda i: expected("out")[i][1].max()),
        ("plot out -r 'lambda x: x[0] * 2'", lambda i: expected("out")[i][0] * 2),
        (
            "plot gradients/params/w,loss",
            lambda i: [rms(expected("w_gradient")[i]), expected("loss")[i]],
        ),
    ],
)
def test_plot(debugger, line, oracle):
    document = debugger.command(f"{line} --steps 1:7:2")
    assert document.data.steps.tolist() == [1, 3, 5]
    close(document.data.values, [oracle(i) for i in (1, 3, 5)])
    assert drawings_in(document._repr_html_()).count('class="tk-curve"') == np.size(oracle(1))


def test_with_no_run_plot_is_across_iterations():
    debugger = toolkit.debug(update, start(), *batch(0))
    (curve,) = debugger.command("plot h -r max").blocks[0].curves
    close(curve.values, expected("h")[0].max((1, 2)))
    with pytest.raises(UsageError, match="no run with steps"):
        debugger.command("plot out")
    close(
        debugger.command("stats").data["params/head"]["update"],
        RATE * rms(expected("head_gradient")[0]) / 0.5,
    )


@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        ("plot out -s a:b", UsageError, "picks no steps"),
        ("plot out -r 1+1", UsageError, "no function"),
        ("plot out[4]", UsageError, r"outside axis 0 of shape \(3, 2\)"),
        ("stats -s rms_change", UsageError, "needs a step"),
        ("stats -s weight", UsageError, "one of name"),
        ("stats --since -6", NoHistoryError, "no step -1"),
        ("stats -t nothing", UsageError, "No layer"),
    ],
)
def test_bad_input(debugger, line, kind, words):
    with pytest.raises(kind, match=words):
        debugger.command(line)


@pytest.mark.parametrize("step", [0, 5, STEPS - 1])
def test_stats_has_a_row_for_each_layer_and_weight(loss, step):
    rows = toolkit.debug(loss, step=step).command("stats").data
    for i in range(LAYERS):
        h, w, slope = (expected(name)[step][i] for name in ("h", "w", "w_gradient"))
        (layer,) = (row for name, row in rows.items() if name.endswith(f"/h[{i}]"))
        close(
            [layer[key] for key in ("size", "rms", "largest", "zeros", "gradient")],
            [h.size, rms(h), h.max(), np.mean(h == 0), rms(expected("h_gradient")[step][i])],
        )
        weight = rows[f"params/w[{i}]"]
        close([weight["gradient"], weight["update"]], [rms(slope), RATE * rms(slope) / rms(w)])
        assert layer["update"] is None


def test_stats_sorts_by_any_column_and_shows_the_change(debugger):
    document = debugger.command("stats --since -3 -t params")
    close(
        document.data["params/head"]["gradient_change"],
        rms(expected("head_gradient")[5]) / rms(expected("head_gradient")[2]),
    )
    links = {link.runs[-1]: link for link in document.links() if link.runs[0] == "stats"}
    assert len(links) == 13
    for key in "name", "size", "update", "rms_change":
        ordered = debugger.command(links[key].command)
        found = [row[key] for row in ordered.data.values()]
        found = np.abs(np.log(found)).tolist() if key == "rms_change" else found
        assert len(found) == LAYERS + 1 and found == sorted(found, reverse=key != "name")
    again = next(link for link in ordered.links() if key in link.runs)
    assert list(debugger.command(again.command).data) == list(ordered.data)[::-1]


def test_the_widget_moves_through_steps_and_plots_the_selection(loss):
    page = Page(toolkit.debug(loss))
    assert (page.start["step"], page.start["axis"]["kept"]) == (STEPS - 1, [[0, STEPS - 1]])
    assert 'data-steps="0 11"' in page.strip(width=500)
    name = page.node(name="out")["name"]
    view = {"name": name, "slice": "0", "reduce": "max", "width": 400, "height": 90}
    svg = page.series(**view)["svg"]
    opened = page.open(name=name, **page.step(number=2))
    assert (opened["step"], opened["name"]) == (2, name)
    close(float(page.value(name=name)["numbers"]["cells"][4][1]), expected("out")[2][4, 1])
    assert page.series(**view)["svg"] == svg != page.series(**view | {"reduce": "min"})["svg"]


def test_a_history_marks_spikes_and_nans_and_sends_few_points():
    @jax.jit
    def step(w, x):
        loss = jnp.mean((w - x) ** 2)
        return w - 0.01 * (w - x), loss

    data = np.random.default_rng(0).normal(size=(3000, 64)).astype(np.float32)
    data[1234], data[2900, 0] = 30, np.nan
    with toolkit.lazy():
        w = jnp.asarray(data[0] * 0)
        for x in data:
            w, loss = step(w, x)
    run = toolkit.history(loss)
    assert "Step 1,234: loss, a spike to" in str(run) and "Step 2,900: loss, NaN" in str(run)
    handlers = run.widget().backend.fork().handlers()
    reply = handlers["curves"].answer(width=400)
    assert 'data-step="1234"' in reply["svg"] and len(json.dumps(reply)) < 13_000
    assert 'data-steps="1200 1250"' in handlers["curves"].answer(400, 1200, 1250)["svg"]


def test_hindsight_writes_what_live_logging_does_with_a_histogram_for_each_layer(tmp_path):
    options = {"tensors": "loss|h|params/w|gradients/params/w", "every": 3}
    with toolkit.summaries(tmp_path / "live", **options):
        loss = train(STEP, is_tested=True)
    toolkit.history(loss).to_tensorboard(tmp_path / "late", **options)
    assert scalars(tmp_path / "late") == scalars(tmp_path / "live")
    assert sorted(curve[-1][0] for curve in scalars(tmp_path / "late").values()) == [3, 9, 11]
    found = histograms(tmp_path / "late")
    assert found == histograms(tmp_path / "live")
    for name, tag in (
        ("w", "params/w"),
        ("w_gradient", "gradients/params/w"),
        ("h", "update/scan/h"),
    ):
        for i in range(LAYERS):
            close(found[f"{tag}/layer_{i}"][6].sum, expected(name)[6][i].sum())


def test_looking_back_in_lazy_mode_adds_nothing_to_history(loss, tmp_path):
    with toolkit.lazy():
        run, end = toolkit.history(loss), RUNTIME.log.end
        run.series("out", jnp.max, [0, 1])
        run.to_tensorboard(tmp_path, "out|params/w", 20)
        str(run)
    assert RUNTIME.log.end == end
