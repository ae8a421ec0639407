"""The debugger widget in real JupyterLab: what only clicks and keys can show."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.panes import Panes

pytestmark = pytest.mark.browser

PROGRAM = """
import threading, weakref
import jax, jax.numpy as jnp, toolkit
from toolkit import _progress

def program(a, rows):
    first = jnp.tanh(a)
    second = a * 2
    left, right = toolkit.name((first, second), "x")
    bad = jnp.log(right - 4)

    def step(carry, row):
        total = carry + row
        return total, None

    last, _ = jax.lax.scan(step, left[0] * 0, rows)
    return bad, last

arguments = jnp.arange(12.0).reshape(3, 4), jnp.ones((5, 4))
"""
SLOW = """
def endless(tensor, value):
    while not threading.Event().wait(0.05):
        _progress.report("Pondering", 1, 4)

slow = toolkit.debug(program, *arguments)
slow.add_tensor_filter("endless", endless)
"""


@pytest.fixture
def panes(notebook):
    return Panes(notebook.run("toolkit.debug(program, *arguments)"))


def test_typing_li_and_clicking_an_input_shows_that_node(panes):
    panes.input.click()
    panes.input.press_sequentially("li x:1")
    panes.input.press("Enter")
    expect(panes.selection).to_have_text("x:1")
    panes.output.get_by_role("link", name="second").click()
    panes.expect_everywhere("second", "second = a * 2")
    expect(panes.node.get_by_role("link", name="a:0", exact=True)).to_be_visible()
    expect(panes.numbers.nth(5)).to_have_text("10")


def test_the_graph_command_sets_the_radius_of_the_pane(panes):
    bad = panes.graph.locator('[data-name="bad"]')
    panes.type("graph a -d 1")
    expect(panes.graph.locator(".box")).to_have_count(3)
    expect(bad).to_have_count(0)
    panes.type("graph a -d 5")
    expect(bad).to_have_count(1)


def test_selecting_in_one_pane_selects_in_all(panes):
    panes.list.get_by_role("textbox").fill("tanh")
    expect(panes.list.get_by_role("option")).to_have_count(1)
    panes.list.get_by_role("option").click()
    panes.list.get_by_role("textbox").fill("")
    panes.expect_everywhere("first", "jnp.tanh(a)")
    panes.graph.get_by_role("button", name="Fit").click()
    panes.graph.locator('[data-name="second"]').click()
    panes.expect_everywhere("second", "a * 2")
    panes.node.get_by_text("bad = jnp.log").click()
    panes.expect_everywhere("bad", "jnp.log")
    expect(panes.numbers.nth(0)).to_have_text("NaN")
    expect(panes.list.get_by_role("option", selected=True)).to_contain_text("NaN")
    panes.node.locator(".tk-links").get_by_role("link").first.click()
    expect(panes.numbers.nth(0)).to_have_text("-4")
    panes.press("Back (Alt+Left)")
    panes.expect_everywhere("bad", "jnp.log")
    panes.press("Forward (Alt+Right)")
    expect(panes.numbers.nth(0)).to_have_text("-4")


def test_the_list_opens_a_tree_and_shows_every_tensor_on_request(notebook):
    code = "toolkit.debug(lambda ws: sum(ws[1:], ws[0]) * 2, [jnp.ones(2) * i for i in range(9)])"
    panes = Panes(notebook.run(code))
    rows = panes.list.get_by_role("option")
    expect(rows).to_have_text([re.compile("ws.*9 arrays"), re.compile("mul:0")])
    panes.list.get_by_role("button", name="All").click()
    expect(panes.list.locator(".tk-note")).to_have_text("18 of 19 tensors")
    panes.list.get_by_role("button", name="All").click()
    rows.filter(has_text="9 arrays").click()
    expect(rows).to_have_count(9)
    rows.last.click()
    expect(panes.selection).to_have_text("ws/8:0")


def test_the_list_sorts_and_finds_bad_tensors(panes):
    rows = panes.list.get_by_role("option")
    panes.list.get_by_role("button", name="Tensor").click()
    expect(rows.first).to_have_attribute("data-name", "a:0")
    panes.list.get_by_role("button", name="Tensor").click()
    expect(rows.first).to_have_attribute("data-name", "x:1")
    panes.press("NaN / inf")
    expect(rows).to_have_text([re.compile("bad:0")])
    panes.graph.get_by_label("Colour by").select_option("health")
    expect(panes.graph.locator('[data-name="bad"]')).to_contain_text("NaN")


def test_a_value_has_iterations_slices_and_plots(panes):
    panes.type("pt total -n 1")
    expect(panes.numbers).to_have_text(["2"] * 4)
    panes.value.get_by_role("slider", name="iteration").press("End")
    expect(panes.numbers).to_have_text(["5"] * 4)
    panes.type("ni a")
    expect(panes.value).to_have_attribute("data-name", "a:0")
    panes.value.get_by_label("Slice").fill(":, -1")
    panes.value.get_by_label("Slice").press("Enter")
    expect(panes.numbers).to_have_text(["3", "7", "11"])
    panes.press("Histogram")
    expect(panes.value.locator(".tk-histogram i")).to_have_count(3)
    panes.press("Heat map")
    panes.value.get_by_role("img", name="Heat map").click()
    expect(panes.value.locator("td[aria-current]")).to_have_text("7")


def test_a_large_value_is_fetched_as_it_is_scrolled(notebook):
    code = "toolkit.debug(lambda big: big, jnp.arange(2 * 10**6).reshape(2, 2000, 500))"
    panes = Panes(notebook.run(code))
    panes.value.get_by_role("slider", name="axis 0").press("End")
    expect(panes.numbers.first).to_have_text("1000000")
    panes.value.get_by_label("Numbers").evaluate("grid => grid.scrollTo(1e7, 1e7)")
    expect(panes.numbers.last).to_have_text("1999999")
    assert panes.numbers.count() < 200


def test_it_works_from_the_keyboard(notebook, panes):
    cells = notebook.page.locator(".jp-Cell").count()
    panes.input.click()
    panes.input.press_sequentially("ni seco")
    panes.input.press("Tab")
    expect(panes.input).to_have_value("ni second ")
    panes.input.press("Enter")
    expect(panes.selection).to_have_text("second:0")
    panes.type("nonsense")
    expect(panes.output.get_by_role("alert")).to_contain_text("There is no command")
    panes.input.press("ArrowUp")
    panes.input.press("ArrowUp")
    expect(panes.input).to_have_value("ni second")
    rows = panes.list.get_by_role("listbox", name="Tensors")
    rows.press("Home")
    expect(panes.selection).to_have_text("a:0")
    rows.press("ArrowDown")
    expect(panes.selection).to_have_text("rows:0")
    rows.press("Alt+ArrowLeft")
    expect(panes.selection).to_have_text("a:0")
    panes.settle()
    canvas = panes.graph.get_by_role("application")
    canvas.press("n")
    expect(panes.graph.get_by_role("button", pressed=True)).to_have_text("Around")
    canvas.press("ArrowDown")
    canvas.press("Enter")
    expect(panes.selection).to_have_text(re.compile("first:0|second:0"))
    canvas.press("a")  # In JupyterLab's command mode this would add a cell.
    expect(panes.graph.get_by_role("button", pressed=True)).to_have_text("All")
    assert notebook.page.locator(".jp-Cell").count() == cells


def test_long_work_shows_progress_and_can_be_cancelled(notebook):
    panes = Panes(notebook.run(f"{SLOW}slow"))
    panes.type("lt -f endless")
    expect(panes.root.get_by_role("status")).to_contain_text("Pondering")
    panes.press("Cancel")
    expect(panes.root.get_by_role("status")).to_be_hidden()
    panes.type("pt second")
    expect(panes.numbers.nth(1)).to_have_text("2")


def test_a_cell_shows_progress_until_it_is_interrupted(notebook):
    code = """
