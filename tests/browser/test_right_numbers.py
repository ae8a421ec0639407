"""The numbers in a widget are those that its title, sliders and headings name."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.panes import Panes

pytestmark = pytest.mark.browser

PROGRAM = """
%load_ext toolkit
import jax, jax.numpy as jnp, numpy as np, toolkit

def counting(start):
    def body(carry, _):
        h = carry + 1
        return h, None

    return jax.lax.scan(body, start, length=200)[0]

def tables(a):
    negated = -a
    return negated

def doubling():
    w = jnp.ones(2)
    for _ in range(5):
        w = w * 2
        yield w
    raise ValueError("worn out")

def masked(x):
    root = jnp.sqrt(x)
    return jnp.where(jnp.arange(40) == 2, 0, root).sum()

def nested(grid):
    def inner(total, x):
        root = jnp.sqrt(x)
        return total + root, None

    return jax.lax.scan(lambda total, row: jax.lax.scan(inner, total, row), 0.0, grid)[0]

table = jnp.arange(4000).reshape(1000, 4)
"""


def close_view(notebook):
    notebook.evaluate(
        """for (const view of [...app.shell.widgets("main")]) if (view !== panel) view.dispose();
        app.shell.activateById(panel.id);"""
    )


@pytest.fixture
def two_views(notebook):
    def show(code):
        output = notebook.run(code)
        expect(output.locator(".tk-widget")).to_be_visible()
        return output, notebook.second_view()

    yield show
    close_view(notebook)


def test_each_view_scrolls_its_own_tensor(two_views):
    first, second = map(Panes, two_views("toolkit.debug(tables, table)"))
    first.type("ni a")
    expect(first.numbers.nth(1)).to_have_text("1")
    second.type("pt negated[:500]")
    expect(second.value).to_contain_text("[500, 4]")
    for panes, last in (first, "3999"), (second, "-1999"):
        panes.value.get_by_label("Numbers").evaluate("grid => grid.scrollTo(1e7, 1e7)")
        expect(panes.numbers.last).to_have_text(last)


def test_a_view_stays_on_the_step_in_its_title(two_views):
    first, second = map(Panes, two_views("toolkit.debug(doubling())"))
    first.type("pt w")
    expect(first.output).to_contain_text("Tensor")
    second.type("run -t 2")
    expect(second.numbers).to_have_text(["8", "8"])
    first.value.get_by_label("Slice").fill("()")
    first.value.get_by_label("Slice").press("Enter")
    first.settle()
    expect(first.step).to_contain_text("Step 0")
    first.list.get_by_role("option").last.click()
    expect(first.step).to_contain_text("Step 2")
    expect(first.numbers).to_have_text(["8", "8"])
    expect(first.output).to_be_hidden()  # It was of step 0, as was all that Back led to.
    expect(first.root.get_by_role("button", name="Back")).to_be_disabled()
    first.type("run -t 9")
    expect(first.step).to_contain_text("Step 5")
    expect(first.output).to_contain_text("worn out")


def test_each_view_of_a_graph_exports_its_own_drawing(notebook, two_views):
    first, second = two_views("toolkit.trace(masked, jnp.ones(40)).widget(radius=0)")
    second.get_by_role("combobox", name="Find a node").fill("root")
    second.get_by_role("option", name="root", exact=True).click()
    second.get_by_role("button", name="Around").click()
    expect(second.locator(".tk-viewer .box")).to_have_count(1)
    for view, whole in (first, True), (second, False):
        with notebook.page.expect_download() as download:
            view.get_by_label("Export").select_option("dot")
        assert ("reduce_sum" in download.value.path().read_text()) == whole


def test_why_moves_the_panes_to_the_step_it_names_and_back_returns(notebook):
    code = """
@jax.jit
def update(w, batch):
    root = jnp.sqrt(batch)
    w = w + root
    return w, w.sum()

batches = np.arange(300.0, dtype=np.float32)[:, None] ** 2 * np.ones(3, np.float32)
batches[150, 1] = -1
with toolkit.lazy():
    w = jnp.zeros(3)
    for batch in batches:
        w, loss = update(w, batch)
