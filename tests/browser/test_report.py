"""The report of `%check` in real JupyterLab."""

import pytest
from playwright.sync_api import expect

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
