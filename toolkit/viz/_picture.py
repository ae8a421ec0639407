"""`Picture`: a graph, with what is open, in focus and coloured."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import ArgumentTypeError, UsageError
from ..graph import Graph, Node
from . import _focus, _labels, _paint
from ._dot import Digraph, to_digraph
from ._layout import TIMEOUT, lay_out
from ._outline import Group, Outline, Sources
from ._view import Box, Cluster, View, fit, lay_open

MAX_BOXES = 50
FORMATS = ("svg", "png", "pdf", "dot")


class Picture:
    """A graph collapsed to at most `max_boxes` boxes, apart from those that are asked for.

    `focus` is a name, for the nodes within `radius` steps of it, or two, for the paths between
    them. `open` names scopes, loops or calls to open, or nodes to show. `fold` draws like layers
    once, with a count. `color` is "phase", "device", "cost" or "health". `cost` maps nodes or names
    to numbers, or is a function of a node.
    """

    def __init__(
        self,
        graph: Graph,
        sources: Sources,
        *,
        max_boxes: int = MAX_BOXES,
        focus: str | Iterable[str] | None = None,
        radius: int = 2,
        open: str | Iterable[str] = (),
        fold: bool = True,
        color: str | None = None,
        cost: _paint.Cost | None = None,
        health: _paint.Health | None = None,
    ) -> None:
        for option, number, least in ("max_boxes", max_boxes, 1), ("radius", radius, 0):
            if not isinstance(number, int) or number < least:
                raise UsageError(f"{option} is a whole number, {least} or more, not {number!r}.")
        self.graph, self.sources, self.max_boxes, self.radius = graph, sources, max_boxes, radius
        self._fold = fold
        self.painters: dict[str, _paint.Painter] = {"phase": _paint.by_phase}
        if devices := _paint.devices_of(graph.nodes):
            self.painters["device"] = _paint.by_device(graph)
        if cost is not None:
            self.painters["cost"] = _paint.by_cost(graph, cost)
        if health is not None:
            self.painters["health"] = _paint.by_health(health)
        usual = "cost" if cost is not None else "device" if len(devices) > 1 else "phase"
        self.paint(color or usual)
        self.look_at([graph.node(name) for name in _names("focus", focus or ())])
        for name in _names("open", open):
            self.open(name)

    def paint(self, color: str) -> None:
        if color not in self.painters:
            raise UsageError(
                f"This graph can be coloured by {' or '.join(self.painters)}, not {color!r}. "
                "Cost needs cost=, and health and device need a graph that has run."
            )
        self.color = color

    def look_at(self, focus: list[Node]) -> None:
        """Start afresh on the whole graph, one node's neighbours, or the paths between two."""
        if len(focus) > 2:
            raise UsageError(f"focus takes one name or two, not {len(focus)}.")
        kept = None
        if len(focus) == 2:
            kept = _focus.between(self.graph, *focus)
        elif focus:
            kept = _focus.neighbourhood(self.graph, focus[0], self.radius)
        self.focus, self._outline = focus, Outline(self.graph, self.sources, kept, self._fold)
        trails = {group for node in focus for group in self._outline.trail(node)}
        self._show(fit(self._outline, self.max_boxes, trails))

    def _show(self, opened: set[Group]) -> None:
        self._opened = opened
        self.view: View = lay_open(self._outline, opened)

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
                fit(self._outline, self.max_boxes, trail) if crowded else self._opened | trail
            )

    def open(self, name: str) -> None:
        """Open a scope, loop or call, given its path or a tail of it, or show a node."""
        scope = f"/{name.strip('/')}/"
        inside = [node for node in self.graph.nodes if scope in f"/{node.name}"]
        forward = [node for node in inside if node.phase != "backward"] or inside
        outermost = min(forward, key=lambda node: f"/{node.name}".index(scope), default=None)
        trail = self._outline.trail(outermost or self.graph.node(name), into=not inside)
        ends = (i for i, group in enumerate(trail) if scope in f"/{group.path}/")
        self._show(self._opened | set(trail[: next(ends, len(trail)) + 1]))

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

    def save(self, path: str | os.PathLike[str], timeout: float = TIMEOUT) -> None:
        file = pathlib.Path(path).expanduser()
        drawn = self.export(file.suffix[1:].lower(), timeout)
        try:
            file.write_bytes(drawn)
        except OSError as error:
            raise UsageError(f"Cannot write {file}: {error.strerror}.") from None

    def summary(self) -> str:
        """What is drawn, in a line."""
        if len(names := [node.name for node in self.focus]) == 2:
            return "The paths between {} and {}".format(*names)
        if names:
            return f"Around {names[0]}"
        words = [
            _labels.counted(len(self.graph.nodes), "node"),
            *_paint.devices_of(self.graph.nodes)[:8],
        ]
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

    def widget(self) -> Any:
        """The interactive viewer."""
        from ._viewer import widget

        return widget(self)

    def __str__(self) -> str:
        return "\n".join("  " * depth + name + rest for depth, _, name, rest in self.lines())


def _names(option: str, names: str | Iterable[str]) -> list[str]:
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in found):
        raise ArgumentTypeError(f"{option} takes names such as 'x:1', not {names!r:.80}.")
    return found
