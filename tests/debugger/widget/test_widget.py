"""The data that the debugger's widget is sent, and the `graph` command."""

import base64
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from tests.debugger.test_steps import BAD, STEP_FORMS, STEPS, train
from tests.debugger.widget.page import Page
from tests.graph import models


def program(a, rows):
    doubled = a * 2
    logs = jnp.log(doubled - 4)

    def step(carry, row):
        total = carry + row
        return total, None

    last, _ = jax.lax.scan(step, a[0] * 0, rows)
    picked = jax.lax.cond(
        last[0] > 0,
        lambda x: toolkit.name(x + 1, "up"),
        lambda x: toolkit.name(x - 1, "down"),
        last,
    )
    return logs, picked


@pytest.fixture(scope="module")
def debugger():
    return toolkit.debug(program, jnp.arange(12.0).reshape(3, 4), jnp.ones((5, 4)))


@pytest.fixture
def page(debugger):
    return Page(debugger)


def value_of(array, **args):
    return Page(toolkit.debug(lambda x: x, array)).value(name="x", **args)


def test_a_debugger_in_a_cell_has_static_views(debugger):
    data, _ = debugger.widget(select="logs")._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in data
    for view in data["text/plain"], data["text/html"]:
        assert "logs = jnp.log(doubled - 4)" in view and "doubled:0" in view
        assert "This is a static view" in view and "anywidget" not in view
    assert set(debugger._repr_mimebundle_()[0]) == set(data)


def test_it_opens_where_it_is_told(debugger, page):
    assert page.open()["name"] == "logs:0"
    start = Page(debugger, select="total", iteration=3).open()
    assert (start["name"], start["iteration"]) == (debugger.graph.tensor("total").name, [3])
    with pytest.raises(toolkit.ToolkitError, match="Did you mean"):
        debugger.widget(select="totl")
    with pytest.raises(toolkit.ToolkitError, match="inside no loop"):
        debugger.widget(select="logs", iteration=3)


def test_the_list_filters_sorts_and_sends_only_a_window(page):
    assert not any("constant" in name for name in page.names()) and page.names(text="constant")
    assert page.names(count=2) == ["a:0", "rows:0"]
    assert page.names(text="LOG f32[3,4]") == ["logs:0"]
    assert page.names(sort="size", reverse=True, count=1) == ["rows:0"]
    assert page.names(around="logs", count=3)[1] == "logs:0"
    assert page.rows(around="a", text="log")["at"] is None
    assert page.scan() == 1 and page.names(bad=True) == ["logs:0"]


def test_the_list_opens_on_layers_and_variables():
    page = Page(toolkit.debug(*models.in_equinox(), models.X))
    rows = page.rows(count=7)["rows"]
    assert [(row["name"].removeprefix("Transformer/blocks/0/"), row["op"]) for row in rows] == [
        *(("model", "input"), ("x:0", "input"), ("attn/q:0", "Linear"), ("attn/q_1:0", "div")),
        *(("attn/k:0", "Linear"), ("attn/probs:0", "softmax"), ("attn/v:0", "Linear")),
    ]
    assert (rows[0]["type"], rows[0]["tensor"]) == ("38 arrays", None)
    assert page.rows(text="model/")["total"] == 38
    assert page.names(text="1 attention") == ["Transformer/blocks/1/attn:0"]
    assert page.rows(around="blocks/2/attn/probs")["at"] > 20
    assert not any("dot_general" in name for name in page.names(count=200))
    assert page.names(around="head/dot_general", count=200)[-3].endswith("head/dot_general:0")
    assert "Transformer/blocks/0/attn/q/dot_general:0" in page.names(count=200, every=True)


def test_health_covers_all_iterations_and_gives_reasons(page):
    numbers = [page.rows(text=name)["rows"][0]["number"] for name in ("logs", "total", "down")]
    logs, total, down = page.health(numbers=numbers)
    assert logs["counts"] == [2, 1, 0, 0, 9, 0]
    assert total["counts"] == [0, 0, 0, 0, 20, 0]
    assert "not taken" in down["reason"]


