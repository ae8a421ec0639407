"""What lazy mode remembers about one step, in the form that the debugger reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ..graph import Graph, Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A run: a graph whose `arguments` hold its inputs, and what the run really gave."""

    graph: Graph
    results: tuple[Any, ...]  # One for each of `graph.outputs`: an array, or `Missing`.
    step: int | None = None
    error: Exception | None = None  # What the function raised, if it did.
    # For an input with NaN or inf that an earlier step computed: the step in which it gained them,
    # or else the element at the given index did, with that array as its first output. None when no
    # earlier step made it.
    gone_bad: Callable[[Tensor, tuple[int, ...] | None], Recording | None] = lambda *_: None
