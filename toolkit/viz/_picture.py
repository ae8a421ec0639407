"""`Picture`: a drawing of a graph, as a user asks for it."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..errors import ArgumentTypeError, UsageError
from ..graph import Graph, Sources
from . import _paint
from ._layout import TIMEOUT
from ._scene import Scene
from ._view import MAX_BOXES

if TYPE_CHECKING:
    from .widgets import Widget


class Picture(Scene):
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
        cost: _paint.Costs | None = None,
        health: _paint.HealthScan | None = None,
    ) -> None:
        for option, number, least in ("max_boxes", max_boxes, 1), ("radius", radius, 0):
            if not isinstance(number, int) or number < least:
                raise UsageError(f"{option} is a whole number, {least} or more, not {number!r}.")
        super().__init__(graph, sources, max_boxes, radius, fold)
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

    def open(self, name: str) -> None:
        """Open a scope, loop or call, given its path or a tail of it, or show a node."""
        scope = f"/{self.graph.directory.scope(name) or name.strip('/')}/"
        inside = [node for node in self.graph.nodes if scope in f"/{node.name}"]
        forward = [node for node in inside if node.phase != "backward"] or inside
        outermost = min(forward, key=lambda node: f"/{node.name}".index(scope), default=None)
        trail = self._outline.trail(outermost or self.graph.node(name), into=not inside)
        ends = (i for i, group in enumerate(trail) if scope in f"/{group.path}/")
        self._show(self._opened | set(trail[: next(ends, len(trail)) + 1]))

    def save(self, path: str | os.PathLike[str], timeout: float = TIMEOUT) -> None:
        file = pathlib.Path(path).expanduser()
        drawn = self.export(file.suffix[1:].lower(), timeout)
        try:
            file.write_bytes(drawn)
        except OSError as error:
            raise UsageError(f"Cannot write {file}: {error.strerror}.") from None

    def widget(self) -> Widget:
        """The interactive viewer."""
        from .widgets import viewer_widget

        return viewer_widget(self)


def _names(option: str, names: str | Iterable[str]) -> list[str]:
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in found):
        raise ArgumentTypeError(f"{option} takes names such as 'x:1', not {names!r:.80}.")
    return found