def test_a_node_comes_with_its_links_and_its_source(page):
    node = page.node(name="doubled")
    assert node["name"] == "doubled:0" and node["facts"].startswith("mul · f32[3,4] · forward")
    assert 'data-command="ni a:0"' in node["html"]
    lines = {text.strip(): (number, name) for number, text, name in node["source"]["lines"]}
    assert lines["doubled = a * 2"] == (node["source"]["line"], "doubled")
    assert lines["logs = jnp.log(doubled - 4)"][1] == "logs"
    assert lines["def program(a, rows):"][1] is None


def test_a_value_in_a_loop_has_a_slider(page):
    for wanted, inherited, at in (2, [], 2), (-1, [], 4), (-5, [], 0), (99, ["iteration"], 4):
        value = page.value(name="total", iteration=[wanted], inherited=inherited)
        assert [(loop["at"], loop["count"]) for loop in value["loops"]] == [(at, 5)]
        assert value["numbers"]["cells"] == [[str(at + 1)] * 4]


@pytest.mark.parametrize("number", [5, -6])
def test_an_iteration_that_the_loop_lacks_is_an_error(page, number):
    value = page.value(name="total", iteration=[number])
    assert f"There is no iteration {number}" in value["reason"] and "numbers" not in value


def test_the_test_of_a_while_loop_has_its_last_iteration():
    def count(x):
        return jax.lax.while_loop(lambda x: toolkit.name(x < 3, "going"), lambda x: x + 1, x)

    value = Page(toolkit.debug(count, jnp.zeros(()))).value(name="going", iteration=[3])
    assert (value["loops"][0]["count"], value["numbers"]["cells"]) == (4, [["False"]])


def test_labels_give_the_index_of_each_element_of_any_slice():
    array, random = np.arange(360).reshape(3, 4, 5, 6), np.random.default_rng(0)
    page = Page(toolkit.debug(lambda x: x, jnp.asarray(array)))
    parts = ["1", "-1", ":", "1:", "::2", "::-1", "-2::-2", "None"]
    for _ in range(40):
        words = list(random.choice(parts, random.integers(1, 4)))
        words.insert(random.integers(len(words) + 1), "...")
        text = ", ".join(words)
        value, sliced = page.value(name="x", slice=text), eval(f"array[{text}]")
        assert len(value["axes"]) == sliced.ndim
        position = tuple(random.integers(sliced.shape))
        index = np.unravel_index(sliced[position], array.shape)
        for axis, at in zip(value["axes"], position):
            label = axis["start"] + axis["step"] * at
            assert label == (0 if axis["axis"] is None else index[axis["axis"]]), text


def test_a_narrow_histogram_has_edges_that_differ():
    edges = value_of(jnp.linspace(1000, 1001, 50))["histogram"]["edges"]
    np.testing.assert_allclose(list(map(float, edges)), np.linspace(1000, 1001, 41), atol=0.01)


def test_a_slot_has_its_own_feeder_readers_and_gradient():
    def loss(a):
        x = toolkit.name(jnp.split(a, 2), "x")
        low = jnp.sin(x[0])
        high = jnp.cos(x[1])
        return (low * high).sum()

    debugger = toolkit.debug(jax.grad(loss), jnp.arange(4.0))
    page, tensor = Page(debugger), debugger.graph.tensor

    def links(name):
        return set(re.findall(r'data-command="ni ([^"]*)"', page.node(name=name)["html"]))

    assert {"split:1", "high", tensor("x:1").cotangent.name} <= links("x:1")
    assert not {"split:0", "low", tensor("x:0").cotangent.name} & links("x:1")
    assert "x:1" in links("split:1") and not {"x", "x:0"} & links("split:1")
    assert ("ni", "x:1") in [link.runs for link in debugger.command("lo split:1").links()]


