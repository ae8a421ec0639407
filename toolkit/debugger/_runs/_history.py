"""`History`: a whole run, after the fact."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ... import runtime, summary
from ..._compat import PyTree
from ..._display import counted
from ..._progress import shown
from ...replay import listed
from .._debugger import Debugger


class History:
    """The steps of one run. `history` makes one, of the steps that it had taken by then."""

    def __init__(self, timeline: runtime.RunSteps) -> None:
        self.timeline = timeline

    def __len__(self) -> int:
        return len(self.timeline)

    @property
    def steps(self) -> list[int]:
        """The steps that can be opened. That is all of them, unless the budgets ran out."""
        return self.timeline.steps()

    def __getitem__(self, step: int) -> Debugger:
        """A debugger on one whole step. A negative number counts from the end."""
        with shown():
            return Debugger(self.timeline.recording(step))

    def __iter__(self) -> Iterator[Debugger]:
        return map(self.__getitem__, self.steps)

    def to_tensorboard(
        self,
        logdir: str | os.PathLike[str] | summary.SummaryWriter,
        tensors: str | re.Pattern[str] | None = None,
        every: int = 1,
    ) -> None:
        """Write what `summaries` would have written, had it been on."""
        with shown():
            summary.Summaries(logdir, tensors, every).write_run(self.timeline)

    def __repr__(self) -> str:
        ranges = self.timeline.ranges()
        kept = "" if ranges == [range(len(self))] else f", of which {listed(ranges)} are kept"
        return f"<History of {counted(len(self), 'step')}{kept}>"


def history(arrays: PyTree) -> History:
    """The run that computed some lazy arrays, such as a loss or the weights."""
    with shown():
        return History(runtime.steps_of(arrays))
