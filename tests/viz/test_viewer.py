"""The viewer's side in the kernel, and the life of a widget."""

import contextvars
import gc
import queue
import subprocess
import sys
import threading
import types
import weakref

import jax.numpy as jnp
import pytest
from IPython.core.interactiveshell import InteractiveShell

import toolkit
from tests.display.images import drawings_in
from tests.graph import models
from tests.viz.programs import control_flow, training_step
from toolkit import _progress, viz
from toolkit.errors import LayoutError, UsageError
from toolkit.viz import _cells, _labels, _scene, picture_of
from toolkit.viz.widgets import Handler, Widget
from toolkit.viz.widgets._widget import MOST_VIEWS

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(autouse=True)
def closed_afterwards():
    yield
    viz.close_widgets()


def test_a_graph_in_a_cell_is_a_widget_a_picture_and_text():
    viz.close_widgets()  # Those of earlier tests.
    data, _ = control_flow()._repr_mimebundle_()
    [widget] = _cells._open  # Its state may be saved, and shown where there is no kernel.
    assert widget.get_state()["static"] == data["text/html"]
    assert set(data) == {WIDGET, "image/svg+xml", "text/html", "text/plain"}
    assert drawings_in(data["text/html"]) == data["image/svg+xml"]
    assert "This is a static view" in data["image/svg+xml"]
    assert "h = tanh(" in data["text/plain"]


def test_a_drawing_is_sent_only_when_it_has_changed():
    viewer = training_step().widget().backend
    first = viewer.draw()
    again = viewer.draw(first["version"], reveal="x")
    assert "svg" not in again and first["boxes"][again["selected"]]["name"] == "x"
    head = next(id for id, box in first["boxes"].items() if box["words"].startswith("Model/head"))
    opened = viewer.draw(first["version"], toggle=head)
    assert len(opened["boxes"]) == len(first["boxes"]) + 2
    stale = viewer.draw(first["version"], toggle=head)  # Its ids mean other things now.
    assert stale["boxes"] == opened["boxes"]
    assert viewer.draw(opened["version"], toggle=opened["anchor"])["boxes"] == first["boxes"]


def test_a_failed_layout_leaves_the_picture_as_it_was(monkeypatch):
    def fail(*_):
        raise LayoutError("too slow")

    viewer = control_flow().widget().backend
    first = viewer.draw()
    monkeypatch.setattr(_scene, "lay_out", fail)
    with pytest.raises(LayoutError):
        viewer.draw(first["version"], focus=["h"])
    assert viewer.draw() == first


def test_search_puts_the_forward_node_of_that_name_first():
    found = training_step().widget().backend.search(" block_2/dense_0/DOT_general")["names"]
    assert found[0] == "Model/Block_2/Dense_0/dot_general"
    assert all(name.startswith("gradients/") for name in found[1:]) and found[1:]


def test_search_takes_several_words_and_counts_what_it_leaves_out():
    search = toolkit.trace(*models.in_equinox(), models.X).widget().backend.search
    assert search("block 1 softmax")["names"][0] == "Transformer/blocks/1/attn/probs"
    assert search("attention 2")["names"][0] == "Transformer/blocks/2/attn"
    assert search("block 4") == search(" ") == {"names": [], "more": 0}
    found = search("blocks")
    assert len(found["names"]) == 30 and found["more"] > 100
    assert search("blocks/0/up/bias")["more"] == 0


@pytest.mark.parametrize("make", [training_step, control_flow])
def test_search_finds_every_word_that_is_drawn(make):
    picture = picture_of(make())
    texts = [_labels.title(box) for box in picture.view.boxes]
    texts += [cluster.group.label for cluster in picture.view.clusters]
    texts += [tensor.type for edge in picture.view.edges for tensor in edge.tensors]
    words = {word for text in texts for word in text.split() if not {"…", _labels.TIMES} & {*word}}
    assert len(words) > 15
    assert [word for word in words if not picture.index.search(word)] == []


class Page:
    """Stands where the browser does."""

    def __init__(self, **handlers):
        backend = types.SimpleNamespace(handlers=lambda: handlers, close=lambda: None)
        backend.fork = lambda: backend
        self.widget, self.replies = Widget(backend, ()), queue.Queue()
        self.widget.send = self.replies.put

    def ask(self, id, kind, view="first", known=False, **args):
        request = {"id": id, "view": view, "kind": kind, "args": args, "known": known}
        self.widget._handle_custom_msg(request, [])

    def reply(self, progress=False):
        while ("progress" in (message := self.replies.get(timeout=60))) != progress:
            pass
        return message


def endless():
    while not threading.Event().wait(0.01):
        _progress.report("Pondering", 1, 2)