try:
    slow.command("lt -f endless")
except KeyboardInterrupt:
    print("Stopped at", slow.value("second")[0, 1])
"""
    output = notebook.start(SLOW + code)
    expect(output).to_contain_text("Pondering: 1 of 4")
    notebook.interrupt()
    expect(output).to_have_text("Stopped at 2.0")


def test_two_widgets_do_not_interfere_and_names_stay_text(notebook, panes):
    name = "<img src=x onerror=alert(1)>&amp;\\N\"'é"
    other = Panes(notebook.run(f"toolkit.debug(lambda a: toolkit.name(-a, {name!r}), 1.5)"))
    expect(other.selection).to_have_text(f"{name}:0")
    expect(other.graph.locator(".tk-selected")).to_contain_text("<img src=x onerror")
    expect(other.root.locator("img")).to_have_count(0)
    panes.type("ni second")
    panes.expect_everywhere("second", "a * 2")
    expect(other.numbers).to_have_text(["-1.5"])


def test_run_moves_every_pane_to_the_next_step(notebook):
    code = """
def loop():
    w = jnp.ones(2)
    while True:
        w = w * 2
        yield w

toolkit.debug(loop())
"""
    panes = Panes(notebook.run(code))
    expect(panes.numbers).to_have_text(["2", "2"])
    panes.type("run -t 2")
    expect(panes.numbers).to_have_text(["8", "8"])


def test_a_diagnosis_opens_the_debugger_at_its_tensor(notebook):
    output = notebook.run("toolkit.why(program, *arguments)")
    output.get_by_role("button", name="Open the debugger here").click()
    Panes(output).expect_everywhere("bad", "jnp.log")
    expect(output.locator(".tk-spare")).to_be_hidden()
    output.locator(".tk-preface [data-command^=ps]").first.click()
    expect(Panes(output).output).to_contain_text("jnp.log(right - 4)")


def test_a_replaced_or_closed_widget_frees_its_tensors(notebook):
    notebook.run("made = []")
    code = (
        "display((made.append(weakref.ref(d := toolkit.debug(program, *arguments))), d)[1])\ndel d"
    )
    alive = "[ref() is not None for ref in made]"
    Panes(notebook.run(code))
    index = notebook.page.locator(".jp-Cell").count() - 1
    panes = Panes(notebook.run(index=index))
    expect(panes.numbers.first).to_be_visible()
    panes.settle()
    notebook.wait_until(f"{alive} == [False, True]")
    panes.press("Close, and free the tensors")
    expect(panes.root).to_have_count(0)
    notebook.wait_until(f"{alive} == [False, False]")


def test_a_widget_that_gets_no_answer_shows_its_static_view(notebook):
    code = "mute = toolkit.debug(program, *arguments).widget()\nmute.send = lambda _: None\nmute"
    expect(notebook.run(code).locator(".tk-stand-in").get_by_text("Debugger:")).to_be_visible()
