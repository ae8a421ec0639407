"""What lazy mode says of the program's own `jit`: its recompiles, and where it lacks one."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit import runtime
from toolkit.runtime._advice import _steady
from toolkit.runtime._state import RUNTIME

X = np.ones(3, np.float32)


@pytest.fixture
def listed():
    """Runs the test in lazy mode, and gives the recompiles since it began."""
    runtime.reset()
    with toolkit.lazy():
        yield lambda: toolkit.metrics().recompiles


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float
    name: str = "run"


class Plain:
    rate = 0.5


class Pair(NamedTuple):
    x: jax.Array
    count: object


@functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["apply"])
@dataclasses.dataclass
class State:
    x: jax.Array
    apply: object


def ones(*shape):
    return np.ones(shape, np.float32)


def with_static(value):
    return lambda i: ((X, value(i)), {"static_argnames": "config"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (with_static(lambda i: Config(i / 2)), "argument `config.rate` went from 0.0 to 0.5"),
        (with_static(lambda i: Plain()), "argument `config` is a new Plain object"),
        (lambda i: ((X, ones(2 + i, 4)), {}), "`config` went from f32[2,4] to f32[3,4]"),
        (lambda i: ((X, Pair(X, [0, np.int32(0)][i])), {}), "`config.count` went from weak i32[]"),
        (lambda i: ((X, {"a": X, "b": [None, X][i]}), {}), "`config['b']` is new"),
        (lambda i: ((X, State(X, lambda: 0)), {}), "of the State in `config` is a new function"),
        (
            lambda i: ((X, jax.device_put(X, [None, jax.devices()[0]][i])), {}),
            "`config` went from uncommitted to committed to",
        ),
    ],
)
def test_a_recompile_names_what_differed(listed, arguments, cause):
    def step(x, config):
        return jax.lax.fori_loop(0, 2, lambda _, x: 2 * x, x), jax.tree.leaves(config)[1:]

    jitted = jax.jit(step, keep_unused=True, **arguments(0)[1])
    for args in [arguments(0)[0], arguments(1)[0]] * 3:
        jitted(*args)
    (found,) = listed()
    assert found.function == "step" and "jitted(*args)" in found.where
    assert cause in found.cause and found.seconds > 0
    assert cause in str(toolkit.metrics())


def test_a_setting_is_named(listed):
    double = jax.jit(lambda x: 2 * x)
    double(X)
    with jax.default_matmul_precision("highest"):
        double(X)
    assert ["a JAX setting changed" in x.cause for x in listed()] == [True]


def ragged(transform, before=lambda x: x):
    def loss(x):
        return jnp.sum(x * x)

    call = transform(jax.jit(loss))
    for size in range(1, 11):
        np.asarray(call(before(ones(size, 2))))


def made_anew():
    for i in range(10):
        jax.jit(functools.partial(lambda x, shift: x + shift, shift=i))(X)


def filtered():
    @eqx.filter_jit
    def scale(x, rate):
        return x * rate

    return [scale(jnp.asarray(X), i / 4) for i in range(10)]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: ragged(lambda f: f), r"`loss` .*`x` went from f32\[7,2\] to f32\[8,2\].* Pad"),
        (lambda: ragged(lambda f: f, lambda x: jnp.sin(x) + 1), r"`loss` .*f32\[8,2\]"),
        (lambda: ragged(jax.grad), r"`loss` .*f32\[8,2\]"),
        (made_anew, "a new function object.*outside the loop"),
        (filtered, "`scale` .* went from 1.5 to 1.75"),
    ],
    ids=["ragged", "fused", "grad", "new function", "equinox"],
)
def test_ten_compiles_in_ten_calls_warn_once(listed, program, message):
    with pytest.warns(toolkit.RecompileWarning, match=message) as caught:
        program()
    assert [warning.filename for warning in caught] == [__file__]
    assert len(listed()) == 9


def test_the_time_lost_includes_the_compile_of_a_fused_call(listed):
    double = jax.jit(lambda x: 2 * x)
    double(X)
    results = double(jnp.sin(ones(5)))
    (traced,) = listed()
    np.asarray(results)
    assert listed()[0].seconds > traced.seconds


def test_a_recompile_under_grad_is_listed_once(listed):
    gradient = jax.grad(jax.jit(lambda x: jnp.sum(jax.lax.cumsum(x) ** 2)))
    for size in 2, 2, 3, 3:
        np.asarray(gradient(jnp.asarray(ones(size))))
    assert [x.cause for x in listed()] == ["`x` went from f32[2] to f32[3]"]


def test_ordinary_programs_get_no_warning(listed):
    model = nn.Dense(2)
    params = jax.jit(model.init)(jax.random.key(0), ones(1, 3))
    apply = jax.jit(model.apply)
    for _ in range(3):
        for size in 4, 4, 4, 3, 6, 6, 1:  # Training and validation, each with a short last batch.
            apply(params, ones(size, 3))
    assert len(listed()) == 3
    halve = jax.jit(lambda x: x / 2)
    for _ in range(2):
        jax.tree.map(halve, [ones(size) for size in range(1, 10)])
    for rate in range(9):  # A sweep, in which each program is used many times.
        step = jax.jit(lambda x, rate=rate: x * rate)
        for _ in range(3):
            step(X)


def test_only_the_outermost_function_is_listed_and_only_in_lazy_mode():
    inner = jax.jit(lambda x: x + 1)

    @jax.jit
    def outer(x):
        return inner(x) + inner(x[0])

    runtime.reset()
    with toolkit.lazy():
        outer(ones(2)), outer(ones(3)), jax.eval_shape(outer, ones(4))
        toolkit.debug(outer, ones(5)).command("lt -f has_inf_or_nan")
    outer(ones(6))
    assert [x.function for x in toolkit.metrics().recompiles] == ["outer"]


def test_a_repeated_call_reaches_none_of_this(listed, monkeypatch):
    step, x = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x / 2, x)), jnp.asarray(X)
    for i in range(12):
        if i == 6:
            monkeypatch.setattr(RUNTIME.recompiles, "_by_jaxpr", None)  # Any use would raise.
        x = step(x)
    monkeypatch.undo()
    assert x[0] == 0.25**12


def train(steps):
    def loss(w):
        for _ in range(12):
            w = jnp.tanh(w)
        return jnp.sum(w)

    def update(w):
        return w - 0.01 * jax.grad(loss)(w)

    w = jnp.asarray(X)
    for _ in range(steps):
        w = update(w)


@pytest.mark.parametrize(
    ("steps", "recording", "other", "device", "is_listed"),
    [
        (70, 1e-3, 1e-4, 1e-4, True),
        (20, 1e-3, 1e-4, 1e-4, False),
        (70, 1e-3, 5e-3, 1e-4, False),  # Most of a step is spent elsewhere.
        (70, 1.0, 1e-4, 1e-4, False),  # Loading a batch, while the segment is open.
        (70, 1e-3, 1e-4, 9e-4, False),
    ],
)
def test_jit_is_advised_only_where_recording_takes_the_time(
    listed, monkeypatch, steps, recording, other, device, is_listed
):
    """The times are made up, and the segments are real."""
    look = _steady.SteadyTraces.look

    def timed(self, segment, pattern, cut, results, _):
        jax.block_until_ready(list(results))
        launch = pattern.runs * (recording + other)
        pattern.recording_seconds = pattern.runs * recording
        self._clock = lambda: launch + device
        look(self, segment, pattern, cut, results, launch)

    monkeypatch.setattr(_steady.SteadyTraces, "look", timed)
    monkeypatch.setattr(RUNTIME.compiler, "steady", _steady.SteadyTraces())
    train(steps)
    found = [(x.what, x.runs) for x in toolkit.metrics().unjitted]
    assert found == [("`update`", 64)] * is_listed
    assert ("`update`, at `w = update(w)`" in str(toolkit.metrics())) == is_listed
