"""Where the value pane opens: following an element to a neighbour, and the first NaN of a loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from tests.debugger.widget.page import Page
from toolkit.debugger._widget import _places


def follow(page, source, element, name, slice="", **numbers):
    origin = {"name": source, "element": element, "slice": slice, "leading": None}
    return page.value(name=name, origin=origin, inherited=["iteration"], **numbers)


def marked(value):
    row, column = value["bad"]
    return value["numbers"]["cells"][row][column]


@pytest.fixture(scope="module")
def moves():
    def program(a, bias):
        turned = a.T
        shifted = turned - bias
        root = jnp.sqrt(shifted)
        total = root.sum(0)
        return total

    return toolkit.debug(program, jnp.arange(1.0, 13.0).reshape(3, 4).at[1, 3].set(-7), jnp.ones(3))


def test_an_element_is_followed_to_the_one_that_it_read(moves):
    page = Page(moves)
    path = [
        ("total", [1]),
        ("root", [3, 1]),
        ("shifted", [3, 1]),
        ("turned", [3, 1]),
        ("a", [1, 3]),
    ]
    values = [follow(page, *start, end[0]) for start, end in itertools.pairwise(path)]
    assert [value["element"] for value in values] == [element for _, element in path[1:]]
    assert list(map(marked, values)) == ["NaN", "-8", "-7", "-7"]


def test_a_slice_is_kept_only_for_a_neighbour_of_the_same_shape(moves):
    page = Page(moves)
    for name in "root", "turned":  # A reader, and an operand.
        value = follow(page, "shifted", [3, 1], name, "2:, 1:")
        assert (value["slice"], value["bad"]) == ("2:, 1:", [1, 0])
    assert follow(page, "turned", [3, 1], "a", "2:, 1:")["slice"] == ""
    stranger = follow(page, "root", [3, 1], "turned", "2:, 1:")
    assert (stranger["slice"], stranger["bad"]) == ("", None)


def summing(rows, reverse=False):
    def step(carry, row):
        root = jnp.sqrt(row)
        total = carry + root
        return total, root

    last, roots = jax.lax.scan(step, jnp.zeros(rows.shape[1:]), rows, reverse=reverse)
    return last, roots


@pytest.mark.parametrize("reverse", [False, True])
def test_an_element_is_followed_into_a_loop_round_it_and_out(reverse):
    rows = jnp.arange(15.0).reshape(5, 3) ** 2
    debugger = toolkit.debug(lambda rows: summing(rows, reverse), rows)
    page, (last, roots) = Page(debugger), summing(rows, reverse)
    scan = debugger.graph.node("root").parent.name
    assert float(marked(follow(page, f"{scan}:0", [2], "total"))) == last[2]
    assert float(marked(follow(page, f"{scan}:1", [1, 2], "root"))) == roots[1, 2]
    for source, name in ("row", "rows"), ("carry", "total"):
        wanted = debugger.value(source, 3)[2]
        assert float(marked(follow(page, source, [2], name, iteration=[3]))) == wanted
        assert f'ni {debugger.graph.tensor(name).name}"' in page.node(name=source)["html"]


@pytest.mark.parametrize("most_stacked", [1 << 24, 0])
def test_a_loop_says_where_a_tensor_first_went_bad(most_stacked, monkeypatch):
    monkeypatch.setattr(_places, "_MOST_STACKED", most_stacked)
    rows = np.ones((8, 2), np.float32)
    rows[2, 0], rows[5, 1] = np.inf, -1
    page = Page(toolkit.debug(summing, jnp.asarray(rows)))
    assert page.first_bad(name="total") == {"word": "NaN", "iteration": [5], "shard": []}
    assert page.first_bad(name="row") == {"word": "inf", "iteration": [2], "shard": []}
    assert Page(toolkit.debug(summing, jnp.ones((8, 2)))).first_bad(name="total") is None


def test_the_first_nan_of_nested_and_of_backward_loops():
    grid = jnp.ones((4, 3, 2)).at[2, 1, 0].set(-1).at[3, 0, 0].set(-1)
    page = Page(toolkit.debug(lambda grid: jax.lax.map(summing, grid), grid))
    assert page.first_bad(name="root")["iteration"] == [2, 1]

    def loss(x, rows):
        def step(carry, row):
            h = carry * row
            return h, None

        return jax.lax.scan(step, x, rows)[0]

    debugger = toolkit.debug(jax.grad(loss), 1.0, jnp.ones(8).at[5].set(jnp.nan))
    name = debugger.graph.tensor("h").cotangent.name  # It is NaN from iteration 4 down to 0.
    assert Page(debugger).first_bad(name=name)["iteration"] == [4]
