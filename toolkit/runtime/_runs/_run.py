"""A run: the chain of updates of one state, as positions in the step log."""

from __future__ import annotations

import array
import bisect
import dataclasses
from typing import NamedTuple

from ..._source import CallStack
from ._events import StateEvent
from ._loops import CodeLoop, outermost


class InnerLink(NamedTuple):
    """The link across the innermost loop that a chain has."""

    level: int  # How many loops lie around that loop.
    a: int
    b: int


@dataclasses.dataclass(eq=False)
class LoggedRun:
    """It does not change once it has been found. A run that goes on becomes another of these."""

    event: StateEvent  # Of its last update.
    origin: int  # The position of its first update, by which it is known.
    anchors: array.array[int]  # For each step, the position of its update,
    starts: array.array[int]  # and of its first instruction. It lasts until the next begins.
    loops: frozenset[CodeLoop] = frozenset()  # Those whose turns are its steps.
    is_carried: bool = True  # If not, a step is just a turn of its loop.
    forgotten: int = 0  # How many steps came before those.
    inner: InnerLink | None = None
    opening: CallStack | None = None  # What a turn of its loop usually begins with.
    start_is_guess: bool = True  # Whether the last step has yet to be compared with a next one.
    searched: int = 0  # The position up to which nothing continues it.

    def __len__(self) -> int:
        return self.forgotten + len(self.starts)

    @property
    def restarts(self) -> bool:
        """Whether it lies within one turn of a loop."""
        outer = outermost(self.event.loops)
        return outer is not None and outer not in self.loops

    def step_at(self, position: int) -> int:
        return self.forgotten + max(bisect.bisect(self.starts, position) - 1, 0)

    def start(self, step: int) -> int:
        return self.starts[step - self.forgotten]

    def end(self, step: int) -> int | None:
        """The last step has no end, since what reads its result belongs to it."""
        return self.start(step + 1) if step + 1 < len(self) else None

    def anchor(self, step: int) -> int:
        return self.anchors[step - self.forgotten]

    def steps_up_to(self, anchor: int) -> int:
        """How many of `anchors` lead up to this one, or 0 if it is none of them."""
        count = bisect.bisect(self.anchors, anchor)
        return count if count and self.anchors[count - 1] == anchor else 0

    def first_steps(self, count: int) -> LoggedRun:
        """A copy with only so many of its `anchors`, to be continued."""
        is_whole = count == len(self.anchors)
        return dataclasses.replace(
            self,
            anchors=self.anchors[:count],
            starts=self.starts[:count],
            start_is_guess=self.start_is_guess and is_whole,
            searched=0,
        )
