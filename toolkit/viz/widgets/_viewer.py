"""The graph viewer's side in the kernel. It is a widget by itself, and a pane of the debugger's."""

from __future__ import annotations

import base64
import copy
from collections.abc import Mapping

from ..._display import picture_views
from ...errors import LayoutError
from .. import _labels
from .._layout import lay_out
from .._outline import Group
from .._scene import Scene
from ._widget import STATIC_NOTE, WEB, Handler, Reply, Widget

SCRIPTS = WEB / "shell.js", WEB / "canvas.js", WEB / "graph.js"
_MOST_MATCHES = 30


class Viewer:
    """Answers the page's requests about one scene."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self._version = 0  # Ids mean something only within one version of the scene.
        self._svg: str | None = None

    def fork(self) -> Viewer:
        return Viewer(self.scene)  # `draw` changes only copies of it.

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "draw": Handler(self.draw, "graph"),
            "export": Handler(self.export, "graph"),
            "search": Handler(self.search, "quick"),
        }

    def draw(
        self,
        version: int | None = None,
        toggle: str | None = None,
        focus: list[str] | None = None,
        radius: int | None = None,
        color: str | None = None,
        reveal: str | None = None,
        selected: str | None = None,
    ) -> Reply:
        """Change the scene. The drawing is left out if the page's `version` is still good."""
        scene, anchor = copy.copy(self.scene), None  # A failure leaves things as they were.
        if toggle and version == self._version:
            anchor = _groups(scene)[toggle]
            scene.toggle(anchor)
        if radius is not None:
            scene.radius = radius
        if focus is not None:
            scene.look_at(list(map(scene.graph.node, focus)))
        if color:
            scene.paint(color)
        if reveal:
            scene.reveal(scene.graph.node(reveal))
        if color or scene.view is not self.scene.view:
            svg = _to_svg(scene) if self._svg else None
            self.scene, self._svg, self._version = scene, svg, self._version + 1
        node = scene.graph.node(name) if (name := reveal or selected) else None
        box = scene.view.showing(node)
        reply: Reply = {
            "version": self._version,
            "selected": box and box.id,
            "about": node and " · ".join(_labels.about(node, scene.sources)),
            "anchor": next((id for id, g in _groups(scene).items() if g is anchor), None),
        }
        return reply if version == self._version else reply | self._drawing()

    def _drawing(self) -> Reply:
        scene, view = self.scene, self.scene.view
        try:
            self._svg = self._svg or _to_svg(scene)
        except LayoutError as error:
            return {"version": None, "text": f"{error}\n\n{scene}"}
        boxes = {
            box.id: {
                "name": box.node and box.node.name,
                "opens": isinstance(box.part, Group),
                "within": box.within.id,
                "words": ", ".join(_labels.tooltip(box)),
                "hue": tint.hue,
                "strength": tint.strength,
            }
            for box, tint in scene.tints().items()
        }
        stubs = {
            stub.id: {
                "name": stub.tensors[0].name,
                "sources": sorted({b.id for t in stub.tensors if (b := view.showing(t.node))}),
            }
            for stub in view.stubs
        }
        return {
            "svg": self._svg,
            "boxes": boxes,
            "stubs": stubs,
            "focus": [node.name for node in scene.focus],
            "color": scene.color,
            "colors": list(scene.painters),
            "summary": scene.summary(),
        }

    def search(self, text: str) -> Reply:
        """The best names that have all the words of `text`, and how many `more` there are."""
        found = self.scene.index.search(text)
        return {"names": found[:_MOST_MATCHES], "more": max(len(found) - _MOST_MATCHES, 0)}

    def export(self, format: str) -> str:
        return base64.b64encode(self.scene.export(format)).decode()

    def static(self) -> dict[str, str]:
        text = f"{self.scene.graph!r}\n{self.scene}"
        dot = self.scene.to_graphviz()
        dot.attr(label=STATIC_NOTE, fontsize="8", size="10,14")
        try:
            svg = _inline(lay_out(dot.source))
        except LayoutError as error:
            return {"text/plain": f"{text}\n{error}"}
        return {"text/plain": text, **picture_views(svg, self.scene.summary())}

    def close(self) -> None:
        """The graph is all that it holds."""


class ViewerWidget(Widget):
    """A page holds one style sheet for each class, so the viewer's would replace the debugger's."""


def viewer_widget(scene: Scene) -> Widget:
    return ViewerWidget(Viewer(scene), (*SCRIPTS, WEB / "viewer.js"))


def _to_svg(scene: Scene) -> str:
    return _inline(scene.export("svg"))


def _inline(document: bytes) -> str:
    return "<svg" + document.decode().partition("<svg")[2]


def _groups(scene: Scene) -> dict[str, Group]:
    closed = {box.id: box.part for box in scene.view.boxes if isinstance(box.part, Group)}
    return closed | {cluster.id: cluster.group for cluster in scene.view.clusters}