%dbg loss
"""
    panes = Panes(notebook.run(code))
    panes.type("pt root")
    expect(panes.numbers).to_have_text(["299"] * 3)
    panes.type("why")
    expect(panes.output).to_contain_text("at step 150")
    expect(panes.step).to_contain_text("Step 150")
    expect(panes.numbers).to_have_text(["150", "NaN", "150"])
    expect(panes.boxed).to_have_text("NaN")
    panes.output.get_by_role("link", name="root:0").click()
    expect(panes.output).to_contain_text("[150.0   nan 150.0]")
    panes.press("Back (Alt+Left)")
    panes.press("Back (Alt+Left)")
    expect(panes.step).to_contain_text("Step 299")
    expect(panes.numbers).to_have_text(["299"] * 3)
    panes.press("Forward (Alt+Right)")
    expect(panes.numbers).to_have_text(["150", "NaN", "150"])


def opened_at_the_cause(notebook, how, call):
    if how == "typed":
        panes = Panes(notebook.run(f"toolkit.debug({call})"))
        panes.type("why")
        return panes
    output = notebook.run(f"toolkit.why({call})")
    if how == "button":
        output.get_by_role("button", name="Open the debugger here").click()
    else:
        output.locator(".tk-preface [data-command^=pt]").first.click()
        expect(output.get_by_role("log")).to_contain_text("Tensor")
    return Panes(output)


@pytest.mark.parametrize("how", ["button", "link", "typed"])
def test_a_diagnosis_opens_at_its_element(notebook, how):
    panes = opened_at_the_cause(notebook, how, "masked, jnp.ones(40).at[2::31].set(-1)")
    expect(panes.boxed).to_have_text("NaN")
    heading = "//tr[1]/th[position() = count(../..//td[@aria-current]/preceding-sibling::*) + 1]"
    expect(panes.value.locator(f"xpath=.{heading}")).to_have_text("33")


@pytest.mark.parametrize("how", ["button", "typed"])
def test_a_diagnosis_opens_at_its_nested_iterations(notebook, how):
    panes = opened_at_the_cause(notebook, how, "nested, jnp.ones((9, 5)).at[7, 3].set(-1)")
    expect(panes.box("iteration").first).to_have_value("7")
    expect(panes.box("iteration").last).to_have_value("3")
    expect(panes.numbers).to_have_text(["NaN"])


def test_an_iteration_that_the_loop_lacks_is_an_error(notebook):
    panes = Panes(notebook.run("toolkit.debug(counting, jnp.zeros(())).widget('h')"))
    box = panes.box("iteration")
    box.clear()
    box.press_sequentially("20")
    expect(panes.numbers).to_have_text(["21"])
    box.press("0")
    expect(panes.value).to_contain_text("There is no iteration 200")
    box.clear()
    box.press_sequentially("200")  # This time the answer for 20 comes after the error.
    panes.settle()
    expect(box).to_have_value("200")
    expect(panes.numbers).to_have_count(0)
    panes.type("pt h -n -1")
    expect(box).to_have_value("199")
    expect(panes.numbers).to_have_text(["200"])


def test_headings_and_sliders_give_the_indices_of_the_whole_tensor(notebook):
    panes = Panes(notebook.run("toolkit.debug(tables, table.reshape(4, 10, 10, 10))"))
    panes.type("pt a[2, 3::2, 8:, 7:4:-2]")
    expect(panes.numbers).to_have_text(["2387", "2385", "2397", "2395"])
    expect(panes.value.locator("th")).to_have_text(["", "7", "5", "8", "9"])
    expect(panes.box("axis 1")).to_have_value("3")
    panes.box("axis 1").fill("7")
    expect(panes.numbers.first).to_have_text("2787")
    panes.box("axis 1").fill("4")
    expect(panes.value).to_contain_text("from 3 to 9, in steps of 2")
    panes.type("pt a:0")
    expect(panes.numbers.first).to_have_text("0")


def test_a_slot_has_its_own_feeder_and_readers(notebook):
    code = """
def halves(a):
    x = toolkit.name(jnp.split(a, 2), "x")
    low = jnp.sin(x[0])
    high = jnp.cos(x[1])
    return low, high

toolkit.debug(halves, jnp.arange(4.0))
"""
    panes = Panes(notebook.run(code))
    panes.type("li x:1")
    expect(panes.output.get_by_role("link")).to_have_text(["split:1"])
    expect(panes.links).to_have_text(["split:1", "x:0", "x:1", "high"])
    panes.links.first.click()
    expect(panes.links).to_have_text(["a:0", "split:0", "split:1", "x:1"])


def test_a_node_with_no_outputs_keeps_no_slider(notebook):
    code = """
def noisy(x):
    jax.debug.callback(lambda x: None, x)
    return counting(x)

