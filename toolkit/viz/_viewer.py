"""The graph viewer's side in the kernel. It is a widget by itself, and a pane of the debugger's."""

from __future__ import annotations

import base64
import copy
from collections.abc import Mapping
from typing import Any

from ..errors import LayoutError
from . import _labels
from ._layout import lay_out
from ._outline import Group, is_literal
from ._picture import Picture
from ._widget import STATIC_NOTE, WEB, Handler, Widget

SCRIPTS = WEB / "shell.js", WEB / "canvas.js", WEB / "graph.js"
_MOST_MATCHES = 30


class Viewer:
    """Answers the page's requests about one picture."""

    def __init__(self, picture: Picture) -> None:
        self.picture = picture
        self._version = 0  # Ids mean something only within one version of the picture.
        self._svg: str | None = None

    def fork(self) -> Viewer:
        return Viewer(self.picture)  # `draw` changes only copies of it.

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
        color: str | None = None,
        reveal: str | None = None,
        selected: str | None = None,
    ) -> dict[str, Any]:
        """Change the picture. The drawing is left out if the page's `version` is still good."""
        picture, anchor = copy.copy(self.picture), None  # A failure leaves things as they were.
        if toggle and version == self._version:
            anchor = _groups(picture)[toggle]
            picture.toggle(anchor)
        if focus is not None:
            picture.look_at(list(map(picture.graph.node, focus)))
        if color:
            picture.paint(color)
        if reveal:
            picture.reveal(picture.graph.node(reveal))
        if color or picture.view is not self.picture.view:
            svg = _to_svg(picture) if self._svg else None
            self.picture, self._svg, self._version = picture, svg, self._version + 1
        node = picture.graph.node(name) if (name := reveal or selected) else None
        box = picture.view.showing(node)
        reply = {
            "version": self._version,
            "selected": box and box.id,
            "about": node and " · ".join(_labels.about(node, picture.sources)),
            "anchor": next((id for id, g in _groups(picture).items() if g is anchor), None),
        }
        return reply if version == self._version else reply | self._drawing()

    def _drawing(self) -> dict[str, Any]:
        picture, view = self.picture, self.picture.view
        try:
            self._svg = self._svg or _to_svg(picture)
        except LayoutError as error:
            return {"version": None, "text": f"{error}\n\n{picture}"}
        boxes = {
            box.id: {
                "name": box.node and box.node.name,
                "opens": isinstance(box.part, Group),
                "within": box.within.id,
                "words": ", ".join(_labels.tooltip(box)),
                "hue": tint.hue,
                "strength": tint.strength,
            }
            for box, tint in picture.tints().items()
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
            "focus": [node.name for node in picture.focus],
            "color": picture.color,
            "colors": list(picture.painters),
            "summary": picture.summary(),
        }

    def search(self, text: str) -> list[str]:
        """Names with `text` in them. Those that end in it come first, and derivative code last."""
        text = text.strip().casefold()
        nodes = (node for node in self.picture.graph.nodes if not is_literal(node))
        found = [node for node in nodes if text in node.name.casefold()]
        found.sort(
            key=lambda n: (n.phase == "backward", not f"/{n.name}".casefold().endswith(f"/{text}"))
        )
        return [node.name for node in found[:_MOST_MATCHES]]

    def export(self, format: str) -> str:
        return base64.b64encode(self.picture.export(format)).decode()

    def static(self) -> dict[str, str]:
        text = f"{self.picture.graph!r}\n{self.picture}"
        dot = self.picture.to_graphviz()
        dot.attr(label=STATIC_NOTE.replace(" in a ", "\\nin a "), fontsize="8", size="10,14")
        try:
            return {"text/plain": text, "image/svg+xml": _inline(lay_out(dot.source))}
        except LayoutError as error:
            return {"text/plain": f"{text}\n{error}"}

    def close(self) -> None:
        """The graph is all that it holds."""


def widget(picture: Picture) -> Widget:
    return Widget(Viewer(picture), (*SCRIPTS, WEB / "viewer.js"))


def _to_svg(picture: Picture) -> str:
    return _inline(picture.export("svg"))


def _inline(document: bytes) -> str:
    return "<svg" + document.decode().partition("<svg")[2]


def _groups(picture: Picture) -> dict[str, Group]:
    closed = {box.id: box.part for box in picture.view.boxes if isinstance(box.part, Group)}
    return closed | {cluster.id: cluster.group for cluster in picture.view.clusters}
