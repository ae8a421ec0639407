"""The source text behind a graph: files and notebook cells."""

from __future__ import annotations

import functools
import linecache
import os
from collections.abc import Mapping, Sequence

from .._source import as_typed, cell_label, is_user_file
from ..errors import UnknownNameError
from ._graph import Graph
from ._ir import walk


class Sources:
    """Every source that a graph's stacks mention. All source text is read through `lines`.

    A saved run gives `texts`, the lines of each path, and `labels`, the names of its cells. Its
    paths are then never opened.
    """

    def __init__(
        self,
        graph: Graph,
        texts: Mapping[str, Sequence[str]] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self._body, self._labels = graph.body, dict(labels or {})
        self._texts = graph.sources if texts is None else texts
        self._read: dict[str, list[str]] = {}

    @functools.cached_property
    def paths(self) -> list[str]:
        """The user's sources, and then libraries'."""
        paths = {frame.file for node in walk(self._body, libraries=False) for frame in node.stack}
        return sorted(paths, key=lambda path: (not is_user_file(path), path))

    def lines(self, path: str) -> Sequence[str]:
        """The lines of a source, without their ends. There are none if it cannot be read."""
        if self._texts is not None:
            return self._texts.get(path, ())
        if path not in self._read:
            lines = [line.rstrip("\r\n") for line in linecache.getlines(path)]
            self._read[path] = list(map(as_typed, lines)) if cell_label(path) else lines
        return self._read[path]

    def line(self, path: str, number: int) -> str:
        """One line, counted from 1, or "" if it cannot be read."""
        lines = self.lines(path)
        return lines[number - 1] if 0 < number <= len(lines) else ""

    def label(self, path: str) -> str:
        """Such as `cell 4` for a notebook's cell, and otherwise the path."""
        if path not in self._labels:
            cell = cell_label(path) if self._texts is None else None
            self._labels[path] = cell if cell and cell not in self._labels.values() else path
        return self._labels[path]

    def short_label(self, path: str) -> str:
        return os.path.basename(self.label(path))

    def find(self, text: str) -> str:
        """The path that `text` means: a label, a cell's number, a path or a unique tail of one."""
        cell = "cell " + text.lower().removeprefix("cell").strip()
        full = os.path.abspath(os.path.expanduser(text.replace("\0", "")))
        found = [p for p in self.paths if p in (text, full) or self.label(p) in (text, cell)]
        found = found or [path for path in self.paths if path.endswith(os.sep + text)]
        if len(found) != 1:
            listed = ", ".join(map(self.label, (found or self.paths)[:5])) or "none"
            problem = "Several sources are" if found else "No source of this graph is"
            raise UnknownNameError(
                f"{problem} called {text[:200]!r}. `ls` lists them all, among them: {listed}."
            )
        return found[0]
