"""Long work shows that it is going on, can be stopped, and is not done twice."""

import io
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit import _progress
from toolkit.debugger._commands._arrays import _grad
from toolkit.replay import _ahead

STEPS = 40


@jax.custom_vjp
def damped(x):
    return jnp.tanh(x)


damped.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (0.5 * g,))


def loss(w, xs, nudges, reverse):
    def cell(state, row):
        h = jnp.sin(row[0])
        return 1.9 * damped(state * w + (h + row[1])), None

    return jnp.sum(jax.lax.scan(cell, xs[0], (xs, nudges), reverse=reverse)[0] ** 2)


@pytest.fixture(scope="module", params=[False, True], ids=["forward", "reversed"])
def run(request):
    """The rule makes `h` be differentiated in each iteration by itself."""
    xs = np.random.default_rng(0).normal(size=(STEPS, 3)).astype(np.float32)
    args = jnp.linspace(0.9, 1.1, 3), jnp.asarray(xs), jnp.zeros_like(xs)
    step = jax.jit(jax.value_and_grad(lambda *args: loss(*args, request.param)))
    wanted = jax.grad(loss, 2)(*args, request.param)
    return toolkit.debug(step, *args), wanted[::-1] if request.param else wanted


def test_a_gradient_in_a_loop_reports_each_iteration_and_compiles_once(run, monkeypatch):
    debugger, wanted = run
    seen = []
    monkeypatch.setattr(jnp, "stack", None)  # XLA is slow to compile one of many arrays.
    with _progress.watching(lambda *report: seen.append(report)):
        np.testing.assert_allclose(debugger.gradient("h"), wanted, rtol=1e-4)
    assert [done for what, done, _ in seen if what.startswith("Going")] == list(range(STEPS))
    with jax.no_tracing():
        np.testing.assert_allclose(debugger.gradient("h"), wanted, rtol=1e-4)


def test_cancelling_it_leaves_the_debugger_usable(run):
    debugger, wanted = run

    def cancel(what, done, total):
        if what.startswith("Going") and done == 3:
            raise _progress.Cancelled

    with pytest.raises(_progress.Cancelled), _progress.watching(cancel):
        debugger.command("grad h")
    np.testing.assert_allclose(debugger.gradient("h", iteration=7), wanted[7], rtol=1e-4)


def test_cancelling_drops_the_compiles_that_have_not_begun():
    began, may_end = [], threading.Semaphore(1)
    jobs = {object(): lambda: (began.append(1), may_end.acquire(timeout=0.2)) for _ in range(100)}

    def cancel(*_):
        raise _progress.Cancelled

    with pytest.raises(_progress.Cancelled), _progress.watching(cancel):
        _ahead.compile_ahead(jobs)
    assert 0 < len(began) < 100
    may_end.release(100)
    _ahead.compile_ahead(jobs)
    assert len(began) == 100


def test_work_that_reports_nothing_is_shown_all_the_same(monkeypatch):
    was_drawn = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            was_drawn.set()

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(_progress, "_PATIENCE", 0.01)
    with _progress.shown():
        _progress.report("Compiling", 2, 5)
        was_drawn.clear()
        assert was_drawn.wait(60)
    *_, last, blank, _ = terminal.getvalue().split("\r")
    assert last.startswith("Compiling: 2 of 5") and blank == " " * len(last)


@pytest.mark.parametrize("seed", range(6))
def test_sizes_do_not_depend_on_the_blocks(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-250, 250)
    values = rng.normal(size=50) * 10.0 ** rng.integers(-3, 3, 50)
    values[rng.integers(50, size=12)] = rng.choice([0, np.nan, -np.inf], 12)
    values[:7] = [0, np.nan][seed % 2]
    finite = values[np.isfinite(values)]
    monkeypatch.setattr(_grad, "_BLOCK", 7)
    size = _grad.Size.of(values * scale)
    assert size.rms / scale == pytest.approx(np.sqrt(np.mean(finite**2)))
    assert size.largest / scale == pytest.approx(np.abs(finite).max())
    assert (size.zeros, size.bad) == (np.mean(values == 0), 50 - finite.size)
