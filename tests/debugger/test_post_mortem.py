"""Errors: those that are about values, those about shapes, and looking at one afterwards."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

import toolkit
from tests.analysis.blame.programs import floats
from toolkit.errors import NoHistoryError, UsageError


def by_assert(x):
    assert_all(jnp.log(x))


def assert_all(logs):
    if not jnp.all(logs > -5):
        raise ValueError("Too small.")


def by_named_flag(x):
    finite = jnp.isfinite(jnp.log(x))
    if not finite.all():
        raise ValueError("Invalid.")


def by_host(x):
    loss = jnp.log(x).sum()
    if np.isnan(float(loss)):
        raise RuntimeError("Diverged.")


def by_conversion(x):
    loss = jnp.log(x).sum()
    return int(loss)


def by_error_if(x):
    logs = jnp.log(x)
    return eqx.error_if(logs, jnp.isnan(logs), "Bad.")


RAISING = [by_assert, by_named_flag, by_host, by_conversion, by_error_if]


def error_of(fn, *args, mode=toolkit.lazy):
    with pytest.raises(Exception) as caught, mode():
        jax.block_until_ready(fn(*args))
    return caught.value


@pytest.mark.parametrize("fn", RAISING)
def test_an_error_about_values_gets_their_diagnosis(fn):
    found = toolkit.why(fn, floats([1, -1]))
    assert (found.kind, found.index) == ("check", (1,))
    assert "logarithm of a negative" in found.reason and found.message in found.reason


def test_finite_values_that_python_refuses_are_named():
    found = toolkit.why(by_assert, floats([1, 1e-3]))
    assert "> -5` is false" in found.reason and "is -6.90776" in found.reason


def test_an_unrelated_error_is_raised_though_a_variable_holds_nan():
    def lookup(x, table):
        logs = jnp.log(x)
        if "mean" not in table:
            raise KeyError("mean")
        return logs

    with pytest.raises(KeyError, match="mean"):
        toolkit.why(lookup, floats([-1]), {})


@pytest.mark.parametrize("fn", [*RAISING, jax.jit(by_error_if), eqx.filter_jit(by_error_if)])
def test_an_error_from_lazy_mode_is_diagnosed_afterwards(fn):
    found = toolkit.why(error_of(fn, floats([1, -1])))
    assert "logarithm of a negative" in found.reason and found.file == __file__


def test_equinoxs_check_needs_no_lazy_mode():
    error = error_of(eqx.filter_jit(by_error_if), floats([1, -1]), mode=contextlib.nullcontext)
    assert toolkit.why(error).tensor == "logs:0"
    assert toolkit.debug(error).value("logs")[0] == 0


def checks_after(w, x):
    w = w - jnp.log(x)
    return eqx.error_if(w, jnp.isnan(w), "Diverged.")


def checks_before(w, x):
    return eqx.error_if(w, jnp.isnan(w), "Diverged.") - jnp.log(x)


@jax.jit
def update(w, loss):
    return w - 0.1 * loss


def asserts_before_its_update(w, x):
    loss = (w - jnp.log(x)).sum()
    assert jnp.isfinite(loss)
    return update(w, loss)


@pytest.mark.parametrize(
    "step",
    [
        checks_after,
        jax.jit(checks_after),
        eqx.filter_jit(checks_after),
        jax.jit(checks_before, donate_argnums=0),
        asserts_before_its_update,
    ],
)
def test_a_loop_that_dies_gets_the_step_of_its_bad_batch(step):
    def train():
        w = jnp.ones(2)
        for i in range(20):
            w = step(w, np.float32([1, -1 if i == 12 else 2]))

    found = toolkit.why(error_of(train))
    assert (found.step, found.index) == (12, (1,)) and "logarithm of a negative" in found.reason
    assert found.message == "Diverged." or step is asserts_before_its_update


@pytest.mark.parametrize("mode", [toolkit.lazy, contextlib.nullcontext])
def test_a_librarys_check_is_placed_on_the_line_that_called_it(mode):
    def solve(stiffness):
        return lx.linear_solve(lx.MatrixLinearOperator(stiffness), jnp.arange(2.0)).value

    found = toolkit.why(error_of(solve, jnp.ones((2, 2)), mode=mode))
    assert (found.file, found.line) == (__file__, solve.__code__.co_firstlineno + 1)
    assert "singular" in found.reason and "computed from `stiffness`" in found.reason


def test_a_check_that_fails_in_a_backward_pass_has_the_forward_line():
    def loss(x):
        y = eqx.filter_jit(refuses_negative_cotangents)(x)
        return -y

    found = toolkit.why(error_of(jax.grad(loss), jnp.float32(1)))
    assert (found.file, found.phase, found.message) == (__file__, "backward", "Negative.")


@jax.custom_vjp
def refuses_negative_cotangents(x):
    return x


refuses_negative_cotangents.defvjp(
    lambda x: (x, None), lambda _, g: (eqx.error_if(g, g < 0, "Negative."),)
)


def test_debug_nans_leads_to_the_call_that_it_stopped():
    with jax.debug_nans(True):
        error = error_of(jax.jit(lambda x: jnp.tanh(jnp.sqrt(x))), floats([1, -1]))
    assert "root of a negative" in toolkit.why(error).reason


def test_masks_and_padding_in_the_frames_are_not_blamed():
    def attend(x):
        scores = x + jnp.where(x > 0, 0, -jnp.inf)
        padded = jnp.where(x > 0, x, jnp.nan)
        raise OSError(len(scores), len(padded))

    error = error_of(attend, floats([1, -1]))
    assert toolkit.why(error) is None
    assert toolkit.debug(error).value("scores")[1] == -np.inf


def test_without_history_it_says_how_to_get_some():
    error = error_of(by_host, floats([1, -1]), mode=contextlib.nullcontext)
    with pytest.raises(NoHistoryError, match="lazy"):
        toolkit.why(error)
    assert np.isnan(toolkit.debug(error).value("loss"))
    with pytest.raises(UsageError, match="holds an array"):
        toolkit.debug(ValueError())


class Trainer:
    def __init__(self):
        self.state = {"w": floats([1, -1])}

    def step(self):
        self.state["w"] = jnp.sqrt(self.state["w"])
        return 0.0


def test_what_a_call_writes_into_its_arguments_is_a_result():
    assert toolkit.why(Trainer.step, Trainer()).index == (1,)
    assert toolkit.why(Trainer().step).index == (1,)
    state = {"w": floats([-1])}
    assert "root" in toolkit.why(lambda s: s.update(w=jnp.sqrt(s["w"])), state).reason
    assert np.isnan(state["w"]).all()


def model(params, x):
    pooled = jnp.tanh(x @ params["w"]).mean(0)
    return pooled @ params["w"]


def outer(params, x):
    doubled = 2 * x
    return jax.jit(model)(params, doubled)


@pytest.mark.parametrize(
    "fn", [model, jax.jit(model), outer, jax.jit(outer), eqx.filter_jit(model)]
)
def test_a_shape_error_shows_what_was_traced_and_who_made_the_operands(fn):
    with pytest.raises(TypeError, match="contracting dimensions") as caught:
        toolkit.debug(fn, {"w": jnp.ones((3, 5))}, jnp.zeros((4, 3)))
    assert caught.value.debugger.value("pooled").tolist() == [0] * 5
    notes = "\n".join(caught.value.__notes__)
    assert "pooled: f32[5], made at test_post_mortem.py" in notes and "jnp.tanh" in notes
    assert "params['w']: f32[3,5], the input" in notes


def test_an_error_that_only_jit_causes_does_not_run_the_function():
    ran = []

    def branch(x):
        ran.append(bool(x > 0))

    with pytest.raises(jax.errors.TracerBoolConversionError):
        toolkit.debug(jax.jit(branch), jnp.ones(()))
    assert not ran
