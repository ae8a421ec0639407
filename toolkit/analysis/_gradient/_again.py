"""Differentiating part of a recorded run again, as far as the cotangents that it computed."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp

from ..._cache import Cache
from ..._compat import Value
from ..._progress import awaited, report
from ...errors import UnavailableError
from ...graph import (
    IDENTITY,
    Body,
    Excerpt,
    Loop,
    Node,
    PureBody,
    Shards,
    Tap,
    Tensor,
    ancestors,
    evaluate,
    is_float,
)
from ...replay import Replay, loops_around


class RuleError(UnavailableError):
    """Differentiating again could give another number than the program's own rules do."""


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
    return next(node for node in (*tensor.node.enclosing(), tensor.node) if node.parent is holder)


def region_of(
    body: Body, targets: Sequence[Tensor], loss: Tensor, through: Collection[Tensor] = ()
) -> Region:
    """The part of a body to differentiate again, for the gradients of `targets`.

    A path ends at `loss`, or sooner at a tensor whose cotangent of `loss` the run computed. It goes
    on past those that are in `through`.
    """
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
            if not varying.isdisjoint(node.inlined_results):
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
    if writer := _ref_on_the_way(body, {*targets}, holders, ends, roots if here else None):
        raise RuleError(f"{writer.name} may put it in a ref, which is read later")
    given = {t for node in nodes for t in node.inputs} - varying
    needed = ancestors(nodes, ends, given.difference(ends))
    return Region(body, targets, needed, ends, varying)


def _ref_on_the_way(
    body: Body,
    varying: set[Tensor],
    holders: Collection[Node],
    ends: Collection[Tensor],
    roots: Sequence[Tensor] | None,
) -> Node | None:
    """A node that gives a varying value to a ref which `roots` read or, without those, to any.

    No edge leads from a write to a read, and outside `jit` each use of a ref is another input. So
    refs of one type count as the same.
    """
    needed = set(ancestors(body.nodes, roots or ()))
    writers = {(t.shape, t.dtype): t.node for t in varying if t.is_ref}
    for node in body.nodes:
        parts = list(node.parts()) if node.effectful else [node] * bool(node.inputs)
        refs = [(t.shape, t.dtype) for n in parts for t in (*n.inputs, *n.outputs) if t.is_ref]
        writer = next((writers[ref] for ref in refs if ref in writers), None)
        if writer and node in needed:
            return writer
        if writer or node in holders or not varying.isdisjoint(node.inputs):
            writers |= dict.fromkeys(refs, node)
            if node.op != "stop_gradient":
                varying.update(t for t in node.outputs if is_float(t) and t not in ends)
    return None if roots else next(iter(writers.values()), None)


def check_rules(region: Region) -> None:
    """Raise unless differentiating the region's nodes follows the rules that the program has."""
    for tensor in region.targets:
        for outer in tensor.node.enclosing():
            within = lifted(tensor, region.body) in (*outer.enclosing(), outer)
            is_mapped = isinstance(outer.inner, Shards)
            if within and (outer.has_custom_rule or is_mapped):
                kind = "is a shard_map" if is_mapped else "has a custom derivative"
                raise RuleError(f"it is inside {outer.name}, which {kind}")
    for node in (part for outer in region.nodes for part in outer.parts()):
        if node.from_rule and node.phase == "forward":
            raise RuleError(
                f"it would pass through {node.name}, where a custom rule acted that is no longer "
                "in the graph"
            )
        is_reached = node.effectful and all(outer.effectful for outer in node.enclosing())
        if is_reached and (node.has_custom_rule or (node.outputs and not node.inner)):
            raise RuleError(f"it would run {node.name} again, which has an effect")


