"""One compiled program that computes chosen tensors of a step again, without its effects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._compat.meshes import Manual
from ..graph import Body, Branch, Loop, Node, Tensor, ancestors, apply_node, is_ref, run_body, walk


class Fetcher:
    """A tensor inside a `scan` or a `shard_map` comes stacked, over the trips or the shards."""

    def __init__(self, body: Body, tensors: Iterable[Tensor]) -> None:
        spoiled = _spoiled(body)
        reasons = {tensor: _obstacle(tensor, spoiled) for tensor in tensors}
        self.refused = {tensor: reason for tensor, reason in reasons.items() if reason}
        self.tensors = [tensor for tensor, reason in reasons.items() if not reason]
        roots = [root for tensor in self.tensors for root in _outermost(tensor)]
        nodes = ancestors(body.nodes, roots)
        if any(is_ref(tensor) for node in nodes for tensor in node.inputs):
            nodes = list(body.nodes)  # A write to a ref is nobody's ancestor.
        needed = set(nodes)
        self.positions = [i for i, node in enumerate(body.parameters) if node in needed]
        body = Body(tuple(nodes[: len(self.positions)]), tuple(nodes), ())

        def summaries(*args: Any) -> list[Any]:
            inputs = zip(body.parameters, args)
            copies = [jax.new_ref(x[...]) if is_ref(node.outputs[0]) else x for node, x in inputs]
            return _run(body, copies, self.tensors)

        self.program = jax.jit(summaries, compiler_options={"xla_allow_excess_precision": False})


def _is_callback(node: Node) -> bool:
    return node.effectful and not node.inner and not any(map(is_ref, node.inputs + node.outputs))


def _holders(tensor: Tensor) -> Iterator[Node]:
    node = tensor.node
    while node.parent:
        yield (node := node.parent)


def _outermost(tensor: Tensor) -> Sequence[Tensor]:
    holders = list(_holders(tensor))
    return holders[-1].outputs if holders else [tensor]


def _spoiled(body: Body) -> set[Node]:
    """The nodes of a body that may depend on a callback's result that was not kept."""
    found = set[Node]()
    for node in body.nodes:
        within = (node, *(child for inner in node.bodies for child in walk(inner)))
        lost = any(_is_callback(n) and n.outputs and n.stored is None for n in within)
        if lost or any(tensor.node in found for tensor in node.inputs):
            found.update([node, *(tensor.node for tensor in node.inputs if is_ref(tensor))])
    return found


def _obstacle(tensor: Tensor, spoiled: set[Node]) -> str | None:
    for holder in _holders(tensor):
        if isinstance(holder.inner, Branch) or getattr(holder.inner, "test", None):
            return f"it is inside {holder.name}, so it has no fixed number of values a step"
    if not (outermost := _outermost(tensor)) or is_ref(tensor):
        return "it is a ref, or in a loop that only writes to refs"
    if outermost[0].node in spoiled:
        return "it depends on a callback, which is never run twice"
    return None


def _quietly(node: Node, args: Sequence[Any]) -> Sequence[Any]:
    if _is_callback(node):
        return node.stored or [jnp.zeros(t.shape, t.dtype) for t in node.outputs]
    if node.op == "shard_map" and node.effectful:
        return _open(node, args, [])
    return apply_node(node, args, _quietly)


def _run(body: Body, args: Sequence[Any], wanted: Sequence[Tensor]) -> list[Any]:
    """A body's results, and then the `wanted` tensors in it, at any depth."""
    inside: dict[Node, list[Tensor]] = {}
    for tensor in wanted:
        for holder in _holders(tensor):
            inside.setdefault(holder, []).append(tensor)
    found: dict[Tensor, Any] = {}

    def apply(node: Node, args: Sequence[Any]) -> Sequence[Any]:
        if node not in inside:
            return _quietly(node, args)
        results = _open(node, args, inside[node])
        found.update(zip(inside[node], results[len(node.outputs) :]))
        return results

    own = body.nodes[0].parent if body.nodes else None
    near = [tensor for tensor in wanted if tensor.node.parent is own]
    results = run_body(Body(body.parameters, body.nodes, (*body.results, *near)), args, apply)
    found.update(zip(near, results[len(body.results) :]))
    return [*results[: len(body.results)], *(found[tensor] for tensor in wanted)]


def _open(node: Node, args: Sequence[Any], wanted: Sequence[Tensor]) -> list[Any]:
    (body,), count = node.bodies, len(node.outputs)
    if isinstance(loop := node.inner, Loop):
        _, consts, start, scanned = loop.split(args)

        def trip(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = _run(body, [*consts, *carry, *rows], wanted)
            return results[: loop.carries], results[loop.carries :]

        carry, stacked = jax.lax.scan(trip, start, scanned, loop.length, loop.reverse)
        return [*carry, *stacked]
    if node.op != "shard_map":
        return _run(body, args, wanted)

    def local(*args: Any) -> list[Any]:
        results = _run(body, args, wanted)
        return [*results[:count], *(jnp.asarray(x)[None] for x in results[count:])]

    manual = Manual.of(node.params)
    out_specs = [*node.params["out_specs"], *[jax.P(manual.axes)] * len(wanted)]
    tracked = node.params["check_vma"]  # The body's nodes were typed under that setting.
    return manual.map(local, tuple(node.params["in_specs"]), out_specs, tracked)(*args)
