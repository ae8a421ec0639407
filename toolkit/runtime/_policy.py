"""When compiling a trace pays, and which of its results to keep."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from ._pattern import Pattern
from ._sites import Site

GAMBLES = 3  # New traces in a row that one line may have compiled in the hope that they repeat.
PROOF = 8  # Runs after which a trace from such a line has earned a compile anyway.
_OPS_PER_COMPILE = 8  # Compiling one operation alone takes about as long as fusing this many.


def should_fuse(pattern: Pattern, site: Site, block: Any, follows_itself: bool) -> bool:
    """Whether to compile a trace that has no program yet, which was cut at `site`."""
    if len(pattern.instructions) == 1:
        return False
    if site.block is not block and site.misses < GAMBLES:
        site.misses = 0
    site.block = block
    site.misses += 1
    if site.misses <= GAMBLES or pattern.runs >= PROOF or (follows_itself and pattern.runs > 1):
        return True
    new = {op for op, _, _ in pattern.instructions if not op.seen}
    return (len(new) - 1) * _OPS_PER_COMPILE > len(pattern.instructions)


def held(handles: Sequence[weakref.ref[Any]]) -> list[Any]:
    """The results that somebody still holds."""
    return [x for handle in handles if (x := handle()) is not None]


def shared_outputs(pattern: Pattern, places: dict[int, Any], process: int) -> list[int]:
    """Every result, if the trace spans processes: each of those frees arrays in its own time."""
    spans = {place for place in places.values() if isinstance(place, tuple)}
    shared = {place for place in spans if any(device.process_index != process for device in place)}
    return list(pattern.producers) if shared else []
