"""Following bad elements back through a loop, without visiting every trip of a long one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._values import is_inexact
from ...graph import Loop, Loss, Missing, Node, missing_outputs, reached_by, uses_refs, walk
from ._compiled_only import run_quietly
from ._elements import to_host
from ._trail import Follow, Position, SuspectMap, Suspects

_AS_IN_REPLAY = {"xla_allow_excess_precision": False}
_HIDING_CODE = "custom_linear_solve", "linear_solve", "pallas_call"
_MOST_VISITS = 600  # A loop that runs no more operations than this is followed trip by trip.
_MOST_JUMPS = 6  # After so many, the bad elements must be moving about in the carry.


def through_loop(
    scope: Position, node: Node, flows: SuspectMap[int], follow: Follow
) -> SuspectMap[int]:
    """The flows of a loop's operands, given those of its outputs."""
    rewind = _Rewind(scope, node, flows, follow)
    return rewind.run(rewind.trips - 1)


def out_of_loop(inside: Position, flows: SuspectMap[int], follow: Follow) -> SuspectMap[int]:
    """The flows of a loop's operands, given those of its body's parameters on one trip."""
    assert inside.parent and inside.node
    rewind = _Rewind(inside.parent, inside.node, SuspectMap(), follow)
    rewind.hand_on(inside.number, flows)
    return rewind.run(inside.number - 1)


class _Rewind:
    def __init__(self, scope: Position, node: Node, flows: SuspectMap[int], follow: Follow) -> None:
        assert isinstance(node.inner, Loop)
        self.scope, self.node, self.loop, self.follow = scope, node, node.inner, follow
        self.carry = SuspectMap({k: flow for k, flow in flows.items() if k < self.loop.carries})
        self.stacked = {k: flow for k, flow in flows.items() if k >= self.loop.carries}
        self._step = scope.replay.plan.of_node[node]
        self.leaving = SuspectMap()
        self.rows: dict[
            int, Suspects
        ] = {}  # Of the scanned arrays. These masks are written in place.

    @functools.cached_property
    def trips(self) -> int:
        return self.scope.replay.iterations(self.node)

    def run(self, trip: int) -> SuspectMap[int]:
        is_long = trip > 2 and trip * _size(self.loop) > _MOST_VISITS
        carry, stacked = self.carry, self.stacked
        for start in self._telling_trips() if is_long and stacked else [trip]:
            self.carry, self.stacked = carry if start == trip else SuspectMap(), stacked
            self._rewind(start, is_long)
        return SuspectMap({**self.leaving, **self.rows})

    def _telling_trips(self) -> list[int]:
        """Where to look at the stacked results, last first. The trouble began at the first bad row.

        Its infinities may only be a mask, so then the first row with others counts, and the last.
        """
        firsts, others = [], set[int]()
        for flow in self.stacked.values():
            rows = flow.mask.reshape(self.trips, -1)[:: -1 if self.loop.reverse else 1]
            bad = np.flatnonzero(rows.any(axis=1)).tolist()
            firsts.append(bad[0])
            if flow.toward and np.isinf(flow.toward.value):
                new = np.flatnonzero((rows & ~rows[bad[0]]).any(axis=1)).tolist()
                others.update((bad[0], *new[:1], bad[-1]))
        return sorted({min(firsts), *others}, reverse=True)

    def _rewind(self, trip: int, is_long: bool) -> None:
        jumps = 0
        while trip >= 0 and (self.carry or self.stacked):
            self._visit(trip)
            trip -= 1
            if is_long:
                self.stacked = {}
                if self.carry and trip > 0 and self._can_jump:
                    trip, jumps = self._jump(trip, jumps >= _MOST_JUMPS), jumps + 1
        for k, flow in self.carry.items():
            self.leaving.add(self.loop.test_consts + self.loop.consts + k, flow)

    def _visit(self, trip: int) -> None:
        loop, flows, self.carry = self.loop, self.carry, SuspectMap()
        for k, flow in self.stacked.items():
            flows.add(k, flow.over(flow.mask[_row(loop, trip)]))
        if not flows:
            return
        inside = self.scope.enter(self.node, trip)
        if loop.test and loop.test.results[0].shape:  # Under vmap, a finished example stands still.
            test = Position(
                self.scope.replay.enter(self.node, trip, test=True), self.scope, self.node
            )
            running = test.array(loop.test.results[0])
            for k, flow in list(flows.items()):
                self.carry.add(k, flow.over(flow.mask & ~_leading(running, flow.mask)))
                flows[k] = flow.over(flow.mask & _leading(running, flow.mask))
        self.hand_on(trip, self.follow(inside, flows))

    def hand_on(self, trip: int, flows: SuspectMap[int]) -> None:
        """Pass the flows of the body's parameters to the operands, or to the trip before."""
        loop = self.loop
        for position, flow in flows.items():
            operand = loop.test_consts + position
            if position < loop.consts:
                self.leaving.add(operand, flow)
            elif position < loop.consts + loop.carries:
                self.carry.add(position - loop.consts, flow)
            else:
                known = self.rows.get(operand)
                mask = known.mask if known else np.zeros(self.node.inputs[operand].shape, bool)
                mask[_row(loop, trip)] = flow.mask
                self.rows[operand] = flow.over(mask)

    def _jump(self, trip: int, roughly: bool) -> int:
        """The first trip since whose end one of the carry's flows has stayed as bad as it is."""
        replay = self.scope.replay
        test_consts, consts, start, scanned = self.loop.split(
            [replay.value(tensor) for tensor in self.node.inputs]
        )

        def ages(start: list[Any]) -> tuple[list[np.ndarray], int]:
            with replay.replaying(), replay.place.settings.on_device_of(self.node):
                since, grown = self._ages(test_consts, consts, start, scanned, trip + 1)
            return [to_host(x) for x in since], int(to_host(grown))

        since, grown = ages(start)
        if roughly:
            flow, self.carry = next(iter(self.carry.values())), SuspectMap()
            for k, tensor in enumerate(self.node.outputs[: self.loop.carries]):
                if is_inexact(tensor.dtype):
                    self.carry.add(k, flow.over(np.ones(tensor.shape, bool), self.node))
            return grown if grown <= trip else -1
        if fillers := [k for k, flow in self.carry.items() if (since[k][flow.mask] < 0).any()]:
            # They were bad from the start, but a filler may have been overwritten with worse.
            if self._could_hang([k for k in fillers if is_inexact(start[k].dtype)]):
                self._can_jump = False
                return trip
            mended = list(start)
            for k, flow in self.carry.items():
                if is_inexact(start[k].dtype):
                    mended[k] = jnp.where(flow.mask & (since[k] < 0), 1, start[k])
            since = [np.where((x < 0) & (y <= trip), y, x) for x, y in zip(since, ages(mended)[0])]
        # An element that has always been bad is a filler, unless there is nothing else to follow.
        times = np.concatenate([since[k][flow.mask] for k, flow in self.carry.items()])
        later = times[times >= 0]
        if not later.size:
            return -1
        target, carry, self.carry = min(int(later.min()), trip), self.carry, SuspectMap()
        for k, flow in carry.items():
            self.carry.add(k, flow.over(flow.mask & (np.minimum(since[k], trip) == target)))
            always = flow.over(flow.mask & (since[k] < 0))
            self.leaving.add(self.loop.test_consts + self.loop.consts + k, always)
        return target

    @functools.cached_property
    def _can_jump(self) -> bool:
        """Whether the loop can be run by itself, from its operands alone."""
        if self.scope.shards or uses_refs(self.node):
            return False
        return not any(isinstance(x, Missing) for x in self.scope.replay.fetch(self.node.inputs))

    def _could_hang(self, carries: list[int]) -> bool:
        """Whether other values in these parts of the carry could keep an inner loop from ending."""
        first = self.loop.test_consts + self.loop.consts
        reached = reached_by(self._step, [first + k for k in carries])
        return any(_may_loop(node) for node in reached if node is not self.node)

    @functools.cached_property
    def _ages(self) -> Callable[..., Any]:
        lost = missing_outputs(self._step, self.scope.replay.fetch(self.node.inputs))
        return jax.jit(functools.partial(_ages, self.loop, lost), compiler_options=_AS_IN_REPLAY)