def test_why_moves_one_view_to_the_step_it_names():
    debugger = toolkit.debug(train(STEP_FORMS["jitted"], -1, True)[1])
    debugger.add_tensor_filter("negative", lambda tensor, value: (value < 0).any())
    page, other = Page(debugger), Page(debugger)
    reply = page.command(line="why")
    assert reply["element"] == [1] and "data-command" in reply["html"]
    assert page.value(name="batch")["numbers"]["cells"] == [["1", "1", "1"]]  # Until it opens.
    assert page.open(epoch=reply["epoch"])["title"].startswith(f"Step {BAD} ")
    assert page.value(name="batch")["numbers"]["cells"] == [["1", "-1", "1"]]
    assert "batch:0" in page.command(line="lt -f negative")["html"]
    assert other.value(name="batch")["numbers"]["cells"] == [["1", "1", "1"]]
    assert debugger.recording.step == STEPS - 1
    assert page.open(epoch=page.start["epoch"])["title"] == page.start["title"]


def test_set_moves_one_view_to_the_edited_run():
    def f(x):
        doubled = x * 2
        return doubled

    page = Page(toolkit.debug(f, jnp.ones(2)))
    page.open(epoch=page.command(line="set x[0] 4")["epoch"])
    assert page.value(name="doubled")["numbers"]["cells"] == [["8", "2"]]
    page.open(epoch=page.start["epoch"])
    assert page.value(name="doubled")["numbers"]["cells"] == [["2", "2"]]


def test_why_says_that_it_saved_its_output_when_it_moves_to_an_earlier_step(tmp_path):
    page = Page(toolkit.debug(train(STEP_FORMS["jitted"], -1, True)[1]))
    html = page.command(line=f"why > '{tmp_path / 'why.txt'}'")["html"]
    assert "have moved to that earlier step" in html and "Saved this output to" in html
    assert "NaN" in (tmp_path / "why.txt").read_text(encoding="utf-8")


def test_a_diagnosis_opens_at_its_iterations_and_element():
    def nested(grid):
        def inner(total, x):
            return total + jnp.where(jnp.arange(40) == 2, 0, jnp.sqrt(x)).sum(), None

        return jax.lax.scan(lambda total, row: jax.lax.scan(inner, total, row), 0.0, grid)[0]

    found = toolkit.why(nested, jnp.ones((9, 5, 40)).at[..., 2].set(-1).at[7, 3, 33].set(-1))
    assert "in iteration 7,3:" in found.document.title
    page = Page(found)
    for place in page.start, page.command(line="why"):
        assert (place["iteration"], place["element"]) == ([7, 3], [33])
    assert page.value(name=found.tensor, iteration=[7, 3], element=[33])["bad"] == [0, 33]


def test_a_diagnosis_opens_at_its_shard():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "i")
    f = jax.jit(jax.shard_map(jnp.sqrt, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))
    found = toolkit.why(f, jnp.array([1.0, 1.0, 4.0, -1.0]))
    page = Page(found)
    place = {key: page.start[key] for key in ("name", "shard", "element")}
    value = page.value(**place)
    assert (value["numbers"]["cells"], value["bad"]) == ([["2", "NaN"]], [0, 1])
    assert ("pt", found.tensor, "--shard", "1") in [link.runs for link in found.document.links()]


def test_a_diagnosis_boxes_nothing_once_its_debugger_has_run_on():
    def loop():
        for x in -1.0, 1.0:
            yield jnp.log(jnp.full(2, x))

    debugger = toolkit.debug(loop())
    found = debugger.why()
    debugger.command("run")
    start = Page(found).start
    assert start["element"] is None and "diagnosis is of step 0" in start["problem"]


