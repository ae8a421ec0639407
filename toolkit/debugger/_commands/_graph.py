"""`graph`: a drawing of the nodes round one, or between two."""

from __future__ import annotations

import contextlib
import dataclasses

from ..._display import Document, Link, Row, Text, image
from ...errors import LayoutError
from ...viz import Picture
from .._base import BaseDebugger
from .._links import exact
from ._parsing import Argument, Option, command, count


@dataclasses.dataclass(frozen=True, repr=False)
class Drawing(Document):
    """A tree of names as text, and in a cell the picture in `data`."""

    def _repr_html_(self) -> str:
        with contextlib.suppress(LayoutError):
            return image(self.data.export("svg").decode(), self.title)
        return super()._repr_html_()


@command(
    "graph",
    Argument("name", "The node in the middle. Without one, the whole graph.", required=False),
    Option("-d", "--depth", "How many steps away to go.", "N", count, 2),
    Option("-t", "--to", "Draw the paths to this node instead.", "NAME"),
    Option("-w", "--write_path", "Save the drawing as .svg, .png, .pdf or .dot.", "PATH"),
)
def graph(
    debugger: BaseDebugger, name: str | None, depth: int, to: str | None, write_path: str | None
) -> Document:
    """Draw the graph round a node, or between two."""
    focus = [word for word in (name, to) if word]
    picture = Picture(debugger.graph, debugger.sources, focus=focus, radius=depth)
    rows = [
        Row(Link(title, ("ni", exact(node))) if node else title, rest, depth=level)
        for level, node, title, rest in picture.lines()
    ]
    if write_path:
        picture.save(write_path)
        rows.append(Row(Text(f"Saved the drawing to {write_path}.", "dim")))
    return Drawing(picture.summary(), rows, picture)
