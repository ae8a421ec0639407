"""Following bad elements back through a loop, without visiting every iteration of a long one.

In a long loop, one compiled run notes when each element of the carry went bad, and the search jumps
to that iteration. An element that was bad from the start, like the -inf of a running maximum, is a
filler: it is suspected only when there is nothing else.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import Function, PyTree, Value, primitives
from ..._progress import awaited
from ..._values import is_inexact, is_numeric
from ...graph import Loop, Missing, Node, PureNode, advance, reached_by, walk
from ...replay import jit_as_written
from ._elements import to_host
from ._trail import Follow, Position, SuspectMap, Suspects

_HIDING_CODE = {*primitives.HOLD_CODE, "pallas_call"}  # Without a body, their code has no nodes.
_MOST_VISITS = 600  # In a loop that runs no more operations than this, every iteration is visited.
_MOST_JUMPS = 6  # After so many, the bad elements must be moving about in the carry.


def through_loop(
    position: Position, node: Node, by_slot: SuspectMap[int], follow: Follow
) -> SuspectMap[int]:
    """The suspects of a loop's operands, given those of its outputs."""
    rewind = _Rewind(position, node, by_slot, follow)
    return rewind.run(rewind.count - 1)


def out_of_loop(inside: Position, by_slot: SuspectMap[int], follow: Follow) -> SuspectMap[int]:
    """The suspects of a loop's operands, given those of its body's or its test's parameters."""
    assert inside.parent and inside.node
    rewind = _Rewind(inside.parent, inside.node, SuspectMap(), follow)
    if inside.is_test:
        consts = rewind.loop.test_consts
        for i, suspects in by_slot.items():
            (rewind.leaving if i < consts else rewind.carry).add(
                i if i < consts else i - consts, suspects
            )
    else:
        rewind.pass_back(inside.number, by_slot)
    return rewind.run(inside.number - 1)


