"""The pattern of `summaries`, as it meets the graphs of one step after another."""

from __future__ import annotations

import contextlib
import re

from ..graph import Graph, Tensor, choose, choose_otherwise, compiled_patterns, suggestions


class Chooser:
    """A pattern, which means the same in every step."""

    def __init__(self, pattern: str | re.Pattern[str] | None) -> None:
        self._pattern = None if pattern is None else compiled_patterns([pattern])[0]
        self._parts = self._unmatched = _alternatives(self._pattern) if self._pattern else []
        self._by_start: bool | None = None  # Whether it is matched against the start of each name.
        self._tensors: dict[str, Tensor] = {}  # Of the first graph, for suggestions.
        self.has_matched = False

    def __str__(self) -> str:
        return repr(self._pattern.pattern) if self._pattern else "losses and named numbers"

    def choose(self, graph: Graph, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        chosen = choose(tensors, self._pattern, self._by_start)
        if chosen and self._by_start is None:
            self._by_start = not choose(tensors, self._pattern, False)
        self._unmatched = [x for x in self._unmatched if not choose(tensors, x, self._by_start)]
        for part in self._parts:
            if not choose(tensors, part) and (found := choose_otherwise(graph, part)):
                chosen |= found
                self._unmatched = [x for x in self._unmatched if x is not part]
        self._tensors = self._tensors or tensors
        self.has_matched |= bool(chosen)
        return chosen

    def notice(self) -> str | None:
        """What to say of a pattern, or of one of its alternatives, that has found nothing."""
        if not self._tensors or (self.has_matched and not self._unmatched):
            return None
        unmatched = self._pattern and re.compile("|".join(x.pattern for x in self._unmatched))
        what = f"matches {unmatched.pattern!r}" if unmatched else "is a loss or a named number"
        result = "only the rest is written" if self.has_matched else "nothing is written"
        names = ", ".join(suggestions(self._tensors, unmatched))
        return f"No tensor {what}, so {result}. Names in the step include {names}."


def _alternatives(pattern: re.Pattern[str]) -> list[re.Pattern[str]]:
    """The parts between the bars that lie outside any brackets. Those do not compile alone."""
    found, start = [], 0
    for end in (
        *(m.start() for m in re.finditer(r"(?<!\\)\|", pattern.pattern)),
        len(pattern.pattern),
    ):
        with contextlib.suppress(re.error):
            found.append(re.compile(pattern.pattern[start:end], pattern.flags))
            start = end + 1
    return found
