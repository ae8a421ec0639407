"""The graph viewer in real JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

PROGRAM = """
import jax, jax.numpy as jnp, toolkit

def model(x):
    for name in "encoder", "decoder":
        with jax.named_scope(name):
            wide = jnp.tanh(x) * 2
            x = jnp.sin(wide) + x
    other = jnp.cos(x)
    total = x.sum()
    return total, other

graph = toolkit.trace(model, jnp.ones((2, 3)))
"""


@pytest.fixture
def viewer(notebook):
    viewer = notebook.run("graph.widget(max_boxes=5)").locator(".tk-viewer")
    expect(viewer.locator(".box")).to_have_count(5)
    return viewer


def find(viewer, text, key="Enter"):
    viewer.get_by_role("combobox", name="Find a node").fill(text)
    expect(viewer.locator(".tk-menu").get_by_role("option").first).to_contain_text(text)
    viewer.get_by_role("combobox", name="Find a node").press(key)


def test_clicking_a_scope_opens_and_closes_it(viewer):
    viewer.locator(".box", has_text="encoder").click()
    expect(viewer.locator('[data-name="encoder/wide"]')).to_be_visible()
    expect(viewer.locator(".edge").first).to_contain_text("f32[2,3]")
    viewer.locator(".cluster text").click()
    expect(viewer.locator(".box")).to_have_count(5)


def test_one_click_opens_a_loop(notebook):
    code = "toolkit.trace(lambda x: jax.lax.map(model, x), jnp.ones((2, 3))).widget(max_boxes=2)"
    viewer = notebook.run(code).locator(".tk-viewer")
    viewer.locator('.box[data-name="scan"]').get_by_text("scan").first.click()
    expect(viewer.locator('[data-name="scan/total"]')).to_have_count(1)
    expect(viewer.locator(".tk-selected")).to_have_attribute("data-name", "scan")


def test_search_neighbourhood_and_path(viewer):
    find(viewer, "decoder/wide")
    expect(viewer.locator(".tk-selected")).to_have_attribute("data-name", "decoder/wide")
    expect(viewer.locator(".tk-note")).to_contain_text("wide = jnp.tanh(x) * 2")
    viewer.get_by_role("button", name="Around").click()
    expect(viewer.locator('[data-name="total"]')).to_have_count(0)
    find(viewer, "total", "Shift+Enter")
    expect(viewer.locator('[data-name="total"]')).to_have_count(1)
    expect(viewer.locator('[data-name="other"]')).to_have_count(0)
    viewer.get_by_role("button", name="All").click()
    expect(viewer.locator('[data-name="other"]')).to_have_count(1)


def test_dragging_pans_and_the_wheel_zooms(notebook, viewer):
    box, mouse = viewer.locator('[data-name="total"]'), notebook.page.mouse
    viewer.get_by_role("application").hover(position={"x": 20, "y": 20})
    before, corner = box.bounding_box(), viewer.get_by_role("application").bounding_box()
    mouse.down()
    mouse.move(corner["x"] + 80, corner["y"] + 20)
    mouse.up()
    assert box.bounding_box()["x"] == pytest.approx(before["x"] + 60, abs=2)
    style = viewer.locator(".tk-sheet").get_attribute("style")
    mouse.wheel(0, -100)
    expect(viewer.locator(".tk-sheet")).not_to_have_attribute("style", style)
    assert box.bounding_box()["width"] > 1.1 * before["width"]


def test_export_downloads_each_format(notebook, viewer):
    for format, start in ("svg", b"<?xml"), ("png", b"\x89PNG"), ("dot", b"digraph"):
        with notebook.page.expect_download() as download:
            viewer.get_by_label("Export").select_option(format)
        assert download.value.suggested_filename == f"graph.{format}"
        assert download.value.path().read_bytes().startswith(start)


def test_it_follows_the_theme(notebook, viewer):
    name = viewer.locator('[data-name="total"] text').first
    expect(name).to_have_css("fill", "rgb(0, 0, 0)")
    notebook.theme("Dark")
    expect(name).to_have_css("fill", "rgb(255, 255, 255)")
    notebook.theme("Light")


def test_a_reload_frees_the_state_of_the_old_view(notebook):
    output = notebook.run("w = graph.widget(); w")
    expect(output.locator(".tk-viewer .box").first).to_be_visible()
    notebook.run("[old] = w._views")
    notebook.page.reload()
    notebook.connect()
    notebook.wait_until("old not in w._views")


def test_a_transformers_training_step_is_whole_and_legible_in_a_laptops_window(notebook):
    size = notebook.page.viewport_size
    notebook.page.set_viewport_size({"width": 1280, "height": 800})
    code = "from benchmarks.viewer import training_step as t\nstep, args = t(3)\n"
    viewer = notebook.run(code + "toolkit.trace(step, *args)").locator(".tk-viewer")
    expect(viewer.locator(".box", has_text="loss")).to_be_visible()
    expect(viewer.locator(".box", has_text="MultiHeadDotProductAttention_0")).to_be_visible()
    viewer.get_by_role("application").hover()  # It waits until the drawing has been fitted.
    frame = viewer.get_by_role("application").bounding_box()
    drawing = viewer.locator(".tk-sheet svg")
    shown = drawing.bounding_box()
    assert viewer.bounding_box()["height"] <= 680  # JupyterLab's own bars take the rest.
    assert shown["height"] <= frame["height"] + 1 and shown["width"] <= frame["width"] + 1
    assert shown["height"] >= 0.9 * float(drawing.get_attribute("height"))
    viewer.get_by_role("combobox", name="Find a node").fill("layers 2 softmax")
    expect(viewer.locator(".tk-menu").get_by_role("option").first).to_contain_text("layers_2/Multi")
    viewer.get_by_role("combobox", name="Find a node").fill("layers")
    expect(viewer.locator(".tk-note")).to_contain_text("more not listed")
    notebook.page.set_viewport_size(size)
