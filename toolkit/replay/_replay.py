"""Recomputing tensors from a graph and its inputs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence

import jax
import numpy as np

from .._compat import Value
from .._compat.meshes import Manual
from .._values import difference, is_deleted, is_numeric
from ..errors import UnavailableError
from ..graph import (
    IDENTITY,
    INPUT,
    Body,
    Branch,
    Excerpt,
    Loop,
    Missing,
    Node,
    PureBody,
    PureNode,
    Shards,
    Tensor,
    evaluate_node,
    failure,
    is_error_if,
    missing_outputs,
    not_rerun,
)
from ._ahead import Precompiler
from ._checkpoints import Checkpoints
from ._launch import ShardContext, is_opaque, split_among_shards
from ._memory import Memory
from ._schedule import execute
from ._settings import RunSettings

Supply = Callable[[Sequence[int]], Sequence[Value]]  # The arguments at these positions.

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
        arguments: Sequence[Value],
        memory: Memory | None = None,
        recorded: Sequence[Value] = (),
    ) -> None:
        self.body = body
        self.memory = memory or Memory()
        self.recorded = dict(zip(body.results, recorded))
        self.departures: dict[Tensor, str] = {}
        self.verdicts: dict[Tensor, bool] = {}  # Which tensors hold NaN or inf, once tested.
        self._supply: Supply = lambda positions: [arguments[i] for i in positions]
        self._key: Hashable = object()
        self.settings = RunSettings(body, arguments, recorded)
        self.context = ShardContext(self.memory, self.settings)
        self.replaying = self.settings.replaying
        self._compiler = Precompiler(self.context)
        self._checkpoints: Checkpoints | None = None  # Of the loop that was entered last.

    @functools.cached_property
    def pure(self) -> PureBody:
        return PureBody.of(self.body)

    def value(self, tensor: Tensor) -> Value:
        """A tensor of this body itself. Use `enter` for those of a body inside it."""
        return self.present(tensor, self.fetch([tensor])[0])

    def results(self) -> list[Value]:
        return list(map(self.present, self.body.results, self.fetch(self.body.results)))

    def iterations(self, node: Node) -> int:
        """How many times a loop's body ran, or on how many shards a `shard_map`'s did."""
        if not isinstance(node.inner, Loop):
            return Manual.of(node.params).size
        if jax.export.is_symbolic_dim(node.inner.length):
            raise UnavailableError(f"{node.name} has a symbolic length, so values are unavailable.")
        if node.inner.test is None:
            return node.inner.length
        key = self._key, node, self.context.shard
        if (count := self.memory.get(key)) is None:
            with self.replaying():
                count = self._loop(node).count(self.context)
            self.memory.put(key, available(f"The number of iterations of {node.name}", count))
        return count

    def enter(self, node: Node, index: int = 0, *, test: bool = False) -> Replay:
        """The replay of a call's body, the branch that was taken, an iteration or a shard.

        `index` counts in the order of running, so 0 is the last row of a reversed scan. With
        `test`, it is the replay of a `while_loop`'s test before that iteration.
        """
        pure = self.pure.of_node[node]
        if not isinstance(loop := node.inner, Loop):
            return self._enter(pure, lambda at: self.fetch([pure.inputs[i] for i in at]), index)
        test_consts, consts, carry, scanned = loop.split(range(len(pure.inputs)))
        inputs = [*test_consts, *carry] if test else [*consts, *carry, *scanned]

        def supply(positions: Sequence[int]) -> list[Value]:
            return self._loop(node).arguments(index, [inputs[i] for i in positions])

        return self._child(pure, 0 if test else -1, supply, index)

    def collect(self, node: Node, tensors: Sequence[Tensor]) -> list[Value]:
        """Tensors of a loop's own body in every iteration, stacked as they ran, or `Missing`s."""
        count, shard = self.iterations(node), self.context.shard
        found = {tensor: self.memory.get((self._key, node, tensor, shard)) for tensor in tensors}
        if new := [tensor for tensor, stacked in found.items() if stacked is None]:
            found.update(zip(new, self.enter(node, count - 1).fetch(new)))
        if new := [tensor for tensor in new if not isinstance(found[tensor], Missing)]:
            with self.replaying():
                for tensor, stacked in zip(new, self._loop(node).collect(new, count)):
                    found[tensor] = stacked = self.context.pick(stacked)
                    self.memory.put((self._key, node, tensor, shard), stacked, stacked.nbytes)
        return [found[tensor] for tensor in tensors]

    def prepare(self, loops: Sequence[Node]) -> None:
        """Compile, side by side, the programs that reach the iterations of some nested loops."""
        around = loops[-1].enclosing() if loops[1:] else []
        if around and not any(isinstance(node.inner, Shards) for node in around):
            bodies, found = [self.pure], []
            for node in *around, loops[-1]:
                found.append(next(body.of_node[node] for body in bodies if node in body.of_node))
                bodies = list(found[-1].bodies)
            with self.replaying():
                self._compiler.for_iterations([pure for pure in found if pure.node in loops])

    def fetch(self, tensors: Sequence[Tensor]) -> list[Value]:
        """Values or `Missing`s, as `present` takes them."""
        with self.replaying():
            found = dict(self.stream(tensors))
        for tensor, value in found.items():  # What was asked for is the last to be forgotten.
            self.keep(tensor, value)
        return [found[tensor] for tensor in tensors]

    def stream(
        self, tensors: Iterable[Tensor], keeping: Container[Tensor] | None = None
    ) -> Iterator[tuple[Tensor, Value]]:
        """Each tensor with its value, as soon as it is known. Only their ancestors are computed.

        Read it while `replaying`. A pass over everything gives `keeping`: then only those are
        remembered, and results are not compared with the run's.
        """
        wanted = dict.fromkeys(tensors)
        known: dict[Tensor, Value] = {}
        parameters: list[Tensor] = []

        def at_hand(tensor: Tensor) -> bool:
            if (value := self._at_hand(tensor)) is not None:
                known[tensor] = value
            elif tensor not in self.pure.maker:
                parameters.append(tensor)
            return value is not None

        nodes = self.pure.needed(wanted, at_hand)
        given = self._supply([self.pure.parameters[t] for t in parameters]) if parameters else ()
        for tensor, value in zip(parameters, given):
            known[tensor] = _usable(value)
            self.keep(tensor, known[tensor])
        yield from ((tensor, known[tensor]) for tensor in wanted if tensor in known)
        if not self.context.shard:
            self._compiler.for_outputs(nodes)
        for pure, results in execute(self.pure, nodes, known, self._compute, self.memory.room):
            for tensor, value in zip(pure.outputs, results):
                if keeping is None and tensor in self.recorded:
                    self._compare(tensor, value)
                if keeping is None or tensor in keeping:
                    self.keep(tensor, value)
                if tensor in wanted and tensor not in known:
                    yield tensor, value

    def keep(self, tensor: Tensor, value: Value) -> None:
        """Remember a value, for as long as the budget allows."""
        if not isinstance(value, Missing) and tensor.node.op != INPUT:
            self.memory.put((self._key, tensor), value, tensor.nbytes * self.context.copies)

    def present(self, tensor: Tensor, value: Value) -> Value:
        """A fetched value as an array. It raises `UnavailableError` for a `Missing`."""
        if isinstance(value, Missing) and (recorded := self.as_recorded(tensor)) is not None:
            value = recorded
        value = available(tensor.name, value)
        ready = isinstance(value, jax.Array) or not is_numeric(tensor.dtype)
        if ready and not self.context.shard:
            return value
        with self.replaying(), self.settings.on_device_of(tensor.node):
            if self.context.shard:
                return self.context.pick(value)
            return jax.device_put(np.asarray(value, tensor.dtype))

    def as_recorded(self, tensor: Tensor) -> Value:
        """What the run itself gave for a result, or None."""
        value = self.recorded.get(tensor)
        return None if isinstance(value, Missing) or is_deleted(value) else value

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
        if tensor in self.pure.parameters or tensor.node.stored is not None:
            return "it is an input or a stored value, which a replay does not compute."
        return None

    def release(self) -> None:
        self.memory.clear()
        self._checkpoints = None

    def _at_hand(self, tensor: Tensor) -> Value:
        stored = tensor.node.stored
        if (stored is None or self.context.shard) and tensor.node.is_callback:
            return not_rerun(tensor.node)
        if stored is None or tensor.slot >= len(stored) or self.context.shard:
            kept = self.memory.get((self._key, tensor))
            return None if is_deleted(kept) else kept  # Whoever was given it may have donated it.
        return _usable(stored[tensor.slot])

    def _compare(self, tensor: Tensor, value: Value) -> None:
        recorded = self.as_recorded(tensor)
        comparable = recorded is not None and not isinstance(value, Missing)
        if comparable and (how := difference(value, recorded)):
            self.departures[tensor] = how

    def _compute(self, pure: PureNode, args: list[Value]) -> Sequence[Value]:
        try:
            return self._apply(pure, args)
        except Exception as error:  # Such as running out of memory, or the run's own failure.
            return [failure(pure.node, error)] * len(pure.outputs)

    def _apply(self, pure: PureNode, args: list[Value]) -> Sequence[Value]:
        node, inner = pure.node, pure.node.inner
        if node.op != IDENTITY and not inner:  # Only an indexing operation reads an excerpt.
            args = [x.padded() if isinstance(x, Excerpt) else x for x in args]
        missing = next((x for x in args if isinstance(x, Missing)), None)
        if node.op == IDENTITY:
            return args
        if not inner:
            if missing:
                return [missing] * len(pure.outputs)
            if self.context.shard:
                return self.context.run(pure, args)
            self.memory.computed += 1
            with self.settings.placed(node):
                return evaluate_node(pure, args)[0]
        opaque = is_opaque(pure) and not missing
        diverges = isinstance(inner, Branch) and self.context.shard  # Each shard takes its own.
        if opaque or diverges or isinstance(inner, Loop | Shards):
            if all(reasons := missing_outputs(pure, args)):
                return reasons
            if self.context.advances(pure, args):
                return self._finish(pure, args)
            results = self.context.run(pure, args)
            return [reason or value for reason, value in zip(reasons, results)]
        if isinstance(inner, Branch) and isinstance(args[0], Missing) and not is_error_if(node):
            return [args[0]] * len(pure.outputs)
        child = self._enter(pure, lambda positions: [args[i] for i in positions])
        return child.fetch(child.pure.outputs)

    def _finish(self, pure: PureNode, args: list[Value]) -> Sequence[Value]:
        """Run a loop in strides, with the program that also reaches any iteration of it."""
        try:
            count, state = Checkpoints(pure, args, (self._key, pure.node), self.context).finish()
        except UnavailableError as error:
            return [Missing(str(error))] * len(pure.outputs)
        self.memory.put((self._key, pure.node, self.context.shard), count)
        return state

    def _enter(self, pure: PureNode, supply: Supply, shard: int = 0) -> Replay:
        node = pure.node
        if isinstance(node.inner, Shards):
            child = self._child(pure, 0, functools.partial(self._split, pure, supply))
            child.context = self.context.within(node, shard)
            return child
        if not isinstance(node.inner, Branch):
            return self._child(pure, 0, supply)
        chosen = 0 if is_error_if(node) else int(self.present(pure.inputs[0], supply([0])[0]))
        taken = min(max(chosen, 0), len(pure.bodies) - 1)
        return self._child(pure, taken, lambda positions: supply([i + 1 for i in positions]))

    def _split(self, pure: PureNode, supply: Supply, positions: Sequence[int]) -> list[Value]:
        found = []
        for i, value in zip(positions, supply(positions)):
            split = functools.partial(split_among_shards, pure.node, i)
            key = "split", Manual.of(pure.node.params), pure.node.params["in_specs"][i]
            if not isinstance(value, Missing):
                value = self.context.launch(key, split, [value], node=pure.node)
            found.append(value)
        return found

    def _child(self, pure: PureNode, which: int, supply: Supply, index: int = 0) -> Replay:
        """The replay of one run of one of a node's bodies. It shares this one's memory."""
        child = copy.copy(self)
        child.body, child.pure = pure.node.bodies[which], pure.bodies[which]
        child.recorded, child._checkpoints = {}, None
        child._supply, child._key = supply, (self._key, child.body, index)
        return child

    def _loop(self, node: Node) -> Checkpoints:
        found = self._checkpoints
        if found is None or found.node is not node:
            pure = self.pure.of_node[node]
            args = self.fetch(pure.inputs)
            found = self._checkpoints = Checkpoints(pure, args, (self._key, node), self.context)
        return found


def available(what: str, value: Value) -> Value:
    if isinstance(value, Missing):
        raise UnavailableError(f"{what} is unavailable: {value.reason}")
    return value


def _usable(value: Value) -> Value:
    return _DELETED if is_deleted(value) else value[...] if isinstance(value, jax.Ref) else value
