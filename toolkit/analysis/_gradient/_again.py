"""Differentiating part of a recorded run again, as far as the cotangents that it computed."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...errors import UnavailableError
from ...graph import (
    IDENTITY,
    Body,
    Branch,
    Call,
    Excerpt,
    Loop,
    Node,
    Shards,
    Tensor,
    ancestors,
    apply_node,
    is_float,
    run_body,
    switch,
    walk,
)
from ...replay import Replay, enclosing, loops_around


class RuleError(UnavailableError):
    """Differentiating afresh could give another number than the program's own rules do."""


@dataclasses.dataclass(frozen=True)
class Region:
    """The nodes of one body between some tensors and the `ends`, whose gradients are known."""

    body: Body
    targets: Sequence[Tensor]
    nodes: Sequence[Node]
    ends: Sequence[Tensor]
    tensors: Collection[Tensor]  # Those that vary with the targets, apart from the ends.


def lifted(tensor: Tensor, body: Body) -> Node:
    """The node of `body` that makes a tensor, or that holds the one that does."""
    holder = body.nodes[0].parent
    return next(node for node in (*enclosing(tensor.node), tensor.node) if node.parent is holder)


def region_of(
    body: Body, targets: Sequence[Tensor], loss: Tensor, through: Collection[Tensor] = ()
) -> Region:
    """Paths end at `loss`, or at the first tensor with a cotangent of it that is not `through`."""
    here = loss.node.parent is body.nodes[0].parent
    roots = [loss] if here else [tensor for tensor in body.results if tensor.phase == "forward"]
    holders = {
        lifted(tensor, body) for tensor in targets if tensor.node.parent is not body.nodes[0].parent
    }
    varying, nodes, ends = set(targets), [], []
    for node in ancestors(body.nodes, roots):
        if node.op != "stop_gradient" and (node in holders or not varying.isdisjoint(node.inputs)):
            outputs = [t for t in node.outputs if is_float(t)]
            if node.op == IDENTITY:
                outputs = [t for t in outputs if node.inputs[t.slot] in varying]
            nodes += [node] * bool(outputs or node.effectful)
        else:
            if not varying.isdisjoint(_computed_for(node)):
                raise RuleError(f"it is inside {node.name}, which has a custom derivative")
            outputs = [t for t in node.outputs if t in varying]
        for tensor in outputs:
            known = tensor.loss is loss and tensor not in through
            if tensor is loss or (known and node in nodes[-1:]):
                ends.append(tensor)
                varying.discard(tensor)
            else:
                varying.add(tensor)
    if not here and not varying.isdisjoint(roots):
        raise RuleError("it passes out of its loop or branch where no gradient was kept")
    given = {t for node in nodes for t in node.inputs} - varying
    needed = ancestors(nodes, ends, given.difference(ends))
    return Region(body, targets, needed, ends, varying)


def check_rules(region: Region) -> None:
    """Raise unless differentiating the region's nodes follows the rules that the program has."""
    for tensor in region.targets:
        for outer in enclosing(tensor.node):
            within = lifted(tensor, region.body) in (*enclosing(outer), outer)
            if within and (_has_rule(outer) or outer.op == "shard_map"):
                kind = "is a shard_map" if outer.op == "shard_map" else "has a custom derivative"
                raise RuleError(f"it is inside {outer.name}, which {kind}")
    for node in (part for outer in region.nodes for part in _parts(outer)):
        if node.from_rule and node.phase == "forward":
            raise RuleError(
                f"it would pass through {node.name}, where a custom rule acted that is no longer "
                "in the graph"
            )
        if node.effectful and (_has_rule(node) or (node.outputs and not node.inner)):
            raise RuleError(f"it would run {node.name} again, which has an effect")


def _parts(node: Node) -> Iterator[Node]:
    yield node
    for body in node.bodies:
        yield from walk(body)


def _has_rule(node: Node) -> bool:
    name = node.primitive.name if node.primitive else node.op
    return name in ("custom_jvp_call", "custom_vjp_call")


def _computed_for(node: Node) -> list[Tensor]:
    """Lazy mode runs a custom function's code in line, and hands the results to its rule's node."""
    if not (_has_rule(node) and node.inner) or node.bodies[0].nodes != node.bodies[0].parameters:
        return []
    handed = node.inputs[: node.params.get("num_consts", 0)]
    return [tensor.node.inputs[0] for tensor in handed if tensor.node.op == "stop_gradient"]


