"""DOT, layout, colours and files."""

import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import graphviz
import hypothesis
import jax.numpy as jnp
import PIL.Image
import pytest
from hypothesis import strategies as st

import toolkit
from tests.viz.programs import by_hand, control_flow, training_step
from toolkit import _progress
from toolkit.errors import LayoutError
from toolkit.viz import _labels, _layout
from toolkit.viz._with_values import picture_of

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = [
    "<script>alert(1)</script>",
    'say "hi" \\',
    "a:b:n",
    "\\N\\G\\l\\n",
    "&amp; &#60; & ;",
    "<b>",
    "名前 שם é",
    "-->]]>{|}",
    "line\nbreak\0\ud800",
    " ",
]


def drawn(graph, **options):
    return ElementTree.fromstring(graph.to_graphviz(**options).pipe("svg"))


def words(svg):
    return [text.text for text in svg.iter(f"{SVG}text")]


def notes(graph, **options):
    tints = picture_of(graph, **options).tints()
    return {_labels.title(box): tint.note for box, tint in tints.items() if tint.note}


def test_edges_show_types_and_slots():
    dot = control_flow().to_graphviz()
    assert isinstance(dot, graphviz.Digraph)
    shown = {word.strip() for word in words(drawn(control_flow()))}
    assert {"f32[4,4]", ":0 f32[4]", ":1 f32[5]", "h", "tanh"} <= shown


def test_it_draws_in_a_notebook_with_no_dot_program(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "<svg" in training_step().to_graphviz()._repr_mimebundle_()["image/svg+xml"]


def test_names_stay_text():
    rows = [(f"{name}/{name}{i}", [], {}) for name in map(_no_slash, HOSTILE) for i in range(2)]
    svg = drawn(by_hand([*rows, ("x" * 50_000, [0], {})]))
    assert not list(svg.iter(f"{SVG}script"))
    for name in map(_no_slash, HOSTILE[:-1]):
        assert {_labels.short(name), _labels.short(f"{name}0")} <= set(words(svg))
    assert '"hi"' in "".join(
        link.attrib.get("{http://www.w3.org/1999/xlink}title", "") for link in svg.iter()
    )


def _no_slash(name):
    return name.replace("/", "")


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.lists(st.text('\\"<>&;#/ :\nNa'), min_size=15, max_size=20, unique=True))
def test_any_names_give_valid_svg(names):
    graph = by_hand([(name, [i - 1] if i else [], {}) for i, name in enumerate(names)])
    boxes = [g for g in drawn(graph).iter(f"{SVG}g") if g.get("class") == "node box"]
    assert len(boxes) == len(picture_of(graph).view.boxes)


def test_pending_and_backward_nodes_differ_in_more_than_colour():
    fields = [{}, {"pending": True}, {"phase": "backward"}]
    dot = by_hand([(f"n{i}", [], f) for i, f in enumerate(fields)]).to_graphviz()
    done, pending, backward = json.loads(dot.pipe("json"))["objects"]
    assert [box["style"] for box in (done, pending, backward)] == [
        "filled,rounded",
        "filled,rounded,dashed",
        "filled",
    ]
    assert "∂" in backward["label"] and "∂" not in done["label"]


def test_devices_and_transfers_are_shown():
    devices = "cpu:0", "cpu:0", "cpu:1"
    graph = by_hand([(f"n{i}", [i - 1] if i else [], {"device": d}) for i, d in enumerate(devices)])
    assert notes(graph) == {"n0": "cpu:0", "n1": "cpu:0", "n2": "cpu:1"}
    assert graph.to_graphviz().source.count("cpu:0 → cpu:1") == 1


def test_cost_is_summed_by_box_and_a_loop_counts_once():
    graph = by_hand([("a/x", [], {}), ("a/y", [0], {}), ("z", [1], {})])
    assert notes(graph, cost={"a/x": 1, graph.node("y"): 2, "z": 1}, max_boxes=2) == {
        "a": "75.0%",
        "z": "25.0%",
    }
    cost = {"tanh": 30, "scan": 30, "sin": 10}
    shares = notes(control_flow(), cost=lambda node: cost.get(node.op, 0))
    assert shares == {"h": "75.0%", "sin": "25.0%"}


def test_health_is_coloured_on_request():
    def f(x):
        huge = 1 / x
        broken = huge * x
        return broken

    graph = toolkit.debug(f, jnp.zeros(2)).graph
    assert notes(graph) == {}
    assert notes(graph, color="health") == {"huge": "inf", "broken": "NaN"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_boxes": 0}, "max_boxes is a whole number"),
        ({"radius": 1.5}, "radius is a whole number"),
        ({"focus": "hh"}, "Did you mean"),
        ({"focus": ["x", "w", "h"]}, "one name or two"),
        ({"focus": 3}, "takes names"),
        ({"open": "nowhere"}, "no node named"),
        ({"color": "health"}, "a graph that has run"),
        ({"cost": 3}, "a mapping"),
        ({"cost": {"h": -1}}, "0 or more"),
        ({"cost": {"h": "dear"}}, "has 'dear'"),
    ],
)
def test_bad_options_get_clear_errors(options, message):
    with pytest.raises(toolkit.ToolkitError, match=message):
        control_flow().to_graphviz(**options)


def test_a_drawing_is_saved_by_its_suffix(tmp_path):
    graph = control_flow()
    for name in "g.svg", "g.PNG", "g.dot", "g.pdf":
        graph.draw(tmp_path / name)
    assert "tanh" in words(ElementTree.parse(tmp_path / "g.svg"))
    assert min(PIL.Image.open(io.BytesIO((tmp_path / "g.PNG").read_bytes())).size) > 500
    assert (tmp_path / "g.dot").read_text(encoding="utf-8") == graph.to_graphviz().source
    assert (tmp_path / "g.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(toolkit.ToolkitError, match="svg, png, pdf, dot"):
        graph.draw(tmp_path / "g.jpg")
    with pytest.raises(toolkit.ToolkitError, match="Cannot write"):
        graph.draw(tmp_path / "absent" / "g.dot")


@pytest.fixture
def stuck(monkeypatch):
    """Layout that never ends. It gives the processes that were started."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(_layout, "_SCRIPT", "import time; time.sleep(600)")
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    return started


def test_layout_is_timed_out(stuck, tmp_path):
    with pytest.raises(LayoutError, match=r"stopped after 0\.2 s"):
        control_flow().draw(tmp_path / "g.svg", timeout=0.2)
    assert stuck[0].poll() is not None and not list(tmp_path.iterdir())


def test_layout_is_interrupted(stuck):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), _progress.watching(interrupt):
        control_flow().to_graphviz().pipe("svg")
    assert stuck[0].wait(60) != 0


def test_the_dot_program_is_used_without_pygraphviz(monkeypatch, tmp_path):
    (program := tmp_path / "dot").write_text('#!/bin/sh\necho "drawn with $1"\n')
    program.chmod(0o755)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert control_flow().to_graphviz().pipe("png") == b"drawn with -Tpng\n"


def test_with_no_graphviz_there_is_the_tree_and_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", "")
    widget = control_flow().widget()
    for text in widget._repr_mimebundle_()[0]["text/plain"], widget.backend.draw()["text"]:
        assert "  h = tanh(" in text and "pip install" in text
    widget.close()
