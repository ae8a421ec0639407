"""The signs of a custom rule that leaves no code: it passes its operand through, and returns zero.

Next to most operations the graph shows such a rule, and marks them `from_rule`. But a sum has no
derivative code. In `stop(h) + h` the only trace of the rule is that the two cotangents of `h` are
never added up, and in `stop(w + x) + b`, that `w` got zeros. So a sum is differentiated again only
if the result can be checked against an earlier cotangent, or if neither is true of any tensor that
the term is made from.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ..._compat import DType
from ...graph import (
    CONSTANT,
    IDENTITY,
    Branch,
    Graph,
    Loop,
    Node,
    Tensor,
    Trait,
    ancestors,
    is_float,
    operands_of,
    ops_with,
    primal_types,
    walk,
)
from ._again import Region

SUMS = "add", "sub"  # As the user writes them. JAX adds cotangents with `add_any`.
_BILINEAR = ops_with(Trait.BILINEAR)

_Type = tuple[tuple[int, ...], DType]


def silenced(
    graph: Graph, region: Region, losses: Sequence[Tensor], checked: Collection[Tensor]
) -> Tensor | None:
    """A term of a sum in the region whose gradient such a rule may have stopped.

    A rule on one of the `checked` tensors would show as a departure from the run's cotangents.
    """
    if all(node.phase != "backward" for node in walk(graph.body)):
        return None
    run = _Cotangents(graph, region, losses)
    if skipped := next(filter(run.skipped, region.nodes), None):
        return skipped.outputs[0]
    holders = set(filter(run.lacks_one_inside, region.nodes))
    terms = [t for n in region.nodes if n.op in SUMS for t in n.inputs if t in region.tensors]
    terms += [tensor for node in holders for tensor in node.outputs]
    suspect = set[Tensor]()
    for node in ancestors(region.body.nodes, terms):
        for tensor in filter(is_float, node.outputs):
            if tensor in checked or (node in holders and any(t in checked for t in node.inputs)):
                continue
            if node in holders or not suspect.isdisjoint(_sources(tensor)) or run.lacks_one(tensor):
                suspect.add(tensor)
    return next((term for term in terms if term in suspect), None)


class _Cotangents:
    """Which tensors the run may have sent cotangents to, and whether they all arrived."""

    def __init__(self, graph: Graph, region: Region, losses: Sequence[Tensor]) -> None:
        self._graph, self._body = graph, region.body
        self._code = collections.defaultdict[Node | None, list[Node]](list)
        for node in walk(graph.body):
            self._code[node.differentiates].append(node)
        nodes = region.body.nodes
        self._holder = nodes[0].parent
        ends = [*region.ends, *(loss for loss in losses if loss.node.parent is self._holder)]
        ends += [tensor for node in nodes if self._code[node] for tensor in node.outputs]
        self._forward = set(ancestors(nodes, ends))
        linked = [loss for loss in losses if loss.loss]
        self._differentiated = set(ancestors(nodes, linked, _stopped(nodes)))
        unclaimed = list(self._unclaimed())
        self._zeros = {
            each for tensor in unclaimed if _is_zero(tensor) for each in primal_types(tensor)
        }
        returned = {each for tensor in unclaimed for each in primal_types(tensor)}
        self._active = set[Tensor]()  # Those that may have had a tangent.
        for node in nodes:
            for tensor in filter(is_float, node.outputs):
                argument = _type(tensor) in returned and (tensor.shape or node.op != CONSTANT)
                known = self._code[node] or tensor.loss
                if known or argument or not self._active.isdisjoint(_sources(tensor)):
                    self._active.add(tensor)

    def skipped(self, node: Node) -> bool:
        """Whether this product of a differentiated tensor got no cotangent.

        Checking that tensor's gradient would not show it where the other operand is zero.
        """
        if node.op not in _BILINEAR or self._code[node] or node.outputs[0].loss:
            return False
        # The derivative code of one `jnp` call goes with its last node.
        readers = self._graph.readers.get(node.outputs[0], ())
        is_last = all(reader.stack != node.stack or reader.op in SUMS for reader in readers)
        return is_last and node in self._differentiated and any(t.loss for t in node.inputs)

    def lacks_one(self, tensor: Tensor) -> bool:
        """Whether a reader's cotangent may never have reached this tensor."""
        if not self._may_vary(tensor):
            return False
        senders = self._senders(tensor)
        only_added = all(reader.op in (*SUMS, IDENTITY) for reader in senders)
        if only_added and _type(tensor) in self._zeros and not (tensor.node.inputs or tensor.loss):
            return True
        # The backward pass starts from the last reader, and adds the cotangent of each other one.
        return any(
            self._additions(reader, tensor) < self._additions_due(reader, tensor)
            for reader in senders[:-1]
        )

    def lacks_one_inside(self, node: Node) -> bool:
        """The same for the terms of the sums in a loop or branch."""
        if not (isinstance(node.inner, Loop | Branch) and self._code[node]):
            return False
        inside = (part for body in node.bodies for part in walk(body, libraries=False))
        sums = (part for part in inside if part.op in SUMS and part.phase == "forward")
        return any(self.lacks_one(tensor) for part in sums for tensor in part.inputs)

    def _may_vary(self, tensor: Tensor) -> bool:
        inside = tensor.node.parent is not self._holder
        return tensor in self._active or (inside and is_float(tensor))

    def _senders(self, tensor: Tensor) -> list[Node]:
        """The readers that may have sent a cotangent to a tensor, in order, once for each."""
        found: list[Node] = []
        for reader in dict.fromkeys(self._graph.readers.get(tensor, ())):
            inside = reader.parent is not self._holder
            if (
                reader.phase != "forward"
                or reader.repeats
                or not (inside or reader in self._forward)
            ):
                continue
            code = self._code[reader]
            if reader.op in _BILINEAR and reader.inputs[0] is not reader.inputs[1]:
                other = reader.inputs[reader.inputs[0] is tensor]
                reads = inside or other.node.op == CONSTANT or any(other in n.inputs for n in code)
                found += [reader] * bool(code and reads)
            elif code or reader.op in (*SUMS, IDENTITY):
                found += [reader] * reader.inputs.count(tensor)
        return found

    def _additions_due(self, reader: Node, like: Tensor) -> int:
        """How often a reader's derivative code should add to a cotangent of this type."""
        operands = {t for t in reader.inputs if _type(t) == _type(like) and self._may_vary(t)}
        return sum(self._senders(tensor)[:-1].count(reader) for tensor in operands)

    def _additions(self, reader: Node, like: Tensor) -> int:
        """How often the reader's derivative code adds to a cotangent, other than one of its own."""
        code = self._code[reader]
        added = (n for n in code if n.op == "add_any" and _type(like) in primal_types(n.outputs[0]))
        twice = reader.op in SUMS or len(set(reader.inputs)) < len(reader.inputs)
        return sum(twice or any(t.node not in code for t in node.inputs) for node in added)

    def _unclaimed(self) -> Iterator[Tensor]:
        """What may be a gradient that `grad` returned, and is not known to be some tensor's."""
        readers, body = self._graph.readers, self._body
        claimed = {
            tensor.cotangent
            for node in body.nodes
            for tensor in node.outputs
            # A term of a sum shares its cotangent with the other term.
            if not node.inputs and all(n.op not in SUMS for n in readers.get(tensor, ()))
        }
        for tensor in (t for node in body.nodes if node not in self._forward for t in node.outputs):
            later = (node.phase == "forward" for node in readers.get(tensor, ()))
            returned = tensor.phase == "backward" and (tensor in body.results or any(later))
            if _is_zero(tensor) or (returned and tensor not in claimed):
                yield tensor


def _sources(tensor: Tensor) -> Sequence[Tensor]:
    return () if tensor.node.op == "stop_gradient" else operands_of(tensor)


def _stopped(nodes: Sequence[Node]) -> set[Tensor]:
    return {tensor for node in nodes if node.op == "stop_gradient" for tensor in node.outputs}


def _type(tensor: Tensor) -> _Type:
    return tensor.shape, tensor.dtype


def _is_zero(tensor: Tensor) -> bool:
    node = tensor.node.inputs[0].node if tensor.node.op == "broadcast_in_dim" else tensor.node
    value = node.stored[0] if node.op == CONSTANT and node.stored else 1
    return node.phase == "forward" and np.ndim(value) == 0 and value == 0