class Pullback:
    """The gradients of a region's targets, each with a leading axis for each loop around it."""

    def __init__(self, region: Region) -> None:
        self._region = region
        made = {tensor for node in region.nodes for tensor in node.outputs}
        read = [*(t for node in region.nodes for t in node.inputs), *region.ends]
        self._given = [tensor for tensor in dict.fromkeys(read) if tensor not in made]
        self._holders = {n for tensor in region.targets for n in enclosing(tensor.node)}
        self._compiled = jax.jit(self._pull, static_argnums=0)

    def __call__(self, replay: Replay, cotangents: Sequence[Any]) -> list[Any]:
        loops = (n for n in self._region.nodes if isinstance(n.inner, Loop) and n.inner.test)
        trips = tuple((node, replay.iterations(node)) for node in loops)
        # The derivative of indexing does not depend on the elements that a saved file left out.
        given = (x.padded() if isinstance(x, Excerpt) else x for x in replay.fetch(self._given))
        values = list(map(replay.present, self._given, given))
        try:
            return self._compiled(trips, values, cotangents)
        except (NotImplementedError, TypeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise RuleError(f"JAX cannot differentiate the code in between ({reason})") from None

    def _pull(self, trips: Any, values: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        region, counts = self._region, dict(trips)
        outside = len(loops_around(region.body.nodes[0]))

        def nudged(nudges: Sequence[Any]) -> list[Any]:
            runner = _Runner(dict(zip(region.targets, nudges)), self._holders, counts)
            found = {t: runner.nudge(t, x) for t, x in zip(self._given, values)}
            ends = {t: found[t] for t in region.ends if t in found}
            for node in region.nodes:
                for tensor, x in zip(node.outputs, runner(node, [found[t] for t in node.inputs])):
                    if tensor in stops:
                        ends[tensor], x = x, jax.lax.stop_gradient(x)
                    found[tensor] = x
            return [ends[tensor] for tensor in region.ends]

        stops, zeros = set(region.ends), []
        for tensor in region.targets:
            lengths = [_length(node, counts) for node in loops_around(tensor.node)[outside:]]
            zeros.append(jnp.zeros((*lengths, *tensor.shape), tensor.dtype))
        results, pull = jax.vjp(nudged, zeros)
        return pull(
            [jnp.broadcast_to(c, x.shape).astype(x.dtype) for c, x in zip(cotangents, results)]
        )[0]


def _length(node: Node, counts: Mapping[Node, int]) -> int:
    assert isinstance(node.inner, Loop)
    if node.inner.test and node not in counts:
        raise ValueError(f"{node.name} is a while_loop inside another body")
    return counts.get(node, node.inner.length)


@dataclasses.dataclass(frozen=True)
class _Runner:
    """An `apply` that adds a zero to each target, so that JAX can differentiate by that zero."""

    nudges: Mapping[Tensor, Any]
    holders: Collection[Node]
    counts: Mapping[Node, int]  # How often each `while_loop` ran, which makes it a `scan`.
    index: tuple[Any, ...] = ()

    def nudge(self, tensor: Tensor, value: Any) -> Any:
        return value + self.nudges[tensor][self.index] if tensor in self.nudges else value

    def __call__(self, node: Node, args: Sequence[Any]) -> list[Any]:
        inner = node.inner
        if node.effectful and not inner:
            return []
        if isinstance(inner, Loop) and (node in self.holders or node in self.counts):
            results: Sequence[Any] = self._scan(node, inner, args)
        elif isinstance(inner, Branch) and node in self.holders:
            branches = [lambda *xs, body=body: self._run(body, xs) for body in inner.bodies]
            results = switch(node, branches, args)
        elif isinstance(inner, Call | Shards) and node in self.holders:
            results = self._run(inner.body, args)
        else:
            results = apply_node(node, args, self)
        return list(map(self.nudge, node.outputs, results))

    def _run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        return run_body(
            body, [self.nudge(p.outputs[0], x) for p, x in zip(body.parameters, args)], self
        )

    def _scan(self, node: Node, loop: Loop, args: Sequence[Any]) -> list[Any]:
        _, consts, start, scanned = loop.split(args)

        def step(state: tuple[Any, list[Any]], row: list[Any]) -> Any:
            trip, carry = state
            runner = dataclasses.replace(self, index=(*self.index, trip))
            results = runner._run(loop.body, [*consts, *carry, *row])
            return (trip + 1, results[: loop.carries]), results[loop.carries :]

        length = _length(node, self.counts)
        (_, carry), stacked = jax.lax.scan(step, (0, start), scanned, length, loop.reverse)
        return [*carry, *stacked]