noise = toolkit.debug(noisy, jnp.zeros(()))
print(next(node.name for node in noise.graph.nodes if not node.outputs))
noise.widget("h")
"""
    output = notebook.run(code)
    panes = Panes(output)
    expect(panes.box("iteration")).to_be_visible()
    panes.type(f"ni {notebook.printed.strip()}")
    expect(panes.value).to_contain_text("This node has no outputs")
    expect(panes.box("iteration")).to_have_count(0)


def test_a_silent_kernel_gives_the_static_view_until_it_answers(notebook):
    code = "held = toolkit.debug(counting, jnp.zeros(())).widget('h')\nheld"
    output = notebook.run(code)
    panes = Panes(output)
    expect(panes.numbers).to_have_text(["1"])
    panes.settle()
    notebook.run("replies = []\nheld.send = replies.append")
    panes.box("iteration").fill("7")
    expect(output.get_by_role("alert")).to_contain_text("The kernel does not answer")
    expect(panes.root).to_be_hidden()
    notebook.run("del held.send\nfor reply in replies: held.send(reply)")
    expect(panes.numbers).to_have_text(["8"])
    expect(output.locator(".tk-stand-in")).to_have_count(0)


def test_the_place_follows_an_operand_and_comes_back(notebook):
    code = """
def decay(start):
    def body(carry, _):
        level = carry - 1
        root = jnp.sqrt(level)
        return level, root.sum()

    return jax.lax.scan(body, start, length=200)[1].sum()

toolkit.debug(decay, jnp.full((12, 12), 500.0).at[9, 7].set(121.5))
"""
    panes = Panes(notebook.run(code))
    cut = panes.value.get_by_label("Slice")

    def expect_place(name, iteration, slice, number):
        expect(panes.value).to_have_attribute("data-name", f"scan/{name}:0")
        expect(panes.box("iteration")).to_have_value(iteration)
        expect(cut).to_have_value(slice)
        expect(panes.boxed).to_have_text(number)
        panes.settle()

    panes.list.locator('[data-name="scan/root:0"]').click()
    expect_place("root", "121", "", "NaN")
    cut.fill("8:, 5:")
    cut.press("Enter")
    expect(panes.value.locator("th").nth(1)).to_have_text("5")
    expect(panes.value).to_contain_text("[4, 7]")
    panes.links.first.click()
    expect_place("level", "121", "8:, 5:", "-0.5")
    panes.box("iteration").fill("100")
    expect_place("level", "100", "8:, 5:", "20.5")
    panes.press("Back (Alt+Left)")
    expect_place("root", "121", "8:, 5:", "NaN")
    panes.press("Forward (Alt+Right)")
    expect_place("level", "100", "8:, 5:", "20.5")

    panes.type("grad root[0, :2] -n 3")
    expect(panes.numbers).to_have_text(["1", "1"])
    expect(panes.value).to_contain_text("with respect to scan/root:0")
    panes.press("Show the value")
    expect(panes.numbers).to_have_text(["22.271"] * 2)


def test_a_restart_and_then_reopening_leave_only_static_views(lab):
    codes = {
        "toolkit.debug(counting, jnp.zeros(())).widget('h')": "h = carry + 1",
        "toolkit.why(masked, -jnp.ones(40))": "NaN appears",
        "toolkit.trace(masked, jnp.ones(40))": "static view",
    }
    with lab.open([PROGRAM], viewport={"width": 900, "height": 2400}) as notebook:
        notebook.run_all()
        outputs = list(map(notebook.run, codes))
        for output in outputs:
            expect(output.locator(".tk-widget")).to_have_attribute("aria-busy", "false")
        preface = outputs[1].locator(".tk-preface")
        assert preface.evaluate("box => box.scrollWidth <= box.clientWidth")
        notebook.restart()
        for output, words in zip(outputs, codes.values()):
            expect(output.get_by_role("alert")).to_contain_text("The kernel has restarted")
            expect(output.locator(".tk-stand-in")).to_contain_text(words)
            expect(output.locator(".tk-widget")).to_be_hidden()
        notebook.run(index=0)
        expect(Panes(notebook.run(index=1)).numbers).to_have_text(["1"])
        assert notebook.errors == []

        why, graph = outputs[1:]
        for trusted in True, False:
            notebook.reopen(trusted)
            expect(why.get_by_text("model not found")).to_have_count(int(trusted))
            expect(why.get_by_text("NaN appears").filter(visible=True)).to_have_count(1)
            expect(why).not_to_contain_text(re.compile("not found|anywidget"), use_inner_text=True)
            picture = graph.locator("img").filter(visible=True)
            expect(picture).to_have_js_property("complete", True)
            expect(picture).not_to_have_js_property("naturalWidth", 0)
            expect(graph).not_to_contain_text(re.compile("reduce_sum|found"), use_inner_text=True)
