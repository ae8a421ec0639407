"""Reaching any iteration of a loop quickly, from a few checkpoints."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence

from .._compat import Value
from .._progress import report
from ..errors import UnavailableError
from ..graph import (
    Loop,
    Missing,
    Node,
    PureNode,
    Tap,
    Tensor,
    evaluate_node,
    failure,
    missing_outputs,
    missing_predicate,
    rows_at,
)
from ._launch import MOST_ITERATIONS, ShardContext

_STRIDE_SECONDS = 0.1  # A launch runs about so long, since a device cannot be told to stop.


class Checkpoints:
    """One run of a loop. It holds the loop's inputs, and keeps checkpoints in the replay's memory.

    The state at iteration i is computed from the one at i without its lowest set bit. So a walk
    backwards over n iterations needs log n checkpoints at a time, and runs n log n in all.
    """

    def __init__(
        self, pure: PureNode, args: list[Value], key: Hashable, context: ShardContext
    ) -> None:
        args = context.typed(pure, args)
        self.node, self._pure, self._args = pure.node, pure, args
        self._memory, self._key, self._context = context.memory, key, context
        self._missing = missing_outputs(pure, args)
        self._missing_test = missing_predicate(pure, args)
        self._first = [args[i] for i in pure.state]
        self._latest, self._stride = (0, self._first), 1

    def count(self, context: ShardContext) -> int | Missing:
        """How many times a `while_loop`'s body ran on that shard."""
        if self._missing_test:
            return self._missing_test
        return self._advance(self._first, 0, MOST_ITERATIONS, context.pick)[0]

    def finish(self) -> tuple[int, list[Value]]:
        """How many iterations the loop has, and its last state. It is not for a shard's loop."""
        return self._advance(self._first, 0, self._pure.loop.length or MOST_ITERATIONS, int)

    def arguments(self, iteration: int, positions: Sequence[int]) -> list[Value]:
        """Some of the loop's inputs as one iteration sees them: its carry, and its scanned rows."""
        pure, loop, args = self._pure, self._pure.loop, self._args
        if iteration and (pure.writes or not pure.state.keys().isdisjoint(positions)):
            state = self._first if self._missing_test else self._state(iteration)
            state = [self._missing[j] or x for j, x in zip(pure.state.values(), state)]
            args = pure.with_state(args, state)
        first = len(args) - len(loop.split(args)[3])
        scanned = {i: args[i] for i in positions if i >= first and not isinstance(args[i], Missing)}
        if scanned:
            key, rows = ("rows", loop.length, loop.reverse), functools.partial(rows_at, loop)
            with failing_as(self.node):
                found = self._context.launch(
                    key, rows, [*scanned.values()], iteration, node=self.node, is_short=True
                )
            scanned = dict(zip(scanned, found))
        return [scanned.get(i, args[i]) for i in positions]

    def collect(self, tensors: Sequence[Tensor], count: int) -> list[Value]:
        """Tensors of the body in each of the loop's `count` iterations, stacked as they ran."""
        pure, body = self._pure, self._pure.bodies[-1]

        def collect(args: list[Value]) -> list[Value]:
            stacked = evaluate_node(pure, args, _Collect(tensors, count))[1]
            return [stacked[t][::-1] if pure.loop.reverse else stacked[t] for t in tensors]

        def place(tensor: Tensor) -> Hashable:
            maker = body.maker.get(tensor)
            return maker and maker.position, tensor.slot, body.parameters.get(tensor)

        key = "collect", pure.structure_key, count, *map(place, tensors)
        with failing_as(self.node):
            return self._context.launch(key, collect, self._args, node=self.node)

    def _state(self, iteration: int) -> list[Value]:
        latest, state = self._latest
        if iteration in (0, latest):
            return state if iteration else self._first
        if (kept := self._memory.get((self._key, iteration))) is None:
            start = latest if latest == iteration - 1 else iteration & (iteration - 1)
            kept = self._advance(self._state(start), start, iteration)[1]
            nbytes = sum(x.nbytes for x in kept if x is not None)
            self._memory.put((self._key, iteration), kept, nbytes)
        self._latest = iteration, kept
        return kept

    def _advance(
        self,
        state: list[Value],
        done: int,
        stop: int,
        pick: Callable[[Value], Value] | None = None,
    ) -> tuple[int, list[Value]]:
        """Go on to iteration `stop`, or to where the loop ends on the shard that `pick` reads."""
        pure = self._pure
        while True:
            began, end = time.monotonic(), min(done + self._stride, stop)
            args = pure.with_state(self._args, state)
            is_short = end - done < self._stride
            with failing_as(self.node):
                reached, state = self._context.advance(pure, args, done, end, is_short)
            if not is_short:
                growth = min(_STRIDE_SECONDS / max(time.monotonic() - began, 1e-6), 16)
                self._stride = max(1, int(self._stride * growth))
            done = int(pick(reached)) if pick else end
            if done == MOST_ITERATIONS:
                raise UnavailableError(f"{self.node.name} has too many iterations to count.")
            if done < end or done == stop:
                return done, state
            report(f"Running {self.node.name}", done, pure.loop.length or 0)


@contextlib.contextmanager
def failing_as(node: Node) -> Iterator[None]:
    """An error in the block makes the node's values unavailable."""
    try:
        yield
    except Exception as error:
        raise UnavailableError(failure(node, error).reason) from error


class _Collect(Tap):
    """Reads tensors of a loop's body. Knowing the `count` lets a `while_loop` stack them too."""

    def __init__(self, tensors: Sequence[Tensor], count: int) -> None:
        super().__init__(tensors)
        self._loop, self._count = tensors[0].node.parent, count

    def length(self, node: Node, loop: Loop) -> int | None:
        return self._count if node is self._loop else loop.length
