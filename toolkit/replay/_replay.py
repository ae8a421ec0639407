"""Recomputing tensors from a graph and its inputs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs
from .._compat.meshes import Manual
from .._values import difference, is_numeric
from ..errors import UnavailableError
from ..graph import (
    IDENTITY,
    Body,
    Branch,
    Call,
    Excerpt,
    Loop,
    Missing,
    Node,
    PureBody,
    PureNode,
    Tensor,
    failure,
    is_callback,
    is_error_if,
    missing_outputs,
    not_rerun,
)
from . import _programs
from ._ahead import compile_ahead
from ._checkpoints import Checkpoints
from ._launch import ShardContext, split_among_shards
from ._memory import Memory
from ._schedule import execute
from ._settings import Settings

Supply = Callable[[Sequence[int]], Sequence[Any]]  # The arguments at these positions.

_DELETED = Missing(
    "an input was deleted after the step ran, probably by a call that it was donated to. "
    "Debug the step on copies of its arguments."
)


class Replay:
    """The values of one run of one body. It never repeats an effect.

    Where a replay departs from the `recorded` results, `departures` says how.
    """

    def __init__(
        self,
        body: Body,
        arguments: Sequence[Any],
        memory: Memory | None = None,
        recorded: Sequence[Any] = (),
    ) -> None:
        self.body = body
        self.memory = memory or Memory()
        self.recorded = dict(zip(body.results, recorded))
        self.departures: dict[Tensor, str] = {}
        self.verdicts: dict[Tensor, bool] = {}  # Which tensors hold NaN or inf, once tested.
        self._supply: Supply = lambda positions: [arguments[i] for i in positions]
        self._key: Hashable = object()
        self.place = ShardContext(self.memory, Settings(body, arguments, recorded))
        self.replaying = self.place.settings.replaying
        self._trips: Checkpoints | None = None  # Of the loop that was entered last.

    @functools.cached_property
    def plan(self) -> PureBody:
        return PureBody(self.body)

    def value(self, tensor: Tensor) -> Any:
        """A tensor of this body itself. Use `enter` for those of a body inside it."""
        return self.present(tensor, self.fetch([tensor])[0])

    def results(self) -> list[Any]:
        return list(map(self.present, self.body.results, self.fetch(self.body.results)))

    def iterations(self, node: Node) -> int:
        """How many times a loop's body ran, or on how many shards a `shard_map`'s did."""
        if not isinstance(node.inner, Loop):
            return Manual.of(node.params).size
        if jax.export.is_symbolic_dim(node.inner.length):
            raise UnavailableError(f"{node.name} has a symbolic length, so values are unavailable.")
        if node.inner.test is None:
            return node.inner.length
        key = self._key, node, self.place.shard
        if (count := self.memory.get(key)) is None:
            with self.replaying():
                count = self._loop(node).count(self.place)
            self.memory.put(key, available(f"The number of iterations of {node.name}", count))
        return count

    def enter(self, node: Node, trip: int = 0, *, test: bool = False) -> Replay:
        """The run of a call's body, of the branch that was taken, of one trip round a loop (or of
        the `test` before it), or of one shard of a `shard_map`.

        Trips count in the order in which they ran, so trip 0 of a reversed scan reads the last row.
        """
        step = self.plan.of_node[node]
        if not isinstance(loop := node.inner, Loop):
            return self._enter(step, lambda at: self.fetch([step.inputs[i] for i in at]), trip)
        test_consts, consts, carry, scanned = loop.split(range(len(step.inputs)))
        inputs = [*test_consts, *carry] if test else [*consts, *carry, *scanned]

        def supply(positions: Sequence[int]) -> list[Any]:
            return self._loop(node).arguments(trip, [inputs[i] for i in positions])

        return self._child(step.plans[0 if test else -1], supply, trip)

    def collect(self, node: Node, tensor: Tensor) -> Any:
        """A tensor of a loop's own body in every trip, stacked by one compiled program."""
        count, key = self.iterations(node), (self._key, node, tensor, self.place.shard)
        if (stacked := self.memory.get(key)) is None:
            self.enter(node, count - 1).value(tensor)  # It raises, if there is a reason to.
            with self.replaying():
                stacked = self.place.pick(self._loop(node).collect(tensor, count))
            self.memory.put(key, stacked, stacked.nbytes)
        return stacked

    def fetch(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Values or `Missing`s, as `present` takes them."""
        with self.replaying():
            found = dict(self.stream(tensors))
        for tensor, value in found.items():  # What was asked for is the last to be forgotten.
            self.keep(tensor, value)
        return [found[tensor] for tensor in tensors]

    def stream(
        self, tensors: Iterable[Tensor], keeping: Container[Tensor] | None = None
    ) -> Iterator[tuple[Tensor, Any]]:
        """Each tensor with its value, as soon as it is known. Only their ancestors are computed.

        Read it while `replaying`. A pass over everything gives `keeping`: then only those are
        remembered, and results are not compared with the run's.
        """
        wanted = dict.fromkeys(tensors)
        known: dict[Tensor, Any] = {}
        steps, parameters = set(), []
        seen, stack = set(wanted), list(wanted)
        while stack:
            tensor = stack.pop()
            if (value := self._at_hand(tensor)) is not None:
                known[tensor] = value
            elif (step := self.plan.maker.get(tensor)) is None:
                parameters.append(tensor)
            elif step not in steps:
                steps.add(step)
                stack += [t for t in dict.fromkeys(step.inputs) if t not in seen]
                seen.update(step.inputs)
        given = self._supply([self.plan.parameters[t] for t in parameters]) if parameters else ()
        for tensor, value in zip(parameters, given):
            known[tensor] = _usable(value)
            self.keep(tensor, known[tensor])
        yield from ((tensor, known[tensor]) for tensor in wanted if tensor in known)
        order = sorted(steps, key=lambda step: step.position)
        self._compile_ahead(order, known.values())
        for step, results in execute(order, known, self._compute, self.memory.room):
            for tensor, value in zip(step.outputs, results):
                if keeping is None and tensor in self.recorded:
                    self._compare(tensor, value)
                if keeping is None or tensor in keeping:
                    self.keep(tensor, value)
                if tensor in wanted and tensor not in known:
                    yield tensor, value

    def keep(self, tensor: Tensor, value: Any) -> None:
        if not isinstance(value, Missing) and tensor.node.op != "input":
            self.memory.put((self._key, tensor), value, tensor.nbytes * self.place.copies)

    def present(self, tensor: Tensor, value: Any) -> Any:
        """A fetched value as an array. It raises `UnavailableError` for a `Missing`."""
        if isinstance(value, Missing) and (recorded := self.as_recorded(tensor)) is not None:
            value = recorded
        value = available(tensor.name, value)
        ready = isinstance(value, jax.Array) or not is_numeric(tensor.dtype)
        if ready and not self.place.shard:
            return value
        with self.replaying(), self.place.settings.on_device_of(tensor.node):
            if self.place.shard:
                return self.place.pick(value)
            return jax.device_put(np.asarray(value, tensor.dtype))

    def as_recorded(self, tensor: Tensor) -> Any:
        """What the run itself gave for a result, or None."""
        value = self.recorded.get(tensor)
        return None if isinstance(value, Missing) or _is_deleted(value) else value

    def check(self) -> dict[Tensor, str | None]:
        """Replay the results, which fills `departures`.

        For each result it gives the reason why it could not be compared, or None if it was.
        """
        reasons = {tensor: self._why_incomparable(tensor) for tensor in self.body.results}
        tensors = [tensor for tensor, reason in reasons.items() if not reason]
        with self.replaying():
            for tensor, value in self.stream(tensors, keeping=()):
                self._compare(tensor, value)
                reasons[tensor] = value.reason if isinstance(value, Missing) else None
        return reasons

    def _why_incomparable(self, tensor: Tensor) -> str | None:
        if self.as_recorded(tensor) is None:
            return getattr(self.recorded.get(tensor), "reason", "the run's own value was deleted.")
        while tensor.node.op == IDENTITY:
            tensor = tensor.node.inputs[tensor.slot]
        if tensor in self.plan.parameters or tensor.node.stored is not None:
            return "it is an input or a stored value, which a replay does not compute."
        return None

    def release(self) -> None:
        self.memory.clear()
        self._trips = None

    def _at_hand(self, tensor: Tensor) -> Any:
        stored = tensor.node.stored
        if (stored is None or self.place.shard) and is_callback(tensor.node):
            return not_rerun(tensor.node)
        if stored is None or tensor.slot >= len(stored) or self.place.shard:
            kept = self.memory.get((self._key, tensor))
            return None if _is_deleted(kept) else kept  # Whoever was given it may have donated it.
        return _usable(stored[tensor.slot])

    def _compare(self, tensor: Tensor, value: Any) -> None:
        recorded = self.as_recorded(tensor)
        comparable = recorded is not None and not isinstance(value, Missing)
        if comparable and (how := difference(value, recorded)):
            self.departures[tensor] = how

    def _compile_ahead(self, steps: Sequence[PureNode], values: Iterable[Any]) -> None:
        if len(steps) < 32 or self.place.shard or any(getattr(x, "committed", 0) for x in values):
            return
        jobs: dict[Hashable, Callable[[], None]] = {}
        for step in steps:
            node = step.node
            if _is_opaque(step) or (node.primitive and not node.inner and not node.effectful):
                key = step.form, node.device, *[tensor.aval for tensor in step.inputs]
                jobs[key] = functools.partial(self._compile, step)
        compile_ahead(jobs)

    def _compile(self, step: PureNode) -> None:
        node = step.node
        if node.inner:
            self.place.compile(step.form, functools.partial(_programs.run_step, step), node)
        else:
            with self.place.settings.placed(node), node.context.manager:
                jaxprs.compile_eager(node.primitive, [t.aval for t in node.inputs], node.params)

    def _compute(self, step: PureNode, args: list[Any]) -> Sequence[Any]:
        try:
            return self._apply(step, args)
        except Exception as error:  # Such as running out of memory, or the run's own failure.
            return [failure(step.node, error)] * len(step.outputs)

    def _apply(self, step: PureNode, args: list[Any]) -> Sequence[Any]:
        node, inner = step.node, step.node.inner
        if node.op != IDENTITY and not inner:  # Only an indexing operation reads an excerpt.
            args = [x.padded() if isinstance(x, Excerpt) else x for x in args]
        missing = next((x for x in args if isinstance(x, Missing)), None)
        run = functools.partial(_programs.run_step, step)
        if node.op == IDENTITY:
            return args
        if not inner:
            if missing:
                return [missing] * len(step.outputs)
            if self.place.shard:
                return self.place.launch(step.form, run, args, node=node)
            self.memory.computed += 1
            with self.place.settings.placed(node):
                return run(args)
        opaque = _is_opaque(step) and not missing
        diverges = isinstance(inner, Branch) and self.place.shard  # Each shard takes its own.
        if opaque or diverges or isinstance(inner, Loop) or node.op == "shard_map":
            if all(lost := missing_outputs(step, args)):
                return lost
            results = self.place.launch(step.form, run, args, node=node)
            return [reason or value for reason, value in zip(lost, results)]
        if isinstance(inner, Branch) and isinstance(args[0], Missing) and not is_error_if(node):
            return [args[0]] * len(step.outputs)
        child = self._enter(step, lambda positions: [args[i] for i in positions])
        return child.fetch(child.plan.results)

    def _enter(self, step: PureNode, supply: Supply, shard: int = 0) -> Replay:
        node = step.node
        if node.op == "shard_map":
            child = self._child(step.plans[0], functools.partial(self._split, step, supply))
            child.place = self.place.within(node, shard)
            return child
        if not isinstance(node.inner, Branch):
            return self._child(step.plans[0], supply)
        index = 0 if is_error_if(node) else int(self.present(step.inputs[0], supply([0])[0]))
        plan = step.plans[min(max(index, 0), len(step.plans) - 1)]
        return self._child(plan, lambda positions: supply([i + 1 for i in positions]))

    def _split(self, step: PureNode, supply: Supply, positions: Sequence[int]) -> list[Any]:
        found = []
        for i, value in zip(positions, supply(positions)):
            split = functools.partial(split_among_shards, step.node, i)
            form = "split", Manual.of(step.node.params), step.node.params["in_specs"][i]
            lost = isinstance(value, Missing)
            found.append(value if lost else self.place.launch(form, split, [value], node=step.node))
        return found

    def _child(self, plan: PureBody, supply: Supply, trip: int = 0) -> Replay:
        child = copy.copy(self)
        child.body, child.plan, child.recorded, child._trips = plan.body, plan, {}, None
        child._supply, child._key = supply, (self._key, plan.body, trip)
        return child

    def _loop(self, node: Node) -> Checkpoints:
        trips = self._trips
        if trips is None or trips.step.node is not node:
            step = self.plan.of_node[node]
            args = self.fetch(step.inputs)
            trips = self._trips = Checkpoints(step, args, (self._key, node), self.place)
        return trips


def _is_opaque(step: PureNode) -> bool:
    """Whether it is a library's call, which runs as one program."""
    inner = step.node.inner
    return isinstance(inner, Call) and inner.library and not step.node.effectful


def available(what: str, value: Any) -> Any:
    if isinstance(value, Missing):
        raise UnavailableError(f"{what} is unavailable: {value.reason}")
    return value


def _usable(value: Any) -> Any:
    return _DELETED if _is_deleted(value) else value[...] if isinstance(value, jax.Ref) else value


def _is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.is_deleted()