def test_long_work_reports_leaves_other_lanes_free_and_is_cancelled():
    page = Page(slow=Handler(endless, "a"), quick=Handler(lambda x: x + 1, "b"))
    page.ask("1", "slow")
    while page.reply(progress=True)["progress"] != ["Pondering", 1, 2]:
        pass
    page.ask("2", "quick", x=1)
    assert page.reply() == {"id": "2", "result": 2}
    page.ask("3", "cancel")
    assert page.reply() == {"id": "1", "cancelled": True}


def test_a_view_cancels_only_its_own_work():
    go = threading.Event()
    page = Page(slow=Handler(lambda: go.wait(60) and _progress.report("Done"), "a"))
    page.ask("1", "slow", view="first")
    page.ask("2", "slow", view="second")
    page.ask("3", "slow", view="third")
    page.ask("4", "cancel", view="second")
    page.ask("5", "leave", view="third")
    go.set()
    assert [page.reply().get("cancelled") for _ in range(3)] == [None, True, True]
    assert list(page.widget._views) == ["first", "second"]


def test_views_that_never_leave_are_dropped_with_their_work():
    page = Page(slow=Handler(endless, "a"), quick=Handler(lambda: 1, "b"))
    page.ask("lost", "slow", view="reloaded")
    replies = []
    for number in range(2 * MOST_VIEWS):
        for view in "in use", str(number):
            page.ask(f"{view} {number}", "quick", view=view, known=view == "in use" and number > 0)
            while (reply := page.reply())["id"] == "lost":
                replies.append(reply)
            assert reply["result"] == 1
    assert (replies or [page.reply()]) == [{"id": "lost", "cancelled": True}]
    assert len(page.widget._views) == MOST_VIEWS
    page.ask("late", "quick", view="reloaded", known=True)
    assert "Run the cell again" in page.reply()["error"]


def test_each_view_of_a_graph_has_its_own_picture():
    backend = control_flow().widget().backend
    first, second = backend.fork(), backend.fork()
    whole = first.export("dot")
    second.draw(focus=["h"])
    assert first.export("dot") == whole != second.export("dot")
    assert first.draw()["focus"] == []


def test_a_reply_is_sent_from_the_context_of_its_request():
    parent = contextvars.ContextVar("parent")  # As in ipykernel 7.0, which gives it no default.
    parent.set("request")
    page = Page(quick=Handler(lambda: None, "a"))
    page.widget.send = lambda _: page.replies.put(parent.get("lost"))
    page.ask("1", "quick")
    assert page.reply() == "request"


def test_background_work_yields_and_errors_reach_the_page():
    def wrong():
        raise UsageError("Try again.")

    page = Page(slow=Handler(endless, "a", yields=True), wrong=Handler(wrong, "a"))
    page.ask("1", "slow")
    page.ask("2", "wrong")
    assert page.reply() == {"id": "1", "cancelled": True}
    assert page.reply() == {"id": "2", "error": "Try again."}


@pytest.fixture
def shell(monkeypatch, tmp_path):
    shell = InteractiveShell(ipython_dir=str(tmp_path), user_module=types.ModuleType("cells"))
    monkeypatch.setattr(_cells, "_shell", lambda: shell)
    shell.user_ns.update(toolkit=toolkit, jnp=jnp)
    return shell


def test_running_or_deleting_a_cell_closes_its_widgets(shell):
    def run(cell, code, **metadata):
        shell.parent_header = {"metadata": {"cellId": cell, **metadata}}
        shell.run_cell(code).raise_error()
        return shell.user_ns["w"]

    hooks = list(shell.events.callbacks["pre_run_cell"])
    code = "w = toolkit.debug(jnp.sin, jnp.ones(2)).widget()"
    first, other = run("a", code), run("b", code)
    held = weakref.ref(first.backend._debugger)
    second = run("a", code)
    gc.collect()
    assert held() is None and first.comm is None
    assert other.backend and second.backend
    run("c", "pass", deletedCells=["b"])
    assert other.backend is None and second.backend
    viz.close_widgets()
    assert second.backend is None and shell.events.callbacks["pre_run_cell"] == hooks


def test_with_no_kernel_showing_again_and_again_holds_one_widget():
    for _ in range(3):
        toolkit.debug(jnp.sin, jnp.ones(2))._repr_mimebundle_()
    assert len(_cells._open) == 1


def test_a_diagnosis_is_a_widget_that_lets_go_when_closed():
    diagnosis = toolkit.why(jnp.log, -jnp.ones(2))
    diagnosis._repr_mimebundle_()
    [widget], held = _cells._open, weakref.ref(diagnosis.debugger)
    assert "NaN" in widget.backend.handlers()["preface"].answer()
    assert widget.backend.open()["name"] == diagnosis.tensor
    del diagnosis
    viz.close_widgets()
    gc.collect()
    assert held() is None


def test_drawing_needs_no_notebook():
    code = (
        "import sys, toolkit; toolkit.trace(abs, 1.0).to_graphviz(); toolkit.viz.close_widgets();"
        "print({'IPython', 'anywidget', 'ipywidgets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
