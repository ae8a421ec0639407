"""The tensor list: sorted and filtered here, and sent a screenful at a time."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

from ... import _progress
from ..._values import health
from ...errors import UnavailableError
from ...graph import CONSTANT, Graph, Loop, Tensor
from ...replay import Replay, value_at
from ...viz import bad_tensors
from ...viz.widgets import Reply

MOST_ROWS = 200
_MOST_STACKED = 1 << 24  # Elements over all iterations, past which a row's health is left out.

_ORDERS: dict[str, Callable[[Tensor], Any]] = {
    "order": lambda tensor: 0,
    "name": lambda tensor: [
        int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]{1,9})", tensor.name))
    ],
    "op": lambda tensor: tensor.node.op,
    "size": lambda tensor: tensor.nbytes,
}


class TensorList:
    def __init__(self, graph: Graph, replay: Replay) -> None:
        self._graph, self._replay = graph, replay
        self.tensors = [tensor for node in graph.nodes for tensor in node.outputs]
        self._numbers = {tensor: number for number, tensor in enumerate(self.tensors)}
        self._query: tuple[str, str, bool, bool] | None = None
        self._matches = self.tensors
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
        around: str | None = None,
    ) -> Reply:
        """Rows from `start` on, or with the tensor `around` in their middle if it is listed.

        Each word of `text` must be somewhere in a row. `bad` needs a `scan` first. Scalar constants
        are listed only for a `text`.
        """
        if (query := (text, sort, reverse, bad and self._bad is not None)) != self._query:
            found = [t for t in self.tensors if not query[-1] or t in (self._bad or ())]
            found = [t for t in found if text or t.shape or t.node.op != CONSTANT]
            for word in text.casefold().split():
                found = [t for t in found if word in f"{t.name} {t.node.op} {t.type}".casefold()]
            self._matches = sorted(found, key=_ORDERS[sort])[:: -1 if reverse else 1]
            self._query = query
        at = None
        with contextlib.suppress(ValueError):
            at = self._matches.index(self._graph.tensor(around)) if around else None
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

    def _row(self, tensor: Tensor) -> Reply:
        return {
            "number": self._numbers[tensor],
            "name": tensor.name,
            "op": tensor.node.op,
            "type": tensor.type,
            "health": self._health.get(tensor),
        }

    def scan(self) -> dict[Tensor, str]:
        if self._bad is None:
            self._bad = bad_tensors(self._graph, self._replay)
        return self._bad

    def health(self, numbers: list[int]) -> list[Reply]:
        """The counts for these rows, over all iterations, or the reason that there are none."""
        tensors = [self.tensors[number] for number in numbers[:MOST_ROWS]]
        for done, tensor in enumerate(tensors):
            if tensor not in self._health:
                _progress.report("Checking the rows in view", done, len(tensors))
                self._health[tensor] = self._measure(tensor)
        return [self._health[tensor] for tensor in tensors]

    def _measure(self, tensor: Tensor) -> Reply:
        loops = [node.inner for node in tensor.node.enclosing() if isinstance(node.inner, Loop)]
        count = math.prod(_MOST_STACKED >> 12 if x.length is None else x.length for x in loops)
        if len(loops) > 1 or (loops and count * math.prod(tensor.shape) > _MOST_STACKED):
            return {"reason": "It is inside a long loop. Select it to see each iteration."}
        try:
            found = health(value_at(self._replay, tensor, {}))
        except UnavailableError as error:
            return {"reason": str(error)}
        if not found:
            return {"reason": "Not numbers."}
        scope = "Over all iterations: " if loops else ""
        return {"counts": found.counts, "words": f"{scope}{found}"}