class RegionVjp:
    """The gradients of a region's targets, each with a leading axis for each loop around it."""

    def __init__(self, region: Region) -> None:
        self._region = region
        made = {tensor for node in region.nodes for tensor in node.outputs}
        read = [*(t for node in region.nodes for t in node.inputs), *region.ends]
        self._given = [tensor for tensor in dict.fromkeys(read) if tensor not in made]
        self._compiled = jax.jit(self._pull, static_argnums=0)

    def __call__(self, replay: Replay, cotangents: Sequence[Value]) -> list[Value]:
        loops = (n for n in self._region.nodes if isinstance(n.inner, Loop) and n.inner.test)
        counts = tuple((node, replay.iterations(node)) for node in loops)
        # The derivative of indexing does not depend on the elements that a saved file left out.
        given = (x.padded() if isinstance(x, Excerpt) else x for x in replay.fetch(self._given))
        values = list(map(replay.present, self._given, given))
        report("Differentiating")
        try:
            return awaited("Differentiating", self._compiled(counts, values, cotangents))
        except (NotImplementedError, TypeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise RuleError(f"JAX cannot differentiate the code in between ({reason})") from None

    def _pull(
        self,
        counts: tuple[tuple[Node, int], ...],
        values: Sequence[Value],
        cotangents: Sequence[Value],
    ) -> list[Value]:
        region, lengths = self._region, dict(counts)
        body = PureBody(self._given, region.nodes, ())
        outside = len(loops_around(region.body.nodes[0]))

        def ends(zeros: Sequence[Value]) -> list[Value]:
            _, found = evaluate(body, values, tap=_Perturb(region, zeros, lengths))
            return [found[tensor] for tensor in region.ends]

        zeros = []
        for tensor in region.targets:
            axes = [_length(node, lengths) for node in loops_around(tensor.node)[outside:]]
            zeros.append(jnp.zeros((*axes, *tensor.shape), tensor.dtype))
        results, pull = jax.vjp(ends, zeros)
        return pull(
            [jnp.broadcast_to(c, x.shape).astype(x.dtype) for c, x in zip(cotangents, results)]
        )[0]


_vjps = weakref.WeakKeyDictionary[Replay, Cache[Hashable, RegionVjp]]()


def vjp_of(region: Region, replay: Replay) -> RegionVjp:
    """A replay keeps its latest ones, so that asking again compiles nothing."""
    kept = _vjps.setdefault(replay, Cache(16))
    key = tuple(region.targets), tuple(region.nodes), tuple(region.ends)
    return kept.use(key) or kept.put(key, RegionVjp(region))


def _length(node: Node, counts: Mapping[Node, int]) -> int:
    assert isinstance(node.inner, Loop)
    if node.inner.test and node not in counts:
        raise ValueError(f"{node.name} is a while_loop inside another body")
    return counts.get(node, node.inner.length)


class _Perturb(Tap):
    """Adds a zero to each target, for JAX to differentiate by, and reads the region's ends."""

    def __init__(self, region: Region, zeros: Sequence[Value], counts: Mapping[Node, int]) -> None:
        super().__init__([*region.targets, *region.ends])
        self._zeros, self._ends = dict(zip(region.targets, zeros)), set(region.ends)
        self._counts = counts  # Of each `while_loop`, which only as a `scan` has a VJP.

    def __call__(
        self, tensor: Tensor, value: Value, iteration: tuple[Value, ...]
    ) -> tuple[Value, Value | None]:
        if tensor in self._zeros:
            value = value + self._zeros[tensor][iteration]
        # The cotangent of an end already counts all the paths that go on from it.
        return (jax.lax.stop_gradient(value), value) if tensor in self._ends else (value, None)

    def opens(self, node: Node) -> bool:
        return node.effectful or super().opens(node)

    def length(self, node: Node, loop: Loop) -> int | None:
        return self._counts.get(node, loop.length)

    def override(self, node: Node, args: Sequence[Value]) -> Sequence[Value] | None:
        """Skip prints and the like. `check_rules` has refused any effect that has an output."""
        return () if node.effectful and not node.inner else None
