"""Reaching any trip of a loop quickly, from a few checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._progress import report
from ..errors import UnavailableError
from ..graph import (
    Loop,
    Missing,
    PureNode,
    Tensor,
    failure,
    lost_test,
    missing_outputs,
    moving,
    with_state,
)
from . import _programs
from ._launch import ShardContext

_LONGEST_STRIDE = 1 << 16  # Trips of a `while_loop` between two chances to cancel.


class Checkpoints:
    """One run of a loop. It holds the loop's inputs, and keeps checkpoints in the replay's memory.

    The state at trip t is computed from the one at t without its lowest set bit. So a walk
    backwards over n trips needs log n checkpoints at a time, and runs n log n trips in all.
    """

    def __init__(self, step: PureNode, args: list[Any], key: Hashable, place: ShardContext) -> None:
        assert isinstance(step.node.inner, Loop)
        self.step, self._loop, self._args = step, step.node.inner, args
        self._memory, self._key, self._place = place.memory, key, place
        self._lost, self._lost_test = missing_outputs(step, args), lost_test(step, args)
        self._first = [args[i] for i in moving(step)]
        self._latest = 0, self._first

    def count(self, place: ShardContext) -> int | Missing:
        """How many times a `while_loop`'s body ran on that shard."""
        if self._lost_test:
            return self._lost_test
        done, state, stride = 0, self._first, 1
        while True:
            report(f"Counting the iterations of {self.step.node.name}", done)
            reached, state = self._advance(state, done, stop := done + stride)
            if (done := int(place.pick(reached))) < stop:
                return done
            stride = min(2 * stride, _LONGEST_STRIDE)

    def arguments(self, trip: int, positions: Sequence[int]) -> list[Any]:
        """Some of the loop's inputs as one trip sees them: the carry then, and a row of each xs."""
        args, ends = self._args, moving(self.step)
        if trip and (self.step.writes or not ends.keys().isdisjoint(positions)):
            state = self._first if self._lost_test else self._state(trip)
            state = [self._lost[j] or x for j, x in zip(ends.values(), state)]
            args = with_state(self.step, args, state)
        first = len(args) - len(self._loop.split(args)[3])
        scanned = {i: args[i] for i in positions if i >= first and not isinstance(args[i], Missing)}
        if scanned:
            rows_at = functools.partial(_programs.rows_at, self._loop)
            form = "rows", self._loop.length, self._loop.reverse
            scanned = dict(zip(scanned, self._run(form, rows_at, [*scanned.values()], trip)))
        return [scanned.get(i, args[i]) for i in positions]

    def collect(self, tensor: Tensor, count: int) -> Any:
        """A tensor of the body in every trip, stacked, if it is available in the last."""
        plan = self.step.plans[-1]
        maker = plan.maker.get(tensor)
        form = "collect", self.step.form, count, maker and maker.position, tensor.slot
        collect = functools.partial(_programs.collect, self.step, self._loop, tensor, count)
        return self._run((*form, plan.parameters.get(tensor)), collect, self._args)

    def _state(self, trip: int) -> list[Any]:
        latest, state = self._latest
        if trip in (0, latest):
            return state if trip else self._first
        if (kept := self._memory.get((self._key, trip))) is None:
            start = latest if latest == trip - 1 else trip & (trip - 1)
            kept = self._advance(self._state(start), start, trip)[1]
            self._memory.put((self._key, trip), kept, sum(x.nbytes for x in kept if x is not None))
        self._latest = trip, kept
        return kept

    def _advance(self, state: list[Any], start: int, stop: int) -> Any:
        advance = functools.partial(_programs.advance, self.step, self._loop)
        args = with_state(self.step, self._args, state)
        return self._run(("advance", self.step.form), advance, args, start, stop)

    def _run(self, form: Hashable, fn: Callable[..., Any], args: list[Any], *numbers: int) -> Any:
        try:
            return self._place.launch(form, fn, args, *numbers, node=self.step.node)
        except Exception as error:
            raise UnavailableError(failure(self.step.node, error).reason) from error