def test_a_value_in_a_shard_map_has_a_slider():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "i")
    local = lambda x: toolkit.name(x * 2, "twice")  # noqa: E731
    f = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))
    debugger = toolkit.debug(f, jnp.arange(4.0))
    name = next(node.name for node in debugger.graph.nodes if node.op == "mul")
    value = Page(debugger).value(name=name, shard=[1])
    assert value["loops"][0]["word"] == "shard" and value["numbers"]["cells"] == [["4", "6"]]


def test_what_cannot_be_shown_says_why(page):
    assert "not taken" in page.value(name="down")["reason"]
    assert "outside axis 0" in page.value(name="a", slice="7")["reason"]
    assert page.value(name="a", slice="[-1, ::2]")["numbers"]["cells"] == [["8", "10"]]


def test_a_higher_rank_opens_at_its_first_nan():
    array = jnp.zeros((2, 3, 4, 5)).at[0, 0, 0, 0].set(jnp.inf).at[1, 2, 3, 1].set(jnp.nan)
    value = value_of(array)
    assert (value["leading"], value["bad"]) == ([1, 2], [3, 1])
    assert value["numbers"]["cells"][3][1] == "NaN"
    assert value_of(array, leading=[0, 0])["numbers"]["cells"][0][0] == "inf"


def test_a_large_value_is_small_to_send_and_hides_no_nan():
    array = np.ones((1000, 700), np.float32)
    array[999, 3], array[0, 0], array[0, 699] = np.nan, -4, -np.inf
    value = value_of(jnp.asarray(array))
    heat = value["heat"]
    pixels = np.frombuffer(base64.b64decode(heat["pixels"]), np.uint8).reshape(heat["size"])
    assert (pixels[-1, 0], pixels[0, 0], pixels[0, -1], pixels[5, 5]) == (255, 0, 253, 158)
    counts = value["histogram"]["counts"]
    assert (counts[0], counts[-1], sum(counts)) == (1, array.size - 3, array.size - 2)
    assert len(json.dumps(value)) < 30_000


@pytest.mark.parametrize(
    ("make", "cells"),
    [
        (lambda: jnp.zeros((0, 3)), []),
        (lambda: jnp.zeros((2, 0, 3)), []),
        (lambda: jnp.float32(1.5), [["1.5"]]),
        (lambda: jnp.array([True, False]), [["True", "False"]]),
        (lambda: jnp.array([1 + 2j]), [["1+2j"]]),
        (lambda: jnp.array([0.5, jnp.nan], jnp.bfloat16), [["0.5", "NaN"]]),
        (lambda: jnp.array([2, jnp.nan], jnp.float8_e4m3fn), [["2", "NaN"]]),
        (lambda: jnp.array([-3], jnp.int4), [["-3"]]),
        (lambda: jnp.array([3e38, -3e38]), [["3e+38", "-3e+38"]]),
        (lambda: jnp.array([jnp.nan]), [["NaN"]]),
        (lambda: jax.random.key(7), [["0", "7"]]),
    ],
)
def test_every_kind_of_tensor_is_shown(make, cells):
    assert value_of(make())["numbers"]["cells"] == cells


def test_a_command_moves_the_selection(page):
    reply = page.command(line="pt total[1:] -n 2")
    assert (reply["name"], reply["slice"], reply["iteration"]) == ("total", "1:", [2])
    assert "name" not in page.command(line="help")
    blamed = page.command(line="why")
    assert blamed["name"] == "logs:0" and blamed["element"] in ([0, 0], [0, 1])
    assert page.value(name="logs", element=[0, 1])["bad"] == [0, 1]
    assert page.command(line="graph a -t logs")["focus"] == ["a", "logs"]
    assert page.complete(line="li -r doub") == {"words": ["doubled"], "head": "li -r "}


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_the_pane_draws_as_far_as_the_graph_command_says(depth):
    negate = lambda x: functools.reduce(lambda y, _: -y, range(8), x)  # noqa: E731
    page = Page(toolkit.debug(negate, jnp.ones(2)))
    reply = page.command(line=f"graph x -d {depth}")
    drawn = page.draw(focus=reply["focus"], radius=reply["radius"], reveal=reply["name"])
    assert len(drawn["boxes"]) == 1 + depth