class _Rewind:
    """Walks back over the iterations of one run of a loop."""

    def __init__(
        self, position: Position, node: Node, by_slot: SuspectMap[int], follow: Follow
    ) -> None:
        assert isinstance(node.inner, Loop)
        self.position, self.node, self.loop, self.follow = position, node, node.inner, follow
        self.carry = SuspectMap(
            {k: suspects for k, suspects in by_slot.items() if k < self.loop.carries}
        )
        self.stacked = {k: suspects for k, suspects in by_slot.items() if k >= self.loop.carries}
        self._pure = position.replay.pure.of_node[node]
        self.leaving = SuspectMap[int]()
        self.rows: dict[int, Suspects] = {}  # Of the scanned arrays. Their masks change in place.

    @functools.cached_property
    def count(self) -> int:
        return self.position.replay.iterations(self.node)

    def run(self, iteration: int) -> SuspectMap[int]:
        is_long = iteration > 2 and iteration * _size(self.loop) > _MOST_VISITS
        carry, stacked = self.carry, self.stacked
        for start in self._iterations_to_visit() if is_long and stacked else [iteration]:
            self.carry, self.stacked = carry if start == iteration else SuspectMap(), stacked
            self._rewind(start, is_long)
        return SuspectMap({**self.leaving, **self.rows})

    def _iterations_to_visit(self) -> list[int]:
        """Where to look at the stacked results, last first. The trouble began at the first bad row.

        Its infinities may only be a mask, so then the first row with others counts, and the last.
        """
        firsts, others = [], set[int]()
        for suspects in self.stacked.values():
            rows = suspects.mask.reshape(self.count, -1)[:: -1 if self.loop.reverse else 1]
            bad = np.flatnonzero(rows.any(axis=1)).tolist()
            firsts.append(bad[0])
            if suspects.toward and np.isinf(suspects.toward.value):
                new = np.flatnonzero((rows & ~rows[bad[0]]).any(axis=1)).tolist()
                others.update((bad[0], *new[:1], bad[-1]))
        return sorted({min(firsts), *others}, reverse=True)

    def _rewind(self, iteration: int, is_long: bool) -> None:
        jumps = 0
        while iteration >= 0 and (self.carry or self.stacked):
            self._visit(iteration)
            iteration -= 1
            if is_long:
                self.stacked = {}
                if self.carry and iteration > 0 and self._can_jump:
                    iteration, jumps = self._jump(iteration, jumps >= _MOST_JUMPS), jumps + 1
        for k, suspects in self.carry.items():
            self.leaving.add(self.loop.test_consts + self.loop.consts + k, suspects)

    def _visit(self, iteration: int) -> None:
        loop, by_slot, self.carry = self.loop, self.carry, SuspectMap()
        for k, suspects in self.stacked.items():
            by_slot.add(k, suspects.over(suspects.mask[_row(loop, iteration)]))
        if not by_slot:
            return
        inside = self.position.enter(self.node, iteration)
        if loop.test and loop.test.results[0].shape:  # Under vmap, a finished example stands still.
            test = self.position.enter(self.node, iteration, test=True)
            running = test.array(loop.test.results[0])
            for k, suspects in list(by_slot.items()):
                self.carry.add(k, suspects.over(suspects.mask & ~_leading(running, suspects.mask)))
                by_slot[k] = suspects.over(suspects.mask & _leading(running, suspects.mask))
        self.pass_back(iteration, self.follow(inside, by_slot))

    def pass_back(self, iteration: int, by_slot: SuspectMap[int]) -> None:
        """Pass the suspects of the body's parameters to the operands, or one iteration back."""
        loop = self.loop
        for i, suspects in by_slot.items():
            operand = loop.test_consts + i
            if i < loop.consts:
                self.leaving.add(operand, suspects)
            elif i < loop.consts + loop.carries:
                self.carry.add(i - loop.consts, suspects)
            else:
                known = self.rows.get(operand)
                mask = known.mask if known else np.zeros(self.node.inputs[operand].shape, bool)
                mask[_row(loop, iteration)] = suspects.mask
                self.rows[operand] = suspects.over(mask)

    def _jump(self, iteration: int, roughly: bool) -> int:
        """The first iteration since which a suspect in the carry has stayed as bad as it is.

        With `roughly` it is the one since which the carry as a whole has been worse than it began.
        """
        if roughly and not any(is_inexact(self.node.outputs[k].dtype) for k in self.carry):
            return -1  # It is a counter, which changes in every iteration.
        replay = self.position.replay
        args = [replay.value(tensor) for tensor in self.node.inputs]
        start = self.loop.split(args)[2]

        def ages(start: list[Value]) -> tuple[list[np.ndarray], int]:
            with replay.replaying(), replay.settings.on_device_of(self.node):
                found = self._ages(self._pure.with_state(args, start), np.int32(iteration + 1))
            since, grown = awaited(f"Running {self.node.name}", found)
            return [to_host(x) for x in since], int(to_host(grown))

        since, grown = ages(start)
        if roughly:
            suspects, self.carry = next(iter(self.carry.values())), SuspectMap()
            for k, tensor in enumerate(self.node.outputs[: self.loop.carries]):
                if is_inexact(tensor.dtype):
                    self.carry.add(k, suspects.over(np.ones(tensor.shape, bool), self.node))
            return grown if grown <= iteration else -1
        floats = ((k, suspects) for k, suspects in self.carry.items() if is_inexact(start[k].dtype))
        if fillers := [k for k, suspects in floats if (since[k][suspects.mask] < 0).any()]:
            # They were bad from the start, but a filler may have been overwritten with worse.
            if self._could_hang(fillers):
                self._can_jump = False
                return iteration
            repaired = list(start)
            for k, suspects in self.carry.items():
                if is_inexact(start[k].dtype):
                    repaired[k] = jnp.where(suspects.mask & (since[k] < 0), 1, start[k])
            since = [
                np.where((x < 0) & (y <= iteration), y, x) for x, y in zip(since, ages(repaired)[0])
            ]
        # Fillers leave the loop as suspects of its operands.
        times = np.concatenate([since[k][suspects.mask] for k, suspects in self.carry.items()])
        later = times[times >= 0]
        if not later.size:
            return -1
        target, carry, self.carry = min(int(later.min()), iteration), self.carry, SuspectMap()
        for k, suspects in carry.items():
            self.carry.add(
                k, suspects.over(suspects.mask & (np.minimum(since[k], iteration) == target))
            )
            always = suspects.over(suspects.mask & (since[k] < 0))
            self.leaving.add(self.loop.test_consts + self.loop.consts + k, always)
        return target

    @functools.cached_property
    def _can_jump(self) -> bool:
        """Whether the loop can be run by itself, from its operands alone."""
        if self.position.shards or self.node.uses_refs:
            return False
        return not any(isinstance(x, Missing) for x in self.position.replay.fetch(self.node.inputs))

    def _could_hang(self, carries: list[int]) -> bool:
        """Whether other values in these parts of the carry could keep an inner loop from ending."""
        first = self.loop.test_consts + self.loop.consts
        reached = reached_by(self._pure, [first + k for k in carries])
        return any(_may_loop(node) for node in reached)

    @functools.cached_property
    def _ages(self) -> Function:
        return jit_as_written(functools.partial(_ages, self._pure))


