"""`diff` finds the first tensor at which two runs part."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import toolkit
from tests.analysis.blame.programs import normal
from toolkit import debug, diff
from toolkit.errors import ArgumentTypeError, UsageError

X, W = normal(16, 8), normal(8, 8) / 3


def model(x, w):
    z = x @ w
    h = jnp.tanh(z * 2 + 1)
    out = h @ w
    return jnp.mean(out**2)


def test_equal_runs_agree():
    gradient = jax.grad(model, 1)
    assert diff(debug(gradient, X, W), debug(gradient, X, W)) is None
    assert diff(debug(gradient, X, W), debug(jax.jit(gradient), X, W)) is None
    assert diff(debug(jnp.log, X), debug(jnp.log, X)) is None  # NaN is the same as NaN.


def test_across_inputs():
    found = diff(debug(model, X, W), debug(model, X, W.at[2, 3].add(1e-3)))
    assert (found.tensor, found.index) == ("w:0", (2, 3))
    assert found.errors["x:0"] == 0 < found.errors["h:0"]
    assert diff(debug(model, X, W), debug(model, X, W + 1e-4), tolerance=0.1) is None


def test_across_an_edit():
    def edited(x, w):
        unused = jnp.cos(x) * 3
        z = x @ w
        h = jnp.tanh(z * 2 + 1)
        h = h * 0.9
        out = h @ w
        return jnp.mean(out**2) + 0 * unused.sum()

    found = diff(debug(model, X, W), debug(edited, X, W))
    assert (found.tensor, found.other) == ("out:0", "out:0")
    assert {"unused", "h_1"} <= set(found.only_in_b) and not found.only_in_a
    assert "Only in b: " in str(found) and "out = h @ w" in found._repr_html_()


def test_an_edit_that_changes_only_names_and_not_values():
    def renamed(inputs, weights):
        hidden = inputs * 1
        hidden = jnp.tanh(hidden @ weights * 2 + 1)
        return jnp.mean((hidden @ weights) ** 2)

    assert diff(debug(model, X, W), debug(renamed, X, W)) is None


def test_a_changed_constant_is_blamed_on_its_reader():
    a, b = (debug(lambda x, k=k: jnp.exp(x * k), X) for k in (2.0, 2.5))
    assert diff(a, b).tensor == "mul:0"


def test_across_dtypes():
    def spread(x):
        shifted = x + 300
        centred = shifted - 300
        return centred * 2

    low = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert diff(debug(model, X, W), debug(model, *low)) is None
    assert diff(debug(spread, X), debug(spread, low[0])).tensor == "centred:0"


def test_a_mask_hides_no_difference():
    a, b = (debug(lambda x, k=k: jnp.where(X > 1, x, -1e9) + k, X) for k in (0.0, 0.01))
    assert diff(a, b).tensor == "add:0"


@pytest.mark.parametrize("length", [8, 500])
def test_inside_a_loop(length):
    def run(x, limit):
        def step(x, t):
            push = jnp.minimum(t, limit)
            return x / 2 + push, None

        return lax.scan(step, x, jnp.arange(float(length)))[0]

    a, b = (debug(lambda x, k=k: run(x, k), jnp.zeros(2)) for k in (length - 3.0, 1e9))
    found = diff(a, b)
    assert (found.tensor.rpartition("/")[2], found.iteration) == ("push:0", length - 2)


def test_across_devices():
    here = debug(jax.grad(model), X, W)
    there = debug(jax.grad(model), *jax.device_put((X, W), jax.devices()[1]))
    assert diff(here, there) is None
    assert diff(here, device="cpu:2") is None


def test_results_of_other_shapes_or_integers():
    assert diff(debug(lambda x: x[:2], X), debug(lambda x: x[:3], X)).error == np.inf
    big = np.int32([2**30])
    assert diff(debug(jnp.negative, big), debug(jnp.negative, big + 1)) is not None


def test_bad_arguments():
    with pytest.raises(ArgumentTypeError):
        toolkit.diff(X, X)
    with pytest.raises(UsageError):
        toolkit.diff(debug(jnp.sin, X))


def test_runs_whose_values_cannot_be_had_are_not_said_to_agree():
    x = jnp.ones(2)
    with pytest.raises(toolkit.ToolkitError, match=r"cannot be compared.*holds no values"):
        toolkit.diff(toolkit.debug(toolkit.trace(jnp.sin, x)), toolkit.debug(jnp.cos, x))
