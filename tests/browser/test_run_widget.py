"""A run's curves and the debugger's time axis, in real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.panes import Panes

pytestmark = pytest.mark.browser

PROGRAM = """
%load_ext toolkit
%lazy on
import jax, jax.numpy as jnp, numpy as np, toolkit

def loss_of(params, x, y):
    def layer(carry, w):
        h = jnp.tanh(carry @ w)
        return carry + h, None

    predicted = jax.lax.scan(layer, x, params["w"])[0] @ params["head"]
    return jnp.mean((predicted - y) ** 2)

@jax.jit
def train_step(params, x, y):
    loss, grads = jax.value_and_grad(loss_of)(params, x, y)
    return jax.tree.map(lambda p, g: p - 0.004 * g, params, grads), loss

rng = np.random.default_rng(0)
xs = rng.normal(size=(900, 32, 4)).astype(np.float32)
ys = xs.sum(-1) + rng.normal(size=(900, 32)).astype(np.float32) / 2
ys[611, [5, 19]] += 40
params = {"w": rng.normal(size=(3, 4, 4)).astype(np.float32) / 4, "head": np.zeros(4, np.float32)}
for x, y in zip(xs, ys):
    params, loss = train_step(params, x, y)
"""


def spot(area, step):
    """A plot's picture, and where a step is in it. Acting on that waits until it is still."""
    picture = area.locator("xpath=ancestor::*[local-name() = 'svg']")
    x, y, width, height, first, last = area.evaluate(
        """area => [
            ...["x", "y", "width", "height"].map(key => area.getAttribute(key)),
            ...area.dataset.steps.split(" "),
        ].map(Number)"""
    )
    return picture, {"x": x + width * (step - first) / (last - first), "y": y + height / 2}


def click_step(area, step, miss=0):
    picture, position = spot(area, step)
    picture.click(position=position | {"x": position["x"] + miss})


def expect_step(panes, step):
    expect(panes.step).to_contain_text(f"Step {step} ")
    expect(panes.root.get_by_role("spinbutton", name="Step")).to_have_value(str(step))
    panes.settle()


def number_shown(notebook, code):
    notebook.run(f"print(f'{{float({code}):#.5g}}')")
    return notebook.printed.strip()


def test_from_the_curve_to_the_spike_to_the_guilty_rows(notebook):
    output = notebook.run("%history loss")
    curves = output.get_by_role("region", name="Curves")
    expect(curves.locator(".tk-flag")).to_have_attribute("data-step", "611")
    click_step(curves.locator(".tk-area"), 611, miss=3)
    panes = Panes(output)
    expect_step(panes, 611)
    curves.get_by_role("link", name="Why?").click()
    expect(panes.output).to_contain_text(re.compile("[Rr]ows 5 and 19"))
    panes.settle()
    expect(panes.selection).to_have_text("y:0")
    expect(panes.boxed).to_have_text(re.compile(r"^[34]\d\."))
    panes.output.get_by_role("link", name="y[5]").click()
    expect(panes.numbers).to_have_text([re.compile(r"^[34]\d\.")])
    pictures = [out.get("data", {}) for cell in notebook.save().cells for out in cell.outputs]
    assert any('data-step="611"' in data.get("image/svg+xml", "") for data in pictures)


def test_a_drag_zooms_in(notebook):
    curves = notebook.run("%history loss").get_by_role("region", name="Curves")
    area = curves.locator(".tk-area")
    (picture, start), (_, end) = spot(area, 300), spot(area, 450)
    picture.drag_to(picture, source_position=start, target_position=end)
    expect(area).to_have_attribute("data-steps", re.compile("(299|30[01]) (449|45[01])"))
    curves.get_by_role("button", name="Whole run").click()
    expect(area).to_have_attribute("data-steps", "0 899")


def test_moving_keeps_the_selection_the_slice_and_the_iteration(notebook):
    wanted = {
        n: number_shown(notebook, f"toolkit.debug(loss, step={n}).value('h', 2)[7, 1]")
        for n in (41, 300)
    }
    panes = Panes(notebook.run("%dbg --step 40 loss"))
    panes.type("pt h[7, 1:] -n 2")
    expect(panes.box("iteration")).to_have_value("2")
    panes.list.get_by_role("listbox").focus()
    for key in "]]][[":
        notebook.page.keyboard.press(key)
    expect_step(panes, 41)
    expect(panes.numbers.first).to_have_text(wanted[41])
    panes.root.get_by_role("slider", name="Step slider").fill("300")
    expect_step(panes, 300)
    expect(panes.numbers.first).to_have_text(wanted[300])
    expect(panes.selection).to_contain_text("/h:0")
    expect(panes.value.get_by_role("textbox", name="Slice")).to_have_value("7, 1:")

    panes.press("Over steps")
    expect(panes.value.locator(".tk-now")).to_have_count(1)
    expect(panes.value.locator(".tk-curve")).to_have_count(3)
    panes.type("stats --since 0")
    panes.output.get_by_role("link", name="Gradient RMS").click()
    expect(panes.output).to_contain_text("-s gradient")
    click_step(panes.root.locator(".tk-strip .tk-area"), 611, miss=-3)
    expect_step(panes, 611)
    expect(panes.value.locator(".tk-curve")).to_have_count(3)
    panes.type("plot params/.*")
    expect(panes.output.locator(".tk-curve")).to_have_count(2)
    panes.settle()
    click_step(panes.output.locator(".tk-area"), 899, miss=3)
    expect_step(panes, 899)


def test_a_cell_shows_a_series_as_a_picture_and_keeps_no_preview(notebook):
    slowly = "lambda x: time.sleep(0.6) or x.max()"
    output = notebook.run(f"import time\ntoolkit.history(loss).series('h', {slowly})")
    expect(output.locator("img")).to_have_count(1)
    expect(output).not_to_contain_text("So far")
