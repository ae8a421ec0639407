"""A reason is true of the operands, and a repair is offered only when its premise holds."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax import lax

import toolkit

from .programs import floats

SINGULAR = floats([[1, 2], [2, 4]])


def remainder(share):
    return jnp.sqrt(1 - 3 * share)


def tridiagonal(diagonal):
    return lax.linalg.tridiagonal_solve(
        jnp.zeros(3), diagonal, jnp.zeros(3), jnp.full((3, 1), 1e30)
    )


@pytest.mark.parametrize(
    ("fn", "operand", "said", "not_said"),
    [
        (jnp.log, floats([-0.37]), "by construction", "rounding"),
        (remainder, floats([0.33333337]), "rounding error", "by construction"),
        (jnp.arccos, floats([1.0000001]), "is 1.00000012", "too far out"),
        (jnp.arccos, floats([3]), "too far out", "within rounding"),
        (lambda x: jnp.log(jax.nn.sigmoid(x)), floats([-200]), "underflow", "xlogy"),
        (lambda x: jnp.log(x - 1), floats([1]), "logarithm of zero", "underflow"),
        (lambda x: 1 / (x * x), floats([1e-30]), "underflow", "epsilon"),
        (lambda x: x * x, floats([1e30]), "overflows float32", "learning rate"),
        (jnp.exp, floats([100]), "overflows float32", "softmax"),
        (lambda x: jnp.exp(x) / jnp.exp(x).sum(), floats([100]), "softmax", "learning rate"),
        (lambda a: jnp.linalg.solve(a, jnp.ones(2)), SINGULAR, "singular", "overflow"),
        (
            lambda b: jnp.linalg.solve(1e-9 * jnp.eye(2), b),
            floats([1e30, 1]),
            "overflows",
            "singular",
        ),
        (jnp.linalg.cholesky, floats([[1, 3], [3, 1]]), "from -2 to 4", "Add a little"),
        (jnp.linalg.cholesky, SINGULAR, "float32's precision", "too negative"),
        (tridiagonal, jnp.full(3, 1e-20), "was not found", "singular"),
        (jax.grad(lambda a: jnp.linalg.eigh(a)[1][0, 0]), jnp.eye(2), "1 twice", "epsilon"),
        (jax.grad(lambda x: x**0.0), jnp.float32(0), "formula", "no derivative"),
    ],
)
def test_it_says_what_holds_and_not_what_does_not(fn, operand, said, not_said):
    found = toolkit.why(fn, operand)
    text = f"{found.reason} {found.repair}"
    assert said in text and not_said not in text
    assert found.sure == (said != "was not found")


def test_a_learning_rate_is_suspected_where_something_trains():
    @jax.jit
    def step(w):
        return w - 1e6 * jax.grad(lambda w: jnp.sum(w**2))(w)

    with toolkit.lazy():
        w = jnp.ones(2)
        for _ in range(12):
            w = step(w)
            toolkit.barrier()
    assert "learning rate" in toolkit.why(w).repair


def test_a_number_from_the_host_is_not_said_to_be_written():
    def logged(x):
        mean = float(jnp.log(x).mean())
        return x - mean

    found = toolkit.why(logged, floats([1, -1]))
    assert "logarithm" in found.reason and not found.sure and "through the host" in str(found)
    missing = float("nan")
    found = toolkit.why(lambda x: x - missing, floats([1]))
    assert "writes" not in found.reason and not found.sure
    found = toolkit.why(lambda x: x - jnp.nan, floats([1]))
    assert "writes NaN" in found.reason and found.sure


@pytest.mark.parametrize(
    "choose", [jnp.where, lambda flag, a, b: lax.cond(flag, lambda: a, lambda: b)]
)
def test_a_chosen_value_gets_its_condition(choose):
    def capped(load):
        return 2 * choose(load > 10, jnp.float32(jnp.nan), load)

    assert "`load > 10` is true: `load` is 12" in toolkit.why(capped, jnp.float32(12)).reason


def test_a_nan_behind_the_condition_is_the_cause():
    def cleaned(x):
        root = jnp.sqrt(x)
        return jnp.where(jnp.isnan(root), jnp.inf, root).sum()

    assert toolkit.why(cleaned, floats([1, -1])).tensor == "root:0"


def test_a_filler_gets_the_reason_why_its_loop_ended():
    def halve(x):
        def body(state):
            i, size, sizes = state
            return i + 1, size / 2, sizes.at[i].set(size)

        start = 0, x, jnp.full(8, jnp.nan)
        return lax.while_loop(lambda state: state[1] > 1, body, start)[2].mean()

    found = toolkit.why(halve, jnp.float32(6))
    assert "loop ends before" in found.reason and "is 0.75" in found.reason and found.sure


@pytest.mark.parametrize("steps", [8, 3000])
def test_a_status_code_is_followed_to_the_comparison_that_set_it(steps):
    def simulate(level):
        def step(state, _):
            level, status = state
            status = jnp.where((status == 0) & (level < 0), 2, status)
            return (level - 1, status), None

        level, status = lax.scan(step, (level, 0), None, steps)[0]
        return eqx.error_if(level, status != 0, "The tank ran dry.")

    found = toolkit.why(simulate, jnp.float32(steps - 5.5))
    assert (found.kind, found.message, found.iteration) == ("check", "The tank ran dry.", steps - 5)
    assert "is -0.5" in found.reason and found.sure


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_linear_solves_check_keeps_its_message_and_names_the_matrix(wrap, tmp_path):
    def solve(matrix):
        return lx.linear_solve(lx.MatrixLinearOperator(matrix), jnp.ones(2)).value.sum()

    found = toolkit.why(wrap(solve), SINGULAR)
    assert "returned non-finite" in found.message and "`matrix`" in found.reason
    assert "singular" in found.reason and "inside linear_solve" in str(found)
    assert "_jit.py" not in str(found) and found.sure
    with pytest.warns(UserWarning, match="cannot hold"):
        found.debugger.save(tmp_path / "run")
    assert toolkit.load(tmp_path / "run").why().reason == found.reason


def test_the_users_matvec_is_blamed_inside_a_solve():
    def solve(b):
        def matvec(v):
            weights = jnp.log(b)
            return weights * v

        return lax.custom_linear_solve(matvec, b, lambda f, r: r / f(jnp.ones(2)))

    found = toolkit.why(solve, floats([2, -1]))
    assert found.sure and np.isnan(found.debugger.value(found.tensor)[1])
    assert found.tensor.endswith("weights:0")


def test_a_loop_that_runs_out_of_steps_gets_the_test_that_kept_it_going():
    def halve(error):
        def unfinished(carry):
            error, count = carry
            return (count < 3) & (error > 0.5)

        error, count = jax.lax.while_loop(unfinished, lambda c: (c[0] / 2, c[1] + 1), (error, 0))
        return eqx.error_if(error, count == 3, "Out of steps.")

    reason = toolkit.why(halve, jnp.float32(64)).reason
    assert "`count` is 3" in reason and "> 0.5` is true" in reason and "is 16" in reason


def test_a_mask_gets_the_advice_about_empty_rows_only_when_a_row_is_empty():
    def masked(x):
        return jnp.where(x > 0, x, -jnp.inf)

    assert "each row" in toolkit.why(lambda x: jax.nn.softmax(masked(x)), floats([-1, -2])).repair
    assert "each row" not in toolkit.why(lambda x: masked(x) * (x + 1), floats([-1, 2])).repair


def test_each_of_a_lines_operators_is_spelled_with_its_own_operands():
    def check(x):
        wrong = (x.min() > 5) | (x.max() > 5)
        return eqx.error_if(x, wrong, "Too large.")

    assert "`x.max()` is 7" in toolkit.why(check, floats([1, 7])).reason
    assert "`x.min() - 1` is 0" in toolkit.why(lambda x: 2 / (x.min() - 1), floats([1, 7])).reason
