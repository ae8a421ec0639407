"""`Subject`: the step that is being checked, with what the rules share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..._compat import Value
from ...errors import NoHistoryError
from ...graph import Tensor
from ...replay import Memory, Recording, Replay
from ._flow import Flow
from ._masking import reaches_results
from ._patterns import Softmax, StateUpdate, find_softmaxes, find_updates
from ._probes import ValueTest


class Called(NamedTuple):
    """What is known when `check` itself called the function."""

    # It is jitted and was given no Python integer, so its constants are the same in every call.
    has_fixed_constants: bool
    arguments: Sequence[Value]  # As they were given. They are the first inputs of the graph.


_CONSEQUENCES = {
    True: "The results depend on that.",
    False: "",
    None: "Whether the results depend on that could not be tested.",
}


@dataclasses.dataclass(eq=False)
class Subject:
    recording: Recording
    replay: Replay
    called: Called | None = None
    _reaches: dict[Hashable, bool | None] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def flow(self) -> Flow:
        return Flow(self.recording.graph, open_ended=self.recording.step is not None)

    @functools.cached_property
    def updates(self) -> list[StateUpdate]:
        return find_updates(self.flow)

    @functools.cached_property
    def softmaxes(self) -> list[Softmax]:
        return list(find_softmaxes(self.flow))

    @functools.cached_property
    def neighbour(self) -> Subject | None:
        """The step before this one in its run or, for the first step, the one after it."""
        step = self.recording.step or 0
        return self._other(step - 1) or self._other(step + 1)

    @functools.cached_property
    def farthest(self) -> Subject | None:
        """The first or the last step that can be had, unless that is the neighbour."""
        step, timeline = self.recording.step or 0, self.recording.timeline
        steps = timeline.steps() if timeline else ()
        number = max(steps, key=lambda n: abs(n - step), default=step)
        return self._other(number) if abs(number - step) > 1 else None

    def _other(self, number: int) -> Subject | None:
        timeline = self.recording.timeline
        if timeline is None or self.recording.step is None or number not in timeline.steps():
            return None
        try:
            other = timeline.recording(number)
        except NoHistoryError:
            return None
        memory = Memory(self.replay.memory.room // 4)
        return Subject(other, Replay(other.graph.body, other.graph.arguments or (), memory))

    def matters(self, tensor: Tensor, operands: Sequence[Tensor], is_bad: ValueTest) -> str:
        """A sentence on what bad elements do to the results, or nothing if they are masked.

        `reaches_results` compiles the step, and so is asked once for each call stack.
        """
        key = tensor.node.stack, tensor.node.op, tensor.shape, *(t.type for t in operands)
        if key not in self._reaches:
            self._reaches[key] = reaches_results(self.flow, self.replay, tensor, operands, is_bad)
        return _CONSEQUENCES[self._reaches[key]]
