"""`step`: moving to another step of a run that has been."""

from __future__ import annotations

import re

from ..._display import Document, Row, Text
from ...errors import UsageError
from ...replay import listed, ranges_of
from .._base import BaseDebugger
from ._parsing import Argument, command
from ._shared import departure_rows


@command("step", Argument("number", "Such as 150, +1 or -1.", "expression", required=False))
def step(debugger: BaseDebugger, number: str | None) -> Document:
    """Move to another step of the run: `step 150`, `step +1` for the next, or `step -1`.

    `step last` goes to the end. With no number, it says which steps can be had.
    """
    timeline, now = debugger.recording.timeline, debugger.recording.step
    if timeline is None or now is None or not (steps := timeline.steps()):
        raise UsageError(
            "This debugger is on no run with steps. Run the loop in lazy mode, and open one of its "
            "results, as in `%dbg loss`. An edit is of one step, so move before you make it."
        )
    if number == "last":
        number = str(steps[-1])
    if number is not None:
        if not (match := re.fullmatch(r"([+-]?) ?([0-9][0-9,_]{0,24})", number)):
            raise UsageError(f"{number[:80]!r} is no step. Try `step 150`, `step +1` or `step -1`.")
        count = int(re.sub("[,_]", "", match[2]))
        now = now + int(f"{match[1]}{count}") if match[1] else count
        timeline.require(now)  # To `recording`, one below 0 would count from the end.
        debugger.open(timeline.recording(now))
    kept = Row(Text(f"The steps kept are {listed(ranges_of(steps))}.", "dim"))
    return Document(f"Step {now:,}", [kept, *departure_rows(debugger)], now)