def test_long_output_comes_a_page_at_a_time():
    page = Page(toolkit.debug(lambda *xs: xs, *[jnp.ones(1)] * 250))
    first = page.command(line="lt -a")
    assert first["length"] >= 250 and first["html"].count("<tr>") <= 101
    assert "xs/249:0" in page.page(output=first["output"], start=200)["html"]


def test_the_graph_command(debugger, tmp_path):
    document = debugger.command(f"graph doubled -d 1 -w {tmp_path / 'g.svg'}")
    assert [link.runs[1] for link in document.links()] == ["a", "doubled", "sub"]
    assert "doubled = mul(a:0, 2)  f32[3,4]" in str(document)
    assert "doubled" in (tmp_path / "g.svg").read_text(encoding="utf-8")
    assert "data:image/svg+xml" in document._repr_html_()
    with pytest.raises(toolkit.ToolkitError, match="No path"):
        debugger.command("graph logs --to rows")


def test_a_slot_is_drawn_selected_and_completed(tmp_path):
    def halves(a):
        with jax.named_scope("layer"):
            return toolkit.name(jnp.split(a, 2), "x")

    page = Page(toolkit.debug(halves, jnp.arange(4.0)))
    for line in "graph x:1", "graph a --to x:1", f"pt x:1 > {tmp_path / 'x.txt'}":
        assert page.node(name=page.command(line=line)["name"])["name"] == "layer/x:1"
    for line in "pt x:", "graph a --to x:":
        assert page.complete(line=line)["words"] == ["x:0", "x:1"]
    assert page.complete(line="ev `layer/x:1")["words"] == ["`layer/x:1`"]
    assert page.complete(line="pf a:")["words"] == ["a:0"]
    assert page.complete(line="pt absent:")["words"] == []


def test_grad_puts_the_gradient_in_the_value_pane():
    def loss(x):
        def step(carry, _):
            h = carry * 2
            return h, None

        last = jax.lax.scan(step, x, length=3)[0]
        return (last**2).sum()

    for fn in loss, jax.grad(loss):
        page = Page(toolkit.debug(fn, jnp.array([1.0, 2.0, 3.0])))
        reply = page.command(line="grad h[1:] -n 1")
        value = page.value(**{k: reply[k] for k in ("name", "slice", "iteration", "gradient")})
        assert value["numbers"]["cells"] == [["64", "96"]] and "Gradient of" in value["heading"]
        assert page.command(line="pt h")["gradient"] is None
    page = Page(toolkit.debug(loss, jnp.array([1.0, 2.0, 3.0])))
    of = page.command(line="grad x --of last[2]")["gradient"]
    assert page.value(name="x", gradient=of)["numbers"]["cells"] == [["0", "0", "8"]]


@pytest.mark.parametrize(("middle", "spread"), [(1000, 1e-3), (-1000, 1e-3), (1e-20, 1e-26)])
def test_close_numbers_show_the_digits_that_differ(middle, spread):
    array = np.linspace(middle - spread, middle + spread, 5).astype(np.float32)
    value = value_of(jnp.asarray(array))
    shown = np.array(value["numbers"]["cells"][0], float)
    assert len(set(shown)) == 5 and np.abs(shown - array).max() < spread / 2
    assert float(value["statistics"]["min"]) < float(value["statistics"]["max"])
    assert len(set(base64.b64decode(value["heat"]["pixels"]))) == 5
    assert len(set(value["heat"]["ends"])) == 2


def test_a_rounded_number_does_not_pass_for_a_whole_one():
    cells = lambda *x: value_of(jnp.array(x))["numbers"]["cells"][0]  # noqa: E731
    assert cells(1000.001, 0.1, 5.0, 0.9999999) == ["1000.0", "0.1", "5", "1.0000"]
    assert cells(1000.001) == ["1000.001"]
