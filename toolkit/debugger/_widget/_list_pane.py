"""The tensor list: sorted and filtered here, and sent a screenful at a time."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from ... import _progress
from ..._values import health
from ...errors import UnavailableError
from ...graph import CONSTANT, RESULT, Graph, Listed, Tensor, overview
from ...replay import Replay, collect_together, loops_around, value_at
from ...viz import bad_tensors, has_words
from ...viz.widgets import Reply
from ._places import stacks_cheaply

MOST_ROWS = 200

_ORDERS: dict[str, Callable[[Listed], Any]] = {
    "name": lambda entry: [
        int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]{1,9})", entry.name))
    ],
    "op": lambda entry: entry.kind,
    "size": lambda entry: entry.nbytes,
}


class TensorList:
    def __init__(self, graph: Graph, replay: Replay) -> None:
        self._graph, self._replay = graph, replay
        self.tensors = [tensor for node in graph.nodes for tensor in node.outputs]
        self._numbers = {tensor: number for number, tensor in enumerate(self.tensors)}
        self._query: tuple[str, str, bool, bool, bool] | None = None
        self._matches: list[Listed] = []
        self._visitor: Listed | None = None
        self._bad: dict[Tensor, str] | None = None
        self._health: dict[Tensor, Reply] = {}

    def rows(
        self,
        start: int = 0,
        count: int = 30,
        text: str = "",
        sort: str = "order",
        reverse: bool = False,
        bad: bool = False,
        every: bool = False,
        around: str | None = None,
    ) -> Reply:
        """Rows from `start` on, or with the tensor `around` in their middle if it is listed.

        They are the layers and the variables, unless `every` tensor is asked for, or the `bad`
        ones, which needs a `scan` first, or those with each word of `text`. Only that lists
        numbers.
        """
        bad = bad and self._bad is not None
        if (query := (text, sort, reverse, bad, every)) != self._query:
            self._query, self._visitor = query, None
            self._matches = self._sorted(self._entries(text, bad, every))
        at = None
        if around and (node_slot := self._graph.directory.find(around))[0].outputs:
            at = self._place(node_slot[0].outputs[node_slot[1] or 0], not (text or bad or every))
        count = min(count, MOST_ROWS)
        start = start if at is None else at - count // 2
        start = max(0, min(start, len(self._matches) - count))
        rows = list(map(self._row, self._matches[start : start + count]))
        return {
            "rows": rows,
            "start": start,
            "at": at,
            "total": len(self._matches),
            "of": len(self.tensors),
        }

    def _place(self, tensor: Tensor, may_add: bool) -> int | None:
        """The row of a tensor. The overview takes one in for as long as it is selected."""
        if self._visitor and self._visitor in self._matches:
            self._matches.remove(self._visitor)
        shown = [None if entry.is_tree else entry.tensors[0] for entry in self._matches]
        if tensor in shown:
            return shown.index(tensor)
        if not may_add or tensor not in self._numbers:
            return None
        self._visitor = Listed.of(tensor)
        self._matches = self._sorted([*self._matches, self._visitor])
        return self._matches.index(self._visitor)

    def _sorted(self, entries: list[Listed]) -> list[Listed]:
        assert self._query
        _, sort, reverse, *_ = self._query
        entries = sorted(entries, key=_ORDERS.get(sort, self._position))
        return entries[::-1] if reverse else entries

    @functools.cached_property
    def _overview(self) -> list[Listed]:
        return overview(self._graph)

    @functools.cached_property
    def _named(self) -> list[Listed]:
        """Each tensor under its own name, and again as a layer's output or a variable's leaf."""
        trees = (tree for name, tree in self._graph.trees.items() if name not in self._graph.scopes)
        leaves = (
            Listed.of(t, n)
            for tree in trees
            for n, t in tree.named().items()
            if tree.name != RESULT
        )
        entries = (*map(Listed.of, self.tensors), *self._overview, *leaves)
        return list(
            {e.name: e for e in entries if not e.is_tree and e.tensors[0] in self._numbers}.values()
        )

    def _entries(self, text: str, bad: bool, every: bool) -> list[Listed]:
        if not (text or bad or every):
            return list(self._overview)
        if text:
            matches = has_words(text)
            found = [e for e in self._named if matches(f"{e.name} {e.kind} {e.type}")]
        else:
            found = [Listed.of(t) for t in self.tensors if t.shape or t.node.op != CONSTANT]
        return [entry for entry in found if not bad or entry.tensors[0] in (self._bad or ())]

    def _position(self, entry: Listed) -> int:
        return self._numbers.get(entry.tensors[-1], 0)

    def _row(self, entry: Listed) -> Reply:
        """A tree's row has no `tensor`, and no health."""
        tensor = None if entry.is_tree else entry.tensors[0]
        return {
            "number": self._position(entry),
            "name": entry.name,
            "tensor": tensor and tensor.name,
            "op": entry.kind,
            "type": entry.type,
            "health": self._health.get(tensor)
            if tensor
            else {"reason": "Click it for its leaves."},
        }

    def scan(self) -> dict[Tensor, str]:
        if self._bad is None:
            self._bad = bad_tensors(self._graph, self._replay)
        return self._bad

    def health(self, numbers: list[int]) -> list[Reply]:
        """The counts for these rows, over all iterations, or the reason that there are none."""
        tensors = [self.tensors[number] for number in numbers[:MOST_ROWS]]
        new = (tensor for tensor in tensors if tensor not in self._health)
        collect_together(self._replay, filter(stacks_cheaply, new))
        for done, tensor in enumerate(tensors):
            if tensor not in self._health:
                _progress.report("Checking the rows in view", done, len(tensors))
                self._health[tensor] = self._measure(tensor)
        return [self._health[tensor] for tensor in tensors]

    def _measure(self, tensor: Tensor) -> Reply:
        if not stacks_cheaply(tensor):
            return {"reason": "It is inside a long loop. Select it to see each iteration."}
        try:
            found = health(value_at(self._replay, tensor, {}))
        except UnavailableError as error:
            return {"reason": str(error)}
        if not found:
            return {"reason": "Not numbers."}
        scope = "Over all iterations: " if loops_around(tensor.node) else ""
        return {"counts": found.counts, "words": f"{scope}{found}"}