def _ages(
    loop: Loop,
    lost: list[Loss],
    test_consts: Any,
    consts: Any,
    start: Any,
    scanned: Any,
    trips: Any,
) -> tuple[list[Any], Any]:
    """Run some trips. For each element of the carry, the trip that left it as bad as it ends.

    That is -1 if it began so, and `trips` if it ends well. The last result is the trip since which
    the carry has had more bad elements than it began with. The parts that are `lost`, as they come
    from a callback, are read by nothing and stay as they began.
    """

    def count(carry: list[Any]) -> Any:
        return sum(jnp.count_nonzero(_badness(x)) for x in carry if is_inexact(x.dtype))

    def step(trip: Any, state: Any) -> Any:
        carry, since, grown = state
        row = [x[_row(loop, trip)] for x in scanned]
        given = [None if reason else x for reason, x in zip(lost, carry)]
        results = run_quietly(loop.body, [*consts, *given, *row])
        after = [old if reason else new for reason, old, new in zip(lost, carry, results)]
        if loop.test and loop.test.results[0].shape:
            running = run_quietly(loop.test, [*test_consts, *given])[0]
            after = [jnp.where(_leading(running, x), x, y) for x, y in zip(after, carry)]
        changes = [_badness(x) != _badness(y) for x, y in zip(after, carry)]
        since = [jnp.where(changed, trip, x) for changed, x in zip(changes, since)]
        return after, since, jnp.where(count(after) > before, grown, trip + 1)

    before, since = count(start), [jnp.full_like(_badness(x), -1) for x in start]
    carry, since, grown = jax.lax.fori_loop(0, trips, step, (start, since, 0))
    return [jnp.where(_badness(x) > 0, age, trips) for x, age in zip(carry, since)], grown


def _badness(x: Any) -> Any:
    """2 for NaN, 1 for an infinity or a flag that is set, and otherwise 0."""
    if is_inexact(x.dtype):
        return jnp.where(jnp.isnan(x), 2, jnp.isinf(x)).astype(int)
    return x.astype(int) if x.dtype == np.bool_ else jnp.zeros(x.shape, int)


def _row(loop: Loop, trip: Any) -> Any:
    return loop.length - 1 - trip if loop.reverse else trip


def _leading(flags: Any, like: Any) -> Any:
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def _may_loop(node: Node) -> bool:
    """Whether a node holds a `while_loop`, or code that the graph does not show."""
    parts = [node, *(inner for body in node.bodies for inner in walk(body))]
    return any(getattr(part.inner, "test", None) or part.op in _HIDING_CODE for part in parts)


def _size(loop: Loop) -> int:
    """About how many operations one trip runs. A loop inside it may run any number."""
    return sum(_MOST_VISITS if isinstance(node.inner, Loop) else 1 for node in walk(loop.body))
