"""What both widgets share: answering the page off the kernel's thread, and being closed."""

from __future__ import annotations

import concurrent.futures
import contextvars
import html
import pathlib
import re
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict

import anywidget
import traitlets
from IPython.display import display

from ... import _progress
from ..._cache import Cache
from ..._display import Document, to_html
from ...errors import ToolkitError
from .. import _cells

WEB = pathlib.Path(__file__).parent.with_name("web")
STATIC_NOTE = "This is a static view. Run the cell for the interactive one."
_NO_ANYWIDGET = (
    "This Jupyter cannot load the interactive view. Run `pip install anywidget` where its server "
    "runs, and reload the page."
)
MOST_VIEWS = 8  # A page that crashes or loses its connection never says that its views have left.
_DROPPED = "This view was idle while newer ones were opened, so it was closed. Run the cell again."
_REPORT_SECONDS = 0.15

Reply = dict[str, object]  # It goes to the page as JSON.


class Handler(NamedTuple):
    """Answers one kind of request. Each lane is a thread, which answers its own in order."""

    answer: Callable[..., object]
    lane: str
    newest_only: bool = True  # A request cancels its view's earlier ones of that kind.
    yields: bool = False  # It stops for any other request of its view in its lane.


class _Request(TypedDict):
    """A message from the page. "close", "cancel" and "leave" need only a kind and a view."""

    kind: str
    view: str
    id: str
    args: dict[str, object]
    known: NotRequired[bool]  # The view has had answers, so it relies on its state in the kernel.


class _Job(NamedTuple):
    view: str
    kind: str
    stopped: threading.Event


class Backend(Protocol):
    """The state behind a widget, such as what is selected and which boxes are open."""

    def fork(self) -> Backend:
        """The state for one more view. A page may show a widget twice, and use each differently."""

    def handlers(self) -> Mapping[str, Handler]: ...

    def static(self) -> dict[str, str]: ...

    def close(self) -> None: ...


def bundle(*files: pathlib.Path) -> str:
    """Files joined into one. The page gets a single module, so imports between them are dropped."""
    texts = (file.read_text(encoding="utf-8") for file in files)
    return re.sub(r"(?m)^import .*\n", "", "\n".join(texts))


def _show_spare(view: str) -> None:
    """Put a hidden copy of the static view before the widget, for when that cannot be loaded.

    JupyterLab then shows an error, and not the widget's other MIME types. CSS puts the copy in
    the error's place, and gives the advice only when it is anywidget that the page lacks.
    """
    parts = {"tk-spare": view, "tk-advice": html.escape(_NO_ANYWIDGET)}
    hidden = "".join(f'<div class="{x}" style="display: none">{parts[x]}</div>' for x in parts)
    display({"text/html": f"<style>{bundle(WEB / 'spare.css')}</style>{hidden}"}, raw=True)


class Widget(anywidget.AnyWidget):
    """The page asks it for what is in view, so there is little state to sync or to save."""

    static = traitlets.Unicode().tag(sync=True)  # HTML for a page with no kernel to ask.

    # Declared here because anywidget would otherwise make a new class for them in each instance.
    _esm = traitlets.Unicode().tag(sync=True)
    _css = traitlets.Unicode().tag(sync=True)

    def __init__(self, backend: Backend, scripts: Sequence[pathlib.Path], css: str = "") -> None:
        self.backend: Backend | None = backend
        self._lanes: dict[str, concurrent.futures.ThreadPoolExecutor] = {}
        self._views = Cache[str, Backend](MOST_VIEWS)
        self._running: dict[str, _Job] = {}
        styles = [s.with_suffix(".css") for s in scripts if s.with_suffix(".css").exists()]
        super().__init__(_esm=bundle(*scripts), _css=css + bundle(*styles))
        self.on_msg(self._on_request)
        _cells.adopt(self)

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.backend is None:
            return {"text/plain": "This widget was closed."}, {}
        _cells.shown(self)
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        with _progress.shown():
            static = self.backend.static()
        text = f"<pre>{html.escape(static['text/plain'])}</pre>"
        self.static = static.get("text/html") or text
        if _cells.in_jupyterlab():
            _show_spare(self.static)
        return data | static, metadata

    _ipython_display_ = None  # That of ipywidgets 7 would leave the static views out.

    def close(self) -> None:
        """Stop its work, take it off the page, and let go of its tensors."""
        if (backend := getattr(self, "backend", None)) is not None:
            self.backend = None
            for view in list(self._views):
                self._leave(view)
            for lane in self._lanes.values():
                lane.shutdown(wait=False, cancel_futures=True)
            _cells.forget(self)
            backend.close()
            self.layout.close()
        super().close()

    def _stop(self, view: str, which: Callable[[str], bool] = lambda kind: True) -> None:
        for job in list(self._running.values()):
            if job.view == view and which(job.kind):
                job.stopped.set()

    def _leave(self, view: str) -> None:
        self._stop(view)
        self._views.discard(view)

    def _on_request(self, _widget: object, request: _Request, _buffers: object) -> None:
        kind, view = request["kind"], request["view"]
        if kind == "close" or self.backend is None:
            return self.close()
        if kind == "ping":
            return self.send({"id": request["id"]})
        if kind == "cancel":
            only = request.get("args", {}).get("only")
            return self._stop(view, lambda other: only in (None, other))
        if kind == "leave":
            return self._leave(view)
        if (backend := self._views.use(view)) is None:
            if request.get("known"):
                return self.send({"id": request["id"], "error": _DROPPED})
            backend = self._views.put(view, self.backend.fork())
            for dropped in {job.view for job in list(self._running.values())} - self._views.keys():
                self._stop(dropped)
        handlers = backend.handlers()
        handler = handlers[kind]
        self._stop(view, lambda other: other == kind and handler.newest_only)
        self._stop(view, lambda k: handlers[k].yields and handlers[k].lane == handler.lane)
        self._running[request["id"]] = _Job(view, kind, threading.Event())
        if handler.lane not in self._lanes:
            self._lanes[handler.lane] = concurrent.futures.ThreadPoolExecutor(1, "toolkit-widget")
        context = contextvars.copy_context()  # ipykernel 7.0 can send only from the request's own.
        self._lanes[handler.lane].submit(context.run, self._answer, handler, request)

    def _answer(self, handler: Handler, request: _Request) -> None:
        stopped, reported = self._running[request["id"]].stopped, time.monotonic()

        def watch(what: str, done: int, total: int) -> None:
            nonlocal reported
            if stopped.is_set():
                raise _progress.Cancelled
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                self.send({"id": request["id"], "progress": [what, done, total]})

        def show(document: Document) -> None:
            self.send({"id": request["id"], "preview": to_html(document)})

        reply: Reply = {"cancelled": True}
        try:
            with _progress.watching(watch, _progress.paced(show)):
                _progress.report("Starting")
                reply = {"result": handler.answer(**request["args"])}
        except _progress.Cancelled:
            pass
        except ToolkitError as error:
            reply = {"error": str(error)}
        except Exception:  # No cell is running, so the page is the only place to show it.
            reply = {"error": traceback.format_exc()}
        finally:
            del self._running[request["id"]]
            self.send({"id": request["id"], **reply})
