"""`Scene`: a graph, with what is open, in focus and coloured."""

from __future__ import annotations

from collections.abc import Iterator

from .._display import counted
from ..errors import UsageError
from ..graph import Graph, Node, Sources
from . import _focus, _labels, _paint
from ._dot import Digraph, to_digraph
from ._layout import TIMEOUT, lay_out
from ._outline import Group, Outline
from ._search import SearchIndex
from ._view import Box, Cluster, View, fit, lay_open

FORMATS = ("svg", "png", "pdf", "dot")


class Scene:
    """The state of one drawing. `look_at` gives it its first `view`, and each change a new one."""

    def __init__(
        self, graph: Graph, sources: Sources, max_boxes: int, radius: int, fold: bool
    ) -> None:
        self.graph, self.sources, self.max_boxes, self.radius = graph, sources, max_boxes, radius
        self._fold = fold
        self.painters: dict[str, _paint.Painter] = {"phase": _paint.by_phase}
        self.color = "phase"
        self.index = SearchIndex(graph, sources)

    def paint(self, color: str) -> None:
        if color not in self.painters:
            raise UsageError(
                f"This graph can be coloured by {' or '.join(self.painters)}, not {color!r}. "
                "Cost needs cost=, and health and device need a graph that has run."
            )
        self.color = color

    def look_at(self, focus: list[Node]) -> None:
        """Show the whole graph, one node's neighbours, or the paths between two."""
        if len(focus) > 2:
            raise UsageError(f"focus takes one name or two, not {len(focus)}.")
        kept = None
        if len(focus) == 2:
            kept = _focus.between(self.graph, *focus)
        elif focus:
            kept = _focus.neighbourhood(self.graph, focus[0], self.radius)
        self.focus, self._outline = focus, Outline(self.graph, self.sources, kept, self._fold)
        trails = {group for node in focus for group in self._outline.trail(node)}
        opened, self._is_overview = fit(self._outline, self.max_boxes, trails)
        self._is_overview &= not focus
        self._show(opened)

    def _show(self, opened: set[Group]) -> None:
        self._opened = opened
        self.view: View = lay_open(self._outline, opened, self._is_overview)

    def toggle(self, group: Group) -> None:
        self._show(self._opened ^ {group})

    def reveal(self, node: Node) -> None:
        """Open what hides `node`, closing other things if crowded. A neighbourhood moves to it."""
        if len(self.focus) == 1 and self.focus != [node]:
            self.look_at([node])
        if not (trail := set(self._outline.trail(node))):
            self.look_at([])
            trail = set(self._outline.trail(node))
        if not trail <= self._opened:
            crowded = len(self.view.boxes) > 2 * self.max_boxes
            self._show(
                fit(self._outline, self.max_boxes, trail)[0] if crowded else self._opened | trail
            )

    def tints(self) -> dict[Box, _paint.Tint]:
        return dict(zip(self.view.boxes, self.painters[self.color](self.view.boxes)))

    def to_graphviz(self) -> Digraph:
        return to_digraph(self.view, self.tints(), self.focus)

    def export(self, format: str, timeout: float = TIMEOUT) -> bytes:
        if format not in FORMATS:
            raise UsageError(f"A drawing is saved as {', '.join(FORMATS)}, not as {format!r}.")
        dot = self.to_graphviz()
        if format == "png":  # Sharp, yet within the 32,767 pixels that Cairo can draw.
            dot.attr(dpi="144", size="110,110")
        return dot.source.encode() if format == "dot" else lay_out(dot.source, format, timeout)

    def summary(self) -> str:
        """What is drawn, in a line."""
        if len(names := [node.name for node in self.focus]) == 2:
            return "The paths between {} and {}".format(*names)
        if names:
            return f"Around {names[0]}"
        words = [counted(len(self.graph.nodes), "node"), *_paint.devices_of(self.graph.nodes)[:8]]
        pending = sum(node.pending for node in self.graph.nodes)
        return " · ".join([*words, *[f"{pending:,} pending (dashed)"] * (pending > 0)])

    def lines(self) -> Iterator[tuple[int, Node | None, str, str]]:
        """The picture as a tree: each row's depth, node, name and further words."""
        stack = [(0, item) for item in reversed(self.view.root.items)]
        while stack:
            depth, item = stack.pop()
            yield depth, item.node if isinstance(item, Box) else None, *_labels.line(item)
            if isinstance(item, Cluster):
                stack += [(depth + 1, inner) for inner in reversed(item.items)]

    def __str__(self) -> str:
        return "\n".join("  " * depth + name + rest for depth, _, name, rest in self.lines())
