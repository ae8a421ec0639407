"""The report of `%check`, and TensorBoard's frame, in real JupyterLab."""

import os
import signal

import pytest
from playwright.sync_api import expect
from tensorboard import manager

from tests.browser.panes import Panes

pytestmark = pytest.mark.browser

PROGRAM = """
import jax, jax.numpy as jnp
%load_ext toolkit
%lazy on

def loss_of(table, tokens, targets):
    vectors = table[tokens]
    error = vectors.sum(1, keepdims=True) - targets
    return jnp.mean(error**2)

table, tokens, targets = jnp.ones((5, 3)), jnp.array([1, 7, 2, 0]), jnp.arange(4.0)
for _ in range(4):
    loss, grads = jax.value_and_grad(loss_of)(table, tokens, targets)
    table = table - 0.1 * grads
"""


def test_a_click_on_a_finding_opens_its_tensor(notebook):
    output = notebook.run("%check loss")
    expect(output).to_contain_text("2 findings in step 3")
    output.get_by_role("link", name="error:0", exact=True).first.click()
    panes = Panes(output)
    expect(panes.selection).to_have_text("error:0")
    expect(panes.numbers).to_have_count(16)


def test_a_graph_in_a_later_cell_leaves_the_report_its_style(notebook):
    report = notebook.run("%check loss").locator(".tk-preface")
    expect(report).to_have_css("padding-left", "10px")
    expect(notebook.run("%graph loss").locator(".tk-canvas svg")).to_be_visible()
    expect(report).to_have_css("padding-left", "10px")


def test_a_tensorboard_that_was_opened_before_the_loop_shows_its_loss_first(notebook, tmp_path):
    loop = """
for _ in range(20):
    loss, grads = jax.value_and_grad(loss_of)(table, tokens, targets)
    table = table - 0.1 * grads
    average = table.mean()
"""
    try:
        frame = notebook.run(f"%summaries {tmp_path} --show").frame_locator("iframe")
        expect(frame.get_by_text("No dashboards are active")).to_be_visible()
        notebook.run(loop)
        notebook.run("%summaries off")
        expect(frame.locator("scalar-card").first).to_contain_text("loss")
        expect(frame.locator("scalar-card", has_text="average")).to_have_count(1)
    finally:
        for server in manager.get_all():
            if server.logdir == str(tmp_path):
                os.kill(server.pid, signal.SIGTERM)
