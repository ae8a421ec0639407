"""Long work shows that it is going on, can be stopped, and is not done twice."""

import io
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler

import toolkit
from toolkit import _progress
from toolkit.debugger._commands._arrays import _grad
from toolkit.graph import Loop
from toolkit.replay import _ahead, _launch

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
    assert {done for what, done, _ in seen if what.startswith("Going")} == set(range(STEPS))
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
    assert len(began) < 100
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
    monkeypatch.setattr(_progress, "_PATIENCE", 0.01)
    with _progress.shown():
        _progress.report("Compiling", 2, 5)
        was_drawn.clear()
        assert was_drawn.wait(60)
    *_, last, blank, _ = terminal.getvalue().split("\r")
    assert last.startswith("Compiling: 2 of 5") and blank == " " * len(last)


@pytest.fixture
def held_compiles(monkeypatch):
    """The compiles that have begun, and the event without which none ends."""
    began, may_end, original = [], threading.Event(), compiler.backend_compile_and_load

    def held(*args):
        began.append(args)
        assert may_end.wait(60)
        return original(*args)

    monkeypatch.setattr(compiler, "backend_compile_and_load", held)
    yield began, may_end
    may_end.set()
    assert compiler.backend_compile_and_load is held


def stop_at(start, error=_progress.Cancelled):
    def watcher(what, done, total):
        if what.startswith(start):
            raise error

    return _progress.watching(watcher)


@pytest.mark.parametrize("error", [_progress.Cancelled, KeyboardInterrupt])
def test_a_compile_is_left_to_finish_and_is_not_done_twice(error, request):
    x = jnp.full(17 + (error is KeyboardInterrupt), 2.0)
    debugger = toolkit.debug(jax.jit(lambda x: toolkit.name(jax.lax.cbrt(x), "root") + 1), x)
    began, may_end = request.getfixturevalue("held_compiles")
    with pytest.raises(error), stop_at("Compiling", error):
        debugger.value("root")
    may_end.set()
    np.testing.assert_allclose(debugger.value("root"), np.cbrt(np.asarray(x)), rtol=1e-6)
    assert len(began) == 1


def test_cancel_spares_the_generator_that_is_compiling(request):
    def loop(x):
        while True:
            yield (x := jax.lax.cbrt(x))

    debugger = toolkit.debug(loop(jnp.full(19, 512.0)))
    _, may_end = request.getfixturevalue("held_compiles")

    def cancel(what, done, total):
        if what == "Compiling" or may_end.is_set():
            may_end.set()
            raise _progress.Cancelled

    with pytest.raises(_progress.Cancelled), _progress.watching(cancel):
        debugger.command("run -t 5")
    debugger.command("run")
    assert debugger.recording.step == 1
    np.testing.assert_allclose(debugger.recording.results[0], 2, rtol=1e-6)


def test_a_loop_that_never_ends_can_be_cancelled():
    def halved(x):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, toolkit.name(x, "start"))

    endless = toolkit.debug(jax.jit(halved), 8.0).edit("start", np.inf)
    with pytest.raises(_progress.Cancelled), stop_at("Running"):
        endless.value(endless.graph.outputs[0])


def test_a_wait_for_the_device_can_be_cancelled():
    never = types.SimpleNamespace(is_ready=lambda: False)
    with pytest.raises(_progress.Cancelled), stop_at("Waiting"):
        _progress.awaited("Waiting", [jnp.ones(()), None, never])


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


@pytest.fixture
def programs(monkeypatch):
    """The kinds of the distinct programs that are launched for loops."""
    found, launch = {}, _launch.ShardContext.launch

    def noting(context, key, *args, node=None, **options):
        if node and isinstance(node.inner, Loop):
            found[key] = key[0] if isinstance(key, tuple) else "whole"
        return launch(context, key, *args, node=node, **options)

    monkeypatch.setattr(_launch.ShardContext, "launch", noting)
    return found.values()


def nested(x):
    def outer(_, x):
        doubled = 2 * x
        logged = jnp.log(doubled - 3)
        return jax.lax.while_loop(lambda y: y > 1, lambda y: y / 3, doubled + 0 * jnp.isnan(logged))

    return jax.lax.fori_loop(0, 20, outer, x)


def test_the_tensors_of_a_loop_are_collected_by_one_program(programs):
    found = toolkit.debug(jax.jit(nested), 5.0).values("doubled|logged")
    x, doubled = np.float32(5), []
    for _ in range(20):
        doubled.append(x := 2 * x)
        while x > 1:
            x /= 3
    first, second = found.values()
    np.testing.assert_allclose(first, doubled, rtol=1e-5)
    np.testing.assert_allclose(second, [np.log(7), *[np.nan] * 19], rtol=1e-5)
    assert list(programs).count("collect") == 1


def test_nested_loops_are_searched_by_one_program_and_run_by_another(programs):
    debugger = toolkit.debug(jax.jit(nested), 5.0)
    assert debugger.graph.tensor("logged") in debugger.command("lt -f has_inf_or_nan").data
    assert sorted(programs) == ["advance", "health"]