def _ages(pure: PureNode, args: list[Value], count: Value) -> tuple[list[Value], Value]:
    """For each element of the carry, which of `count` iterations left it as bad as it ends.

    That is -1 if it began so, and `count` if it ends well. For a flag or a code it is the last
    that changed it. The last result is the iteration since
    which the carry has had more bad elements than it began with. The parts that are missing, as
    they come from a callback, count as they began.
    """
    start = pure.loop.split(args)[2]

    def filled(carry: list[Value]) -> list[Value]:
        return [first if x is None else x for first, x in zip(start, carry)]

    def bad(carry: list[Value]) -> Value:
        return sum(jnp.count_nonzero(_badness(x)) for x in carry if is_inexact(x.dtype))

    def note(ages: PyTree, iteration: Value, before: list[Value], after: list[Value]) -> PyTree:
        (since, grown), before, after = ages, filled(before), filled(after)
        changes = [_badness(x) != _badness(y) for x, y in zip(after, before)]
        since = [jnp.where(changed, iteration, x) for changed, x in zip(changes, since)]
        return since, jnp.where(bad(after) > bad_at_start, grown, iteration + 1)

    zero, bad_at_start = np.int32(0), bad(start)
    initial = [jnp.full_like(_badness(x), -1) for x in start], zero
    _, end, (since, grown) = advance(
        pure, args, zero, count, test=False, fold=note, initial=initial
    )
    ends = zip(filled(end), since)
    return [
        jnp.where(jnp.isfinite(x), count, age) if is_inexact(x.dtype) else age for x, age in ends
    ], grown


def _badness(x: Value) -> jax.Array:
    """2 for NaN, 1 for an infinity and 0 for any other float. A flag or a code is its own."""
    if is_inexact(x.dtype):
        return jnp.where(jnp.isnan(x), 2, jnp.isinf(x)).astype(np.int32)
    return x.astype(np.int32) if is_numeric(x.dtype) else jnp.zeros(x.shape, np.int32)


def _row(loop: Loop, iteration: int) -> int:
    return loop.length - 1 - iteration if loop.reverse else iteration


def _leading(flags: np.ndarray, like: np.ndarray) -> np.ndarray:
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def _may_loop(node: Node) -> bool:
    """Whether a node holds a `while_loop`, or code that the graph does not show."""
    parts = [node, *(inner for body in node.bodies for inner in walk(body))]
    return any(getattr(p.inner, "test", None) if p.inner else p.op in _HIDING_CODE for p in parts)


def _size(loop: Loop) -> int:
    """About how many operations one iteration runs. A loop inside it may run any number."""
    return sum(_MOST_VISITS if isinstance(node.inner, Loop) else 1 for node in walk(loop.body))
