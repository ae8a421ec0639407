"""The widget's plots over steps: the strip of the loss, and a run's curves."""

from __future__ import annotations

from collections.abc import Sequence

from ..._display import Document, Plot, to_svg
from ...replay import listed
from ...viz.widgets import Reply
from .._base import BaseDebugger
from .._series import marks_of

_STRIP_HEIGHT = 44


def drawing(plots: Sequence[Plot], width: int) -> str:
    """As wide as the page has room for, so that it gets just the points that it can show."""
    return to_svg(plots, min(max(width, 240), 2400))


def plots_in(document: Document) -> list[Plot]:
    return [block for block in document.blocks if isinstance(block, Plot)]


def axis(debugger: BaseDebugger) -> Reply | None:
    """The steps that the debugger can move to. None if it is on no run of several."""
    if (across := debugger.across) is None or len(across.timeline) < 2:
        return None
    ranges = across.timeline.ranges()
    kept = [[span[0], span[-1]] for span in ranges]
    return {"count": len(across.timeline), "kept": kept, "words": listed(ranges)}


def strip(debugger: BaseDebugger, width: int) -> str:
    """The loss or, if the steps gave none, the first of their curves."""
    if (across := debugger.across) is None:
        return ""
    curves, span = list(across.curves.values()), range(len(across.timeline))
    if not (curve := next((x for x in curves if x.is_loss), curves[0] if curves else None)):
        return ""
    (line,) = curve.series.drawn().curves
    marks = marks_of(curve.spikes)
    return drawing(
        [Plot(line.label, [line], marks, across.let_go(), span, height=_STRIP_HEIGHT)], width
    )
